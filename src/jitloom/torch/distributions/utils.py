"""What programs import to write distributions of their own."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.distributions._base import broadcast_all

__all__ = ["broadcast_all"]

__getattr__ = absent(__name__)
