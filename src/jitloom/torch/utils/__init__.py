"""Data loading, activation checkpoints, hook handles and swapping tensors."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._tensor.copying import swap_tensors

__all__ = ["checkpoint", "data", "hooks", "model_zoo", "swap_tensors"]

_set_public_module(globals())
__getattr__ = _absent(__name__)
