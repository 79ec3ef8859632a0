"""How a replay gives up."""


class ReplayAborted(Exception):  # noqa: N818
    """A replay cannot go on. It has changed nothing, so the function can be run in its place."""


class LateGuardMiss(ReplayAborted):
    """The cause was known at the call, so another capture would do."""
