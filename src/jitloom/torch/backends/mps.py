"""Apple's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.mps import is_available

__all__ = ["is_available", "is_built"]


is_built = is_available

__getattr__ = absent(__name__)
