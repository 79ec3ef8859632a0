"""Settings of convolutions on the GPU. `enabled` and `benchmark` would only change speed."""

import sys
from types import ModuleType

from jitloom.torch import cuda
from jitloom.torch._compat.absent import absent
from jitloom.torch.backends import _setting

__all__ = ["benchmark", "deterministic", "enabled", "is_available"]

enabled, benchmark = True, False
allow_tf32: bool
deterministic: bool
is_available = cuda.is_available
__getattr__ = absent(__name__)


class _Cudnn(ModuleType):
    """Takes this module's place, since only a class can have properties."""

    allow_tf32 = _setting("cudnn_allow_tf32")
    deterministic = _setting("cudnn_deterministic")


sys.modules[__name__] = _Cudnn(__name__)
vars(sys.modules[__name__]).update(globals())
