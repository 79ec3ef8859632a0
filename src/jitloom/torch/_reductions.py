"""Sums, extremes and cumulative totals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, INT64, UINT8, DType
from jitloom._engine.ops import activations, reductions, shapes
from jitloom.torch import return_types
from jitloom.torch._aliasing import ComplexOperandError
from jitloom.torch._autocast import (
    CUDA_FP32,
    FP32,
)
from jitloom.torch._dtypes import DEFAULT, as_dtype
from jitloom.torch._precision import rounded_once
from jitloom.torch._publishing import FUNCTIONS, function, method, operation
from jitloom.torch._recording import (
    Dims,
    Op,
    as_floats,
    axes_in,
    axis_in,
    record,
    record_all,
    record_linear,
    shape_of,
    spread_ints,
)
from jitloom.torch._tensor import Tensor


def reduced(who: str, op: Op, x: Tensor, dim: Dims, keepdim: bool, /, **attributes: Any) -> Tensor:
    return record(op, x, axes=axes_in(who, x, dim), keepdims=bool(keepdim), **attributes)


def _accumulator_dtype(x: Tensor, dtype: Any) -> DType:
    if dtype is None:
        own = x._stored.type.dtype
        return own if own.is_float else INT64
    if as_dtype(dtype).is_complex:
        raise ComplexOperandError
    return as_dtype(dtype)._engine


def floats_for(who: str, x: Tensor, dtype: Any = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    if not x._stored.type.dtype.is_float:
        raise DTypeError(f"{who} takes floats, but got {x.dtype}.", hint="Use float() first.")
    return x


@operation(autocast=CUDA_FP32, linear=True)
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _accumulator_dtype(input, dtype)
    return reduced("sum", reductions.reduce, input, dim, keepdim, op="add", dtype=total)


@operation(autocast=FP32)
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _accumulator_dtype(input, dtype)
    return reduced("prod", reductions.reduce, input, dim, keepdim, op="mul", dtype=total)


@operation(linear=True)
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return reduced("mean", reductions.mean, floats_for("mean", input, dtype), dim, keepdim)


@method()
def sum_to_size(input: Tensor, *extents: Any, size: Any = None) -> Tensor:
    shape = spread_ints("sum_to_size", extents, size)
    if shape and shape == input.shape:
        return input
    input.new_empty(shape).expand(input.shape)  # for its check
    x = input if input._stored.type.dtype.is_float else input.long()
    return record(shapes.summed_to, x, shape=shape, dtype=x._stored.type.dtype)


@operation()
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@operation()
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _mean_of_numbers(floats_for("nanmean", input, dtype), dim, keepdim)


@rounded_once
def _mean_of_numbers(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return nansum(x, dim, keepdim) / sum(~x.isnan(), dim, keepdim)


@operation()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return sum(input.ne(0), dim)


def _register_logical(name: str, op: str) -> None:
    def logical(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        # Unlike the other reductions, these take an empty list for no axes.
        axes = () if isinstance(dim, tuple | list) and not dim else axes_in(name, input, dim)
        settings = {"op": op, "axes": axes, "keepdims": bool(keepdim), "dtype": BOOL}
        result = record(reductions.reduce, input, **settings)
        return result.byte() if input._stored.type.dtype is UINT8 else result

    operation(name=name)(logical)


_register_logical("all", "and")
_register_logical("any", "or")


@operation(autocast=CUDA_FP32)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return reduced("logsumexp", activations.logsumexp, as_floats(input), dim, keepdim)


def _register_extremes(name: str, op: str) -> Callable[..., Tensor]:
    """Register `max`, `amax`, `argmax` and `cummax`, or those of `min`."""
    pair, cumulative_pair = getattr(return_types, name), getattr(return_types, f"cum{name}")

    def check_not_empty(x: Tensor, dim: Dims) -> None:
        shape = shape_of(x)
        if 0 in shape and any(not shape[axis] for axis in axes_in(name, x, dim) or ()):
            raise IndexError(f"{name} over dim {dim} of shape {list(shape)} has no elements.")

    def with_index(x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, ...]:
        check_not_empty(x, dim)
        axes = axes_in(name, x, dim if dim is None else (dim,))
        settings = {"op": op, "axes": axes, "keepdims": bool(keepdim), "dtype": INT64}
        return record_all(reductions.arg_reduce, x, **settings)

    def value(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        check_not_empty(input, dim)
        return reduced(name, reductions.shared_extreme, input, dim, keepdim, op=op)

    def overloaded(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
    ) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return FUNCTIONS[op](input, dim if other is None else other)
        return value(input) if dim is None else pair(with_index(input, dim, keepdim))

    def index(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return with_index(input, dim, keepdim)[1]

    def cumulative(input: Tensor, dim: int) -> Any:
        axis, x = axis_in(f"cum{name}", input, dim), input if input.ndim else input[None]
        found = record_all(reductions.cummin_or_cummax, x, axis=axis, largest=name == "max")
        return cumulative_pair([each if input.ndim else each[0] for each in found])

    for prefix, plain in (("", overloaded), ("arg", index), ("cum", cumulative), ("a", value)):
        operation(name=prefix + name)(plain)
    return value


amax, amin = _register_extremes("max", "maximum"), _register_extremes("min", "minimum")


@operation()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return return_types.aminmax(amin(input, dim, keepdim), amax(input, dim, keepdim))


@function("trapz", autocast=CUDA_FP32)
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    if x is not None and dx is not None:
        raise TypeError("trapezoid takes x or dx, but not both.")
    spacing = x if x is not None else 1.0 if dx is None else dx
    is_integer = y._stored.type.dtype.is_integer
    y, axis = y if is_integer else as_floats(y), axis_in("trapezoid", y, dim)
    return record(reductions.trapezoid, y, spacing, axis=axis, default=DEFAULT.dtype._engine)


def _register_cumulative(op: Op, *, linear: bool = False) -> None:
    def cumulative(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
        axis, x = axis_in(op.name, input, dim), input if dtype is None else input.to(dtype)
        x = x if dtype or x._stored.type.dtype.is_float else x.long()
        return record(op, x, axis=axis) if x.ndim else x.clone()

    operation(name=op.name, in_place=True, autocast=CUDA_FP32, linear=linear)(cumulative)


_register_cumulative(reductions.cumsum, linear=True)
_register_cumulative(reductions.cumprod)


@operation()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    axis, x = axis_in("logcumsumexp", input, dim), floats_for("logcumsumexp", input)
    return record(reductions.logcumsumexp, x, axis=axis) if x.ndim else x.clone()


@operation()
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    if n < 0 or not input.ndim:
        raise ShapeError(f"diff cannot be taken {n} times of shape {list(input.shape)}.")
    if n == 0:
        prepend = append = None
    parts = [each for each in (prepend, input, append) if each is not None]
    x: Tensor = FUNCTIONS["cat"](parts, dim)
    for _ in range(min(n, x.shape[dim])):
        x = record_linear(reductions.diff, x, axis=axis_in("diff", x, dim))
    return x


def _register_softmax(op: Op) -> None:
    def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
        x = input if dtype is None else input.to(dtype)
        if not x._stored.type.dtype.is_float:
            raise NotImplementedError(f"{op.name} takes floats, but got {x.dtype}.")
        return record(op, x, axes=axes_in(op.name, x, (dim,)))

    operation(name=op.name, autocast=CUDA_FP32)(softmax)


_register_softmax(activations.softmax)
_register_softmax(activations.log_softmax)
