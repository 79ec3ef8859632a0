"""Factories: tensors from data, from NumPy's memory, from a shape, and from ranges."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import META
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops import creation, shapes
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import pure
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.vmap import map_like
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops.dispatch import is_on_meta
from jitloom.torch._ops.registry import function, method
from jitloom.torch._tensor import devices, dtypes, memory_formats
from jitloom.torch._tensor.dtypes import DEFAULT, NAMED, as_dtype, dtype_of_number, from_numpy_dtype
from jitloom.torch._tensor.recording import laid_out_like, record, shape_of, spread_ints
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor


def with_options(
    x: Tensor,
    *,
    device: Any = None,
    requires_grad: bool = False,
    layout: Any = None,
    pin_memory: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """A new tensor, with the options that all factories take. The engine does its own pinning."""
    if layout is not None and layout is not dtypes.strided:
        raise unsupported(f"the layout {layout}")
    if device is not None or META.is_in_use:  # otherwise it is where it belongs
        x._label(devices.get_default_device() if device is None else devices.use(device))
    shape, order = x._storage.stored.type.shape, None
    if memory_format is not None:
        order = memory_formats.format_order(memory_format, len(shape))
    x._layout = _layout.dense(shape, True, order)
    for part in x._parts or ():
        part._layout = x._layout
    if requires_grad:
        x.requires_grad = True
    return x


def check_fits(value: Any, dtype: dtypes.dtype) -> None:
    """Refuse a number that would wrap around on its way into `dtype`."""
    if dtype._engine.is_integer and isinstance(value, int | float):
        least, greatest = dtype._engine.limits
        if not (least or -greatest) <= value < greatest + 1:
            raise DTypeError(f"The value {value} cannot be converted to {dtype} without overflow.")


@pure
def from_array(array: NDArray[Any], dtype: dtypes.dtype) -> Tensor:
    """A copy."""
    if dtype.is_complex:
        parts = [Tensor._from_numpy(part, dtype._engine) for part in (array.real, array.imag)]
        return Tensor._from_parts(*parts)
    if array.dtype.kind == "c":
        raise DTypeError(f"Complex numbers cannot be converted to {dtype}.")
    if array.dtype == dtype._numpy:  # the usual case, spared the cost of `errstate`
        return Tensor._from_numpy(array, dtype._engine)
    with np.errstate(all="ignore"):
        return Tensor._from_numpy(array, dtype._engine)


def _leaf_dtypes(data: Any, found: set[dtypes.dtype]) -> None:
    if isinstance(data, Tensor):
        found.add(data.dtype)
    elif isinstance(data, np.ndarray | np.generic):
        found.add(from_numpy_dtype(data.dtype))
    elif isinstance(data, int | float | complex):
        found.add(dtype_of_number(data))
    elif not isinstance(data, Sequence) or isinstance(data, str):
        raise DTypeError(f"A tensor cannot be made from a {type(data).__name__}.")
    else:
        samples = dict(zip(map(type, data), data, strict=True))  # one number stands for its type
        for each in samples.values() if samples.keys() <= {bool, int, float} else data:
            _leaf_dtypes(each, found)


def _numbers_for_tensors(data: Any) -> Any:
    """Within a list, a tensor stands for its one element."""
    if isinstance(data, Tensor):
        return data.item()
    if isinstance(data, list | tuple) and not {bool, int, float}.issuperset(map(type, data)):
        return [_numbers_for_tensors(each) for each in data]
    return data


def _from_data(data: Any, dtype: Any) -> Tensor:
    if isinstance(data, np.ndarray):
        own = from_numpy_dtype(data.dtype)
        return from_array(np.asarray(data), as_dtype(dtype) if dtype else own)
    if isinstance(data, TensorBase):
        source = (data if isinstance(data, Tensor) else record(shapes.identity, data)).detach()
        return source.to(dtype or source.dtype, copy=True)
    if hasattr(data, "__array__") and not isinstance(data, Sequence):
        return _from_data(np.asarray(data), dtype)
    found: set[dtypes.dtype] = set()
    _leaf_dtypes(data, found)
    target = as_dtype(dtype) if dtype else dtypes.common_dtype(list(found) or [DEFAULT.dtype])
    array = np.asarray(_numbers_for_tensors(data))
    if array.dtype.kind == "O":
        raise OverflowError("An integer in the data does not fit in 64 bits.")
    is_narrowed = target._engine.is_integer and array.dtype != target._numpy
    if is_narrowed and array.size:
        check_fits(array.min().item(), target)
        check_fits(array.max().item(), target)
    return from_array(array, target)


@function()
@pure
def tensor(data: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    if isinstance(data, Tensor) and data.is_meta and options.get("device") is None:
        options["device"] = devices.META
    return with_options(_from_data(data, dtype), **options)


@function()
def scalar_tensor(s: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    return full((), s, dtype=dtype or DEFAULT.dtype, **options)


@function()
@pure
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Without a copy where possible. A Var keeps its value and its autograd node."""
    if isinstance(data, np.ndarray) and min(data.strides, default=0) >= 0:
        data = from_numpy(data)
    elif isinstance(data, TensorBase) and not isinstance(data, Tensor):
        data = record(shapes.identity, data)
    if not isinstance(data, Tensor):
        return tensor(data, dtype=dtype, device=device)
    if device is None and devices.get_default_device() is devices.META:
        device = devices.META
    return data.to(device=device, dtype=dtype)


