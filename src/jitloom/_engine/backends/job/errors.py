"""The error of a job whose processes cannot go on together."""

from jitloom._engine.errors import JitloomError


class DistributedError(JitloomError):
    """MPI cannot be started, or the ranks of a job are out of step."""
