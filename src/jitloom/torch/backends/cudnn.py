"""Settings of convolutions on the GPU. `enabled` and `benchmark` would only change speed."""

import sys

from jitloom.torch import cuda
from jitloom.torch._absent import absent
from jitloom.torch.backends._switches import Cudnn

__all__ = ["benchmark", "deterministic", "enabled", "is_available"]

enabled, benchmark = True, False
deterministic: bool
is_available = cuda.is_available

sys.modules[__name__].__class__ = Cudnn
__getattr__ = absent(__name__)
