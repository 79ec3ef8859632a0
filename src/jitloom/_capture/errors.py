"""What the converter raises and warns."""

from jitloom._engine.errors import JitloomError


class ConversionError(JitloomError):
    """A function cannot be captured whole, or a check has found that a replay differs from it."""


class RetraceWarning(UserWarning):
    """A converted function keeps being captured again."""
