"""The backends that run graphs (`cpu`, `cuda`, `reference`), behind the interface in `base`."""

from __future__ import annotations

import importlib
from functools import cache

from jitloom._engine.backends.base import Device
from jitloom._engine.errors import DeviceError
from jitloom._engine.purity import pure

_CLASSES = {
    "cpu": ("cpu.device", "CpuDevice"),
    "cuda": ("cuda.device", "CudaDevice"),
    "reference": ("reference", "ReferenceDevice"),
}


@cache
@pure
def device_named(name: str) -> Device:
    if name not in _CLASSES:
        raise DeviceError(
            f"There is no device {name!r}.", hint=f"Use one of {', '.join(_CLASSES)}."
        )
    module, kind = _CLASSES[name]
    device: Device = getattr(importlib.import_module(f"{__name__}.{module}"), kind)()
    return device


@pure
def gpu_count() -> int:
    """How many GPUs can be used: none without the driver and NVIDIA's wheels."""
    try:
        device = device_named("cuda")
        device.check_available()
    except DeviceError:
        return 0
    return device.count
