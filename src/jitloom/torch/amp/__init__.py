"""Mixed precision."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.amp.autocast_mode import (
    autocast,
    custom_bwd,
    custom_fwd,
    get_autocast_cpu_dtype,
    get_autocast_dtype,
    get_autocast_gpu_dtype,
    is_autocast_available,
    is_autocast_cpu_enabled,
    is_autocast_enabled,
)
from jitloom.torch.amp.grad_scaler import GradScaler

__all__ = [name for name, value in globals().items() if name[0] != "_" and callable(value)]
__getattr__ = _absent(__name__)
