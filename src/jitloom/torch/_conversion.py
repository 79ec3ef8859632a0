"""Turning a tensor into one of another dtype, layout or device."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops import elementwise, shapes
from jitloom._engine.purity import pure
from jitloom.torch import _device, _dtypes, _layout, _memory_formats
from jitloom.torch._dtypes import NAMED, as_dtype, contiguous_format, preserve_format
from jitloom.torch._publishing import method, operation
from jitloom.torch._queries import is_contiguous
from jitloom.torch._recording import laid_out_like, record, shape_of
from jitloom.torch._tensor import Tensor


def _copied(x: Tensor, dtype: _dtypes.dtype, memory_format: Any) -> Tensor:
    """No element is copied: the new tensor has the same immutable value."""
    if dtype.is_complex:
        real, imaginary = x._parts or (x, x.new_zeros(x.shape))
        parts = [_copied(part, dtype.to_real(), memory_format) for part in (real, imaginary)]
        return Tensor._from_parts(*parts)
    if x._parts is not None:
        return x.ne(0) if dtype is NAMED["bool"] else _copied(x._parts[0], dtype, memory_format)
    if dtype._engine is x._stored.type.dtype:
        result = record(shapes.identity, x)
    else:
        result = record(elementwise.cast, x, dtype=dtype._engine)
    if memory_format is None or memory_format is preserve_format:
        return laid_out_like(result, x)
    result._layout = _layout.dense(
        shape_of(x), True, _memory_formats.format_order(memory_format, x.ndim)
    )
    return result


@operation()
@pure
def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    return _copied(input, input.dtype, memory_format)


@method()
def contiguous(input: Tensor, memory_format: Any = contiguous_format) -> Tensor:
    if is_contiguous(input, memory_format):
        return input
    return _copied(input, input.dtype, memory_format)


@pure
def parse_to(
    *args: Any,
    device: Any = None,
    dtype: Any = None,
    memory_format: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> tuple[_device.device | None, _dtypes.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of `to` ask for."""
    for given in args:
        if isinstance(given, _dtypes.dtype | type):
            dtype = given
        elif isinstance(given, Tensor):
            device, dtype = given.device, given.dtype
        elif given is not None and not isinstance(given, bool):
            device = given
    target = None if device is None else _device.device(device)
    return target, None if dtype is None else as_dtype(dtype), memory_format


@method()
def to(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    device, dtype, format = parse_to(*args, **keywords)
    flags = [each for each in args if isinstance(each, bool)]  # non_blocking, then copy
    must_copy = keywords.get("copy") or any(flags[1:])
    target = input.device if device is None else _device.use(device)
    keeps_layout = format in (None, preserve_format) or is_contiguous(input, format)
    if dtype in (None, input.dtype) and target is input.device and keeps_layout and not must_copy:
        return input
    result = _copied(input, dtype or input.dtype, format)
    result._label(target)
    return result


def _register_cast(name: str, dtype: _dtypes.dtype) -> None:
    def cast(input: Tensor, memory_format: Any = None) -> Tensor:
        if memory_format is not None:
            return to(input, dtype, memory_format=memory_format)
        return input if input.dtype is dtype else _copied(input, dtype, None)

    method(name=name)(cast)


SHORT_NAMES = {
    "bool": "bool",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
for _name, _full_name in SHORT_NAMES.items():
    _register_cast(_name, NAMED[_full_name])


@method()
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


@method()
def cpu(input: Tensor, memory_format: Any = None) -> Tensor:
    return to(input, _device.CPU, memory_format=memory_format)


@method()
def cuda(
    input: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Tensor:
    return to(input, _device.GPU if device is None else device, memory_format=memory_format)


@method()
def to_dense(input: Tensor) -> Tensor:
    return input


@method()
def pin_memory(input: Tensor) -> Tensor:
    """The engine stages its own uploads."""
    return input


@method()
def is_pinned(input: Tensor) -> bool:
    return False
