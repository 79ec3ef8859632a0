"""Signal processing."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.signal import windows

__all__ = ["windows"]
__getattr__ = _absent(__name__)
