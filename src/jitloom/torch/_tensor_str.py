"""Private in PyTorch too, but libraries print with it."""

from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.printing import get_printoptions, printoptions

__all__ = ["get_printoptions", "printoptions"]

__getattr__ = absent(__name__)
