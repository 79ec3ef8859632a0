"""Conversion to another dtype, memory format or device, and the legacy tensor types."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops import elementwise, shapes
from jitloom._engine.purity import impure, pure
from jitloom._engine.tensor import layout
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import creation
from jitloom.torch._ops.queries import is_contiguous
from jitloom.torch._ops.registry import function, method, operation
from jitloom.torch._tensor import devices, dtypes, memory_formats
from jitloom.torch._tensor.dtypes import NAMED, as_dtype, contiguous_format, preserve_format
from jitloom.torch._tensor.memory_formats import has_channels_last
from jitloom.torch._tensor.recording import laid_out_like, record, shape_of
from jitloom.torch._tensor.tensor import Tensor


def _copied(x: Tensor, dtype: dtypes.dtype, memory_format: Any) -> Tensor:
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
    result._layout = layout.dense(
        shape_of(x), True, memory_formats.format_order(memory_format, x.ndim)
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
) -> tuple[devices.device | None, dtypes.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of `to` ask for."""
    for given in args:
        if isinstance(given, dtypes.dtype | type):
            dtype = given
        elif isinstance(given, Tensor):
            device, dtype = given.device, given.dtype
        elif given is not None and not isinstance(given, bool):
            device = given
    target = None if device is None else devices.device(device)
    return target, None if dtype is None else as_dtype(dtype), memory_format


@method()
def to(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    device, dtype, format = parse_to(*args, **keywords)
    flags = [each for each in args if isinstance(each, bool)]  # non_blocking, then copy
    must_copy = keywords.get("copy") or any(flags[1:])
    target = input.device if device is None else devices.use(device)
    keeps_layout = format in (None, preserve_format) or is_contiguous(input, format)
    keeps_layout |= format is contiguous_format and not has_channels_last(input)  # as in PyTorch
    if dtype in (None, input.dtype) and target is input.device and keeps_layout and not must_copy:
        return input
    result = _copied(input, dtype or input.dtype, format)
    result._label(target)
    return result


def _register_cast(name: str, dtype: dtypes.dtype) -> None:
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
    if memory_format is None and input.device is devices.CPU:
        return input
    return to(input, devices.CPU, memory_format=memory_format)


@method()
def cuda(
    input: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Tensor:
    return to(input, devices.GPU if device is None else device, memory_format=memory_format)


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


# `FloatTensor` and the like: constructors that also stand for a dtype and a device.

_TITLES = {"bfloat16": "BFloat16", "cfloat": "ComplexFloat", "cdouble": "ComplexDouble"}


class TensorType(type):
    dtype: dtypes.dtype
    is_cuda: bool

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return creation.construct_legacy(
            cls.dtype, *args, device=devices.GPU if cls.is_cuda else device
        )

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.dtype and x.is_cuda == cls.is_cuda


def _types_of(module: str) -> dict[str, TensorType]:
    found = {}
    for short, name in SHORT_NAMES.items():
        title = f"{_TITLES.get(short, short.title())}Tensor"
        members = {"dtype": dtypes.NAMED[name], "is_cuda": module != "torch", "__module__": module}
        found[title] = TensorType(title, (), members)
    return found


ON_CPU, ON_GPU = _types_of("torch"), _types_of("torch.cuda")
_BY_NAME = {f"{t.__module__}.{t.__name__}": t for t in (*ON_CPU.values(), *ON_GPU.values())}


def _tensor_type(given: Any) -> TensorType:
    if given is Tensor:
        given = next(each for each in ON_CPU.values() if each.dtype is dtypes.DEFAULT.dtype)
    found = _BY_NAME.get(given) if isinstance(given, str) else given
    if not isinstance(found, TensorType):
        kind = ValueError if isinstance(given, str) else TypeError
        raise kind(f"{given!r} is not a type of tensor, such as torch.FloatTensor.")
    return found


@method(name="type")
def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        names = [name for name, kind in _BY_NAME.items() if isinstance(input, kind)]
        if not names:
            raise unsupported(f"a type for tensors of {input.dtype}")
        return names[0]
    if isinstance(dtype, dtypes.dtype):
        return input.to(dtype)
    kind = _tensor_type(dtype)
    return input.to(devices.GPU if kind.is_cuda else devices.CPU, kind.dtype)


@function()
def typename(obj: Any) -> str:
    return str(_type(obj)) if isinstance(obj, Tensor) else type(obj).__qualname__


@function()
@impure
def set_default_tensor_type(t: Any) -> None:
    kind = _tensor_type(t)
    if kind.is_cuda:
        devices.use(devices.GPU)
    dtypes.set_default_dtype(kind.dtype)
