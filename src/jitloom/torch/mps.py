"""Apple's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.xpu import device_count, empty_cache, is_available, manual_seed

__all__ = ["device_count", "empty_cache", "is_available", "manual_seed"]

__getattr__ = absent(__name__)
