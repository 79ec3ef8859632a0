"""The errors that jitloom raises. Each is also the built-in kind that a caller would expect."""

from jitloom._engine.purity import opaque


@opaque
class JitloomError(RuntimeError):
    """Says who expected what and what came; `hint` says what to try."""

    def __init__(self, message: str, *, hint: str = "") -> None:
        super().__init__(f"{message} {hint}" if hint else message)


class ShapeError(JitloomError, ValueError):
    """Shapes do not fit the op or each other."""


class AxisError(ShapeError, IndexError):
    """An axis that the operand does not have."""


class DTypeError(JitloomError, TypeError):
    """An unknown dtype, or one that the op does not take."""


class DomainError(JitloomError, ValueError):
    """An element that the op is not defined for, such as a probability above 1."""


class IndexSyntaxError(JitloomError, ValueError):
    """An index string that cannot be understood."""


class GradientError(JitloomError):
    """A gradient that cannot be computed."""


class CompileError(JitloomError):
    """No compiler was found, or it failed."""


class DeviceError(JitloomError):
    """A device, its driver or one of its libraries is missing or failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device cannot supply a buffer, even with its cache emptied."""


class SwapError(OutOfMemoryError):
    """Memory is limited, and the disk cannot take the rest."""


class DistributedError(JitloomError):
    """MPI cannot be started, or the ranks of a job are out of step."""
