"""Apple's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.xpu import device_count, is_available

__all__ = ["device_count", "is_available"]

__getattr__ = absent(__name__)
