"""The GPU, by PyTorch's vendor-neutral names."""

from __future__ import annotations

from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor import devices
from jitloom.torch.cuda import current_device as current_device_index
from jitloom.torch.cuda import device as device_index
from jitloom.torch.cuda import device_count, is_available, synchronize
from jitloom.torch.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "device_index",
    "is_available",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> devices.device | None:
    return devices.device("cuda") if is_available() else None


__getattr__ = absent(__name__)
