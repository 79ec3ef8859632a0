"""A tensor's metadata: sizes, strides and dtypes. None of this computes anything."""

from __future__ import annotations

import operator
from typing import Any, overload

from jitloom._engine.errors import AxisError, ShapeError
from jitloom._engine.tensor import layout
from jitloom.torch._ops.registry import function, method, operation
from jitloom.torch._tensor import dtypes, memory_formats
from jitloom.torch._tensor.dtypes import contiguous_format
from jitloom.torch._tensor.recording import axis_in, shape_of
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor


@overload
def size(input: Tensor, dim: None = None) -> Size: ...
@overload
def size(input: Tensor, dim: int) -> int: ...
@method()
def size(input: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.shape
    try:
        return shape_of(input)[operator.index(dim)]
    except IndexError:
        raise AxisError(f"size got dim {dim}, but the shape is {list(input.shape)}.") from None


@method("ndimension")
def dim(input: Tensor) -> int:
    return len(shape_of(input))


@operation("nelement")
def numel(input: Tensor) -> int:
    return input._stored.type.size  # type: ignore[return-value]  # symbolic in a capture


@method()
def element_size(input: Tensor) -> int:
    return input.itemsize


@method()
def stride(input: Tensor, dim: int | None = None) -> Any:
    strides = input._strided().strides
    return strides if dim is None else strides[axis_in("stride", input, dim)]


@method()
def storage_offset(input: Tensor) -> int:
    return input._strided().offset


@operation()
def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_floating_point


@operation()
def is_complex(input: Tensor) -> bool:
    return input._parts is not None


@operation()
def is_inference(input: Tensor) -> bool:
    return input._bases()[0]._is_inference


@operation()
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return shape_of(input) == shape_of(other)


@operation()
def is_signed(input: Tensor) -> bool:
    return input.dtype.is_signed


@function()
def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@operation()
def get_device(input: Tensor) -> int | None:
    return input.device.index if input.is_cuda else -1


@function()
def result_type(tensor: Any, other: Any) -> dtypes.dtype:
    tensors = [x for x in (tensor, other) if isinstance(x, Tensor)]
    numbers = [dtypes.dtype_of_number(x) for x in (tensor, other) if not isinstance(x, Tensor)]
    tiers = ([x.dtype for x in tensors if bool(x.ndim) == has_axes] for has_axes in (True, False))
    return dtypes.common_dtype(*tiers, numbers)


@method()
def is_contiguous(input: Tensor, memory_format: Any = contiguous_format) -> bool:
    if memory_format is contiguous_format:
        return input._layout is None or layout.is_dense(*input._layout[:2])
    try:
        order = memory_formats.format_order(memory_format, input.ndim)
    except ShapeError:
        return False
    return layout.is_dense(*input._strided()[:2], order)
