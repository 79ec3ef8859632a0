"""The GPU, by PyTorch's vendor-neutral names."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor import devices
from jitloom.torch.cuda import current_device as current_device_index
from jitloom.torch.cuda import device as device_index
from jitloom.torch.cuda import (
    device_count,
    empty_cache,
    is_available,
    max_memory_allocated,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
    synchronize,
)
from jitloom.torch.cuda import mem_get_info as get_memory_info
from jitloom.torch.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "device_index",
    "empty_cache",
    "get_memory_info",
    "is_available",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> devices.device | None:
    return devices.device("cuda") if is_available() else None


def get_device_module(device: Any = None) -> ModuleType:
    """`torch.cuda` for the GPU, and so on. The default is the accelerator, if there is one."""
    kind = devices.device(current_accelerator() or "cpu" if device is None else device).type
    if kind not in ("cpu", "cuda", "mps", "xpu"):
        raise RuntimeError(f"There is no module torch.{kind} for the device {device!r}.")
    return importlib.import_module(f"jitloom.torch.{kind}")


__getattr__ = absent(__name__)
