"""Settings of convolutions on the GPU. Only `allow_tf32` steers the compiler."""

import sys

from jitloom.torch import cuda
from jitloom.torch._absent import absent
from jitloom.torch.backends._tf32 import WithTf32

__all__ = ["benchmark", "deterministic", "enabled", "is_available"]

enabled, benchmark, deterministic = True, False, False
is_available = cuda.is_available

sys.modules[__name__].__class__ = WithTf32
__getattr__ = absent(__name__)
