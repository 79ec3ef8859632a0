"""The older path of `func.functional_call`."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.func import functional_call

__all__ = ["functional_call"]

__getattr__ = absent(__name__)
