"""Between NumPy, devices and computed values."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from jitloom._engine.backends.base import Device
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import logical_view, row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.sites import user_site
from jitloom._engine.runtime.value import Value, computed


@intrinsic
def from_numpy(array: NDArray[Any], dtype: DType, device: Device) -> Value:
    """A snapshot: later writes to `array` do not reach it."""
    type = ArrayType(array.shape, dtype)
    value = computed(device.upload(array, dtype), type, row_major(type), device)
    value.site = user_site()
    return value


def _elements(value: Value) -> NDArray[Any]:
    return value.device.read(value.memory, value.type.dtype, value.type.size)  # type: ignore[arg-type]


@intrinsic
def to_numpy(value: Value) -> NDArray[Any]:
    """A row-major copy of a computed value."""
    return logical_view(_elements(value), value.type.shape, value.order).copy()


def move(value: Value, device: Device) -> Any:
    """Move a computed value to `device` in place, and return its new memory."""
    if not value.type.weak and value.device.pool is not device.pool:
        value.memory = device.upload(_elements(value), value.type.dtype)
    value.device = device
    return value.memory
