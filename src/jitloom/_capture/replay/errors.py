"""How a replay gives up."""


class ReplayAborted(Exception):  # noqa: N818
    """A replay cannot go on. It has changed nothing, so the function can run lazily instead."""


class LateGuardMiss(ReplayAborted):
    """A guard on sizes or numbers that are known at the call has failed: capture again."""
