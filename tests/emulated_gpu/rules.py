"""How a double refuses a call."""


class Refusal(Exception):  # noqa: N818
    """Makes the call return `status`, named as in NVIDIA's headers without the library's prefix."""

    def __init__(self, status, reason=""):
        super().__init__(reason)
        self.status = status


class Violation(Refusal):
    """A refusal that is the caller's fault. It fails the test even if nobody checks the status."""


def require(condition, status, rule):
    if not condition:
        raise Violation(status, rule)
