"""Tensors that share their GPU memory with another library, or copy that library's."""

from __future__ import annotations

import math
from typing import Any, cast
from weakref import finalize

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cuda.device import CudaDevice
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.exchange import DeviceArray, from_array_interface, from_dlpack
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops.shapes import contiguous, strided
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.call_sites import user_site
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, computed
from jitloom._engine.tensor.base import TensorBase, TensorT, fresh_leaf
from jitloom._engine.tensor.flushing import compute


class Loan:
    """Keeps an exported value, and its memory, from reuse until the consumer's kernels have run."""

    def __init__(self, value: Value, returned: list[object]) -> None:
        self.value = value
        finalize(self, returned.append, value)


@intrinsic
def exported(tensor: TensorBase, earlier: Loan | None) -> DeviceArray:
    """Point `tensor` at a row-major value that nothing else has, so that writes harm no other.

    That costs no copy if nothing else has its present one. `earlier` is the last export's owner.
    """
    device = cast("CudaDevice", device_named("cuda"))
    if earlier is None or tensor._stored is not earlier.value:
        call = call_for(contiguous, (tensor._stored.type,), ())
        tensor._storage.value = record(call, [tensor._storage.value], device, user_site())[0]
    value = tensor._stored
    compute([value])
    device.synchronize()
    device.runner.ranges.pop(value.memory, None)
    address = value.memory.address if value.type.size else 0
    loan = Loan(value, device.runner.returned_loans)
    return DeviceArray(address, value.type.shape, None, value.type.dtype, loan)


@intrinsic
def imported(kind: type[TensorT], array: Any) -> TensorT:
    """A copy of another library's GPU array."""
    source = (from_dlpack if hasattr(array, "__dlpack__") else from_array_interface)(array)
    device, gpu, dtype = device_named("cuda"), driver(), source.dtype
    shape = source.shape or ((1,) if kind._has_no_0d else ())
    is_dense = not source.strides or 0 in shape
    reaches = [(n - 1) * step for n, step in zip(shape, source.strides or (), strict=False)]
    first = 0 if is_dense else sum(reach for reach in reaches if reach < 0)
    count = math.prod(shape) if is_dense else sum(map(abs, reaches)) + 1

    memory = device.pool.allocate(count * dtype.itemsize)
    if count:
        start = source.address + first * dtype.itemsize
        with LOCK:
            gpu.cuMemcpyDtoDAsync(memory.address, start, count * dtype.itemsize, gpu.stream)
            gpu.synchronize()  # the source is its owner's again once this returns
    type = ArrayType(shape if is_dense else (count,), dtype)
    value = computed(memory, type, row_major(type), device)
    if not is_dense:
        view = ("shape", shape), ("strides", source.strides), ("offset", -first)
        (value,) = record(call_for(strided, (type,), view), [value], device, user_site())
    return kind._of(value, fresh_leaf(dtype))
