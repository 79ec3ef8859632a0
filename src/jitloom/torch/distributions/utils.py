"""What programs import to write distributions of their own."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent
from jitloom.torch.distributions._base import broadcast_all

__all__ = ["broadcast_all"]

_set_public_module(globals())
__getattr__ = absent(__name__)