@function()
def asarray(
    obj: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    if hasattr(obj, "untyped"):  # a storage, whose bytes are taken as they are
        obj = obj._bytes().view(dtype or DEFAULT.dtype)
    x = as_tensor(obj, dtype, device)
    if copy is False and not (x is obj or aliasing.borrowed_view(x) is not None):
        raise ValueError(f"asarray needs a copy to make {x.dtype} of this {type(obj).__name__}.")
    x = x.clone() if copy else x
    if requires_grad not in (None, x.requires_grad):
        x = x.detach().requires_grad_(requires_grad)
    return x


@function()
def from_numpy(ndarray: NDArray[Any]) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy takes an ndarray, but got a {type(ndarray).__name__}.")
    dtype = from_numpy_dtype(ndarray.dtype)
    if not ndarray.dtype.isnative:
        raise ValueError("from_numpy cannot share swapped bytes; pass a copy.")
    for step in ndarray.strides:
        if step < 0:
            raise ValueError("from_numpy cannot share negative strides; pass a copy.")
        if step % ndarray.itemsize:
            raise ValueError("from_numpy needs strides that are whole elements; pass a copy.")
    if dtype.is_complex:
        return Tensor._from_parts(from_numpy(ndarray.real), from_numpy(ndarray.imag))
    x = aliasing.borrowing(Tensor, np.asarray(ndarray), dtype._engine)
    if CONTEXT.inference:
        x._is_inference = True
    return x


@function()
def frombuffer(
    buffer: Any, *, dtype: Any, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    if not memoryview(buffer).nbytes or not count:
        raise ValueError("frombuffer needs a buffer and a count that are not empty.")
    x = from_numpy(np.frombuffer(buffer, as_dtype(dtype)._numpy, count, offset))
    x.requires_grad = requires_grad
    return x


def construct_legacy(dtype: dtypes.dtype, *args: Any, device: Any = None) -> Tensor:
    """The legacy constructors, which take extents or data, and ignore a default device of meta."""
    device = devices.current() if device is None else device
    if len(args) == 1 and isinstance(args[0], Tensor):
        if args[0].dtype is not dtype and dtype is not DEFAULT.dtype:
            raise TypeError(f"Expected a tensor of {dtype}, but got one of {args[0].dtype}.")
        return args[0][...]
    if len(args) == 1 and hasattr(args[0], "untyped"):  # a storage
        return empty(0, dtype=dtype, device=device).set_(args[0])
    if len(args) == 1 and not isinstance(args[0], Size | int | np.integer):
        if isinstance(args[0], float):
            raise TypeError("This constructor takes extents or a sequence. Use torch.tensor.")
        return tensor(args[0], dtype=dtype, device=device)
    return full(spread_ints("Tensor", args or (0,)), 0, dtype=dtype, device=device)


Tensor._legacy = staticmethod(construct_legacy)


@method()
def new(input: Tensor, *args: Any, device: Any = None) -> Tensor:
    return construct_legacy(input.dtype, *args, device=input.device if device is None else device)


@pure
def filled(shape: Shape, value: Any, dtype: dtypes.dtype) -> Tensor:
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if dtype.is_complex:
        parts = [filled(shape, part, dtype.to_real()) for part in (value.real, value.imag)]
        return Tensor._from_parts(*parts)
    check_fits(value, dtype)
    x = record(creation.full, value, shape=shape, dtype=dtype._engine)
    if META.is_in_use and is_on_meta():
        x._label(devices.META)
    return x


@function()
def full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    value = fill_value.item() if isinstance(fill_value, Tensor) else fill_value
    target = as_dtype(dtype) if dtype else dtype_of_number(value)
    return with_options(filled(spread_ints("full", [size]), value, target), **options)


def options_like(x: Tensor, dtype: Any, options: dict[str, Any]) -> dict[str, Any]:
    device = options.get("device")
    return options | {"dtype": dtype or x.dtype, "device": x.device if device is None else device}


def shaped_like(x: Tensor, make: Callable[..., Tensor], dtype: Any, **options: Any) -> Tensor:
    """`make(shape, dtype=..., ...)`, with whatever is not given taken from `x`."""
    keeps_layout = options.get("memory_format") in (None, dtypes.preserve_format)
    if keeps_layout:
        options.pop("memory_format", None)
    result = map_like(make(shape_of(x), **options_like(x, dtype, options)), x)
    if keeps_layout:
        result._layout = None
        laid_out_like(result, x)
    return result


@function()
@pure
def full_like(input: Tensor, fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    return shaped_like(input, full, dtype, fill_value=fill_value, **options)


@method()
def new_full(
    input: Tensor, size: Sequence[int], fill_value: Any, *, dtype: Any = None, **options: Any
) -> Tensor:
    return map_like(full(size, fill_value, **options_like(input, dtype, options)), input)


@method()
def new_tensor(input: Tensor, data: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    return tensor(data, **options_like(input, dtype, options))


def _register_constant(name: str, value: int) -> Callable[..., Tensor]:
    """Register `zeros`, `zeros_like` and `new_zeros`, or the like."""

    def make(*extents: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
        shape, target = spread_ints(name, extents, size), as_dtype(dtype or DEFAULT.dtype)
        return with_options(filled(shape, value, target), **options)

    def like(input: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
        return shaped_like(input, make, dtype, **options)

    def new(input: Tensor, *extents: Any, dtype: Any = None, **options: Any) -> Tensor:
        return map_like(make(*extents, **options_like(input, dtype, options)), input)

    function(name=f"{name}_like")(like)
    method(name=f"new_{name}")(new)
    return function(name=name)(make)


zeros = _register_constant("zeros", 0)
ones = _register_constant("ones", 1)
empty = _register_constant("empty", 0)


# Ranges and windows


def _as_numbers(*values: Any) -> list[Any]:
    return [each.item() if isinstance(each, Tensor | np.generic) else each for each in values]


def _truncated(numbers: list[Any], dtype: Any) -> list[Any]:
    """PyTorch takes the bounds of a range of integers as integers."""
    if not as_dtype(dtype)._engine.is_integer:
        return numbers
    return [int(x) if isinstance(x, float) and math.isfinite(x) else x for x in numbers]


@function()
@pure
def arange(
    start: Any = None, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any
) -> Tensor:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    numbers = _as_numbers(start, end, step)
    if dtype is not None and as_dtype(dtype) is NAMED["int64"]:  # the count too is of integers
        numbers = _truncated(numbers, dtype)
    start, end, step = numbers
    is_whole = all(isinstance(each, int) for each in numbers)
    if not (is_whole or all(map(math.isfinite, numbers))) or step == 0 or (end - start) * step < 0:
        raise ShapeError(f"arange cannot go from {start} to {end} in steps of {step}.")
    target = as_dtype(dtype or (NAMED["int64"] if is_whole else DEFAULT.dtype))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    first, stride = _truncated([start, step], target)
    steps = record(creation.arange, first, stride, count=count, dtype=target._engine)
    return with_options(steps if steps.dtype is target else steps.to(target), **options)


@function(name="range")
def _range(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    """The old form, which includes `end` and gives floats."""
    steps = arange(math.floor((end - start) / step) + 1, dtype=NAMED["float64"])
    return with_options((steps * step + start).to(dtype or DEFAULT.dtype), **options)


def _linspace(start: Any, end: Any, steps: int, dtype: dtypes.dtype) -> Tensor:
    count = operator.index(steps)
    check_shape("linspace", [count])
    ends = float(start), float(end)
    return record(creation.linspace, *ends, count=count, dtype=dtype._engine)


@function()
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    target = as_dtype(dtype or DEFAULT.dtype)
    start, end = _truncated(_as_numbers(start, end), target)
    return with_options(_linspace(start, end, steps, target).to(target), **options)


@function()
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    start, end = _truncated(_as_numbers(start, end), dtype or DEFAULT.dtype)
    powers = base ** _linspace(start, end, steps, dtypes.REAL[FLOAT64])
    return with_options(powers.to(dtype or DEFAULT.dtype), **options)


@function()
@pure
def eye(n: int, m: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    shape = spread_ints("eye", (n, n if m is None else m))
    target = as_dtype(dtype or DEFAULT.dtype)
    ones = record(creation.eye, shape=shape, dtype=target._engine)
    return with_options(ones.to(target) if target.is_complex else ones, **options)


def _register_triangle_indices(name: str, keep: Callable[..., Any]) -> None:
    def indices(
        row: int, col: int, offset: int = 0, *, dtype: Any = None, **options: Any
    ) -> Tensor:
        return tensor(np.stack(keep(row, offset, col)), dtype=dtype or NAMED["int64"], **options)

    function(name=name)(indices)


_register_triangle_indices("tril_indices", np.tril_indices)
_register_triangle_indices("triu_indices", np.triu_indices)


def cosine_window(
    length: int, periodic: bool, *coefficients: float, dtype: Any = None, **options: Any
) -> Tensor:
    target = as_dtype(dtype or DEFAULT.dtype)
    if not target.is_floating_point:
        raise DTypeError(f"A window holds floats, but {target} was asked for.")
    settings = {"count": operator.index(length), "is_periodic": bool(periodic)}
    return with_options(
        record(creation.cosine_window, *coefficients, **settings).to(target), **options
    )


@function()
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return cosine_window(window_length, periodic, 0.5, -0.5, **options)


@function()
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    return cosine_window(window_length, periodic, alpha, -beta, **options)


@function()
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return cosine_window(window_length, periodic, 0.42, -0.5, 0.08, **options)
