"""Sums, extremes, moments and running totals."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, INT64, UINT8, DType
from jitloom._engine.maths import activations, ordering, reductions, shapes
from jitloom.torch._absent import lacks
from jitloom.torch._dtypes import DEFAULT, as_dtype
from jitloom.torch._publishing import FUNCTIONS, function, method, named, operation
from jitloom.torch._recording import (
    Dims,
    axes_in,
    axis_in,
    record,
    record_all,
    shape_of,
    spread_ints,
)
from jitloom.torch._tensor import Tensor
from jitloom.torch.return_types import named as named_tuple


def _reduced(
    who: str, op: Any, x: Tensor, dim: Dims, keepdim: bool, /, **attributes: Any
) -> Tensor:
    return record(op, x, axes=axes_in(who, x, dim), keepdims=bool(keepdim), **attributes)


def _total_dtype(x: Tensor, dtype: Any) -> DType:
    own = x._stored.type.dtype
    return as_dtype(dtype)._engine if dtype else own if own.is_float else INT64


def _floats(who: str, x: Tensor, dtype: Any = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    if not x._stored.type.dtype.is_float:
        raise DTypeError(f"{who} takes floats, but got {x.dtype}.", hint="Use float() first.")
    return x


def _inexact(x: Tensor) -> Any:
    return x if x._stored.type.dtype.is_float else x.to(DEFAULT.dtype)


@operation()
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _total_dtype(input, dtype)
    return _reduced("sum", reductions.reduce, input, dim, keepdim, op="add", dtype=total)


@operation()
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = _total_dtype(input, dtype)
    return _reduced("prod", reductions.reduce, input, dim, keepdim, op="mul", dtype=total)


@operation()
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _reduced("mean", reductions.mean, _floats("mean", input, dtype), dim, keepdim)


@method()
def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    shape = spread_ints("sum_to_size", size)
    input.new_empty(shape).expand(input.shape)  # for its check
    x = input if shape == input.shape or input._stored.type.dtype.is_float else input.long()
    return record(shapes.summed_to, x, shape=shape, dtype=x._stored.type.dtype)


@operation()
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@operation()
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = _floats("nanmean", input, dtype)
    return nansum(x, dim, keepdim) / sum(~x.isnan(), dim, keepdim)


@operation()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return sum(input.ne(0), dim)


def _logical(name: str, op: str) -> None:
    def logical(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        result = _reduced(name, reductions.reduce, input, dim, keepdim, op=op, dtype=BOOL)
        return result.byte() if input._stored.type.dtype is UINT8 else result

    operation()(named(name, logical))


_logical("all", "and")
_logical("any", "or")


@operation()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _reduced("logsumexp", activations.log_sum_exp, _inexact(input), dim, keepdim)


def _extremes(name: str, op: str) -> Callable[..., Tensor]:
    """Publish `max`, `amax`, `argmax` and `cummax`, or those of `min`."""
    pair, running_pair = named_tuple(name), named_tuple(f"cum{name}")

    def check_not_empty(x: Tensor, dim: Dims) -> None:
        shape = shape_of(x)
        if 0 in shape and any(not shape[axis] for axis in axes_in(name, x, dim) or ()):
            raise IndexError(f"{name} over dim {dim} of shape {list(shape)} has no elements.")

    def with_position(x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, ...]:
        check_not_empty(x, dim)
        axes = axes_in(name, x, dim if dim is None else (dim,))
        settings = {"op": op, "axes": axes, "keepdims": bool(keepdim), "dtype": INT64}
        return record_all(reductions.arg_reduce, x, **settings)

    def value(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        check_not_empty(input, dim)
        return _reduced(name, reductions.shared_extreme, input, dim, keepdim, op=op)

    def either(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return FUNCTIONS[op](input, dim if other is None else other)
        return value(input) if dim is None else pair(with_position(input, dim, keepdim))

    def position(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return with_position(input, dim, keepdim)[1]

    def running(input: Tensor, dim: int) -> Any:
        axis, x = axis_in(f"cum{name}", input, dim), input if input.ndim else input[None]
        found = record_all(ordering.running_extreme, x, axis=axis, largest=name == "max")
        return running_pair([each if input.ndim else each[0] for each in found])

    for prefix, plain in (("", either), ("arg", position), ("cum", running), ("a", value)):
        operation()(named(prefix + name, plain))
    return value


amax, amin = _extremes("max", "maximum"), _extremes("min", "minimum")


@operation()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return named_tuple("aminmax", "min max")(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _spread(name: str, op: Any) -> None:
    """Publish `var` and `var_mean`, or those of `std`."""

    def spread(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if correction is None:
            correction = 1 if unbiased is None else unbiased
        elif unbiased is not None:
            raise TypeError(f"{name} takes unbiased or correction, but not both.")
        if correction != int(correction):
            raise lacks(f"a fractional correction in {name}")
        return _reduced(name, op, _floats(name, input), dim, keepdim, correction=int(correction))

    def with_mean(
        input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        centre = mean(input, None if isinstance(dim, bool) else dim, keepdim)
        return spread(input, dim, unbiased, keepdim, **options), centre

    operation()(named(name, spread))
    function()(named(f"{name}_mean", with_mean))


_spread("var", reductions.variance)
_spread("std", reductions.standard_deviation)


@operation()
def cov(input: Tensor, *, correction: int = 1) -> Any:
    """Of the rows."""
    if input.ndim > 2:
        raise ShapeError(f"cov takes at most 2 axes, but got shape {list(input.shape)}.")
    rows = FUNCTIONS["atleast_2d"](_inexact(input))
    centred = rows - rows.mean(1, keepdim=True)
    return (centred @ centred.H / max(rows.shape[1] - correction, 0)).squeeze()


@operation()
def corrcoef(input: Tensor) -> Any:
    covariance = cov(input)
    spread = (covariance.diagonal() if covariance.ndim else covariance[None]).sqrt()
    return (covariance / spread / spread[:, None]).clamp(-1, 1).squeeze()


@function("trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Any:
    heights = y.movedim(dim, -1)
    widths = dx if x is None else diff(x.movedim(dim, -1) if x.ndim == y.ndim else x)
    return sum((heights[..., 1:] + heights[..., :-1]) * widths, -1) / 2


@operation()
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x, power = _floats("norm", input, dtype), 2 if p in ("fro", None) else p
    if isinstance(power, str):
        matrix_norm = importlib.import_module("jitloom.torch.linalg").matrix_norm
        return matrix_norm(x, power, (-2, -1) if dim is None else dim, keepdim)  # type: ignore[no-any-return]
    if math.isinf(power):
        return (amax if power > 0 else amin)(x.abs(), dim, keepdim)
    order, operand = (str(int(power)), None) if power in (0, 1, 2) else ("any", float(power))
    axes = axes_in("norm", x, dim)
    return record(reductions.norm, x, operand, None, order=order, axes=axes, keepdims=bool(keepdim))


@operation()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return norm(input - other, p)


@operation(in_place=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Any:
    axis = axis_in("renorm", input, dim)
    if input.ndim < 2:
        raise ShapeError(f"renorm needs at least 2 axes, but got shape {list(input.shape)}.")
    norms = norm(input, p, [n for n in range(input.ndim) if n != axis], keepdim=True)
    return input * (maxnorm / (norms + 1e-7)).masked_fill(norms <= maxnorm, 1)


def _running(op: Any) -> None:
    def running(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
        axis, x = axis_in(op.name, input, dim), input if dtype is None else input.to(dtype)
        x = x if dtype or x._stored.type.dtype.is_float else x.long()
        return record(op, x, axis=axis) if x.ndim else x.clone()

    operation(in_place=True)(named(op.name, running))


_running(ordering.cumsum)
_running(ordering.cumprod)


@operation()
def logcumsumexp(input: Tensor, dim: int) -> Any:
    axis, x = axis_in("logcumsumexp", input, dim), _floats("logcumsumexp", input)
    return record(ordering.running_log_sum_exp, x, axis=axis) if x.ndim else x.clone()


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
    x: Tensor = FUNCTIONS["cat"](
        [each for each in (prepend, input, append) if each is not None], dim
    )
    for _ in range(min(n, x.shape[dim])):
        later, earlier = (x.narrow(dim, start, x.shape[dim] - 1) for start in (1, 0))
        x = later ^ earlier if x._stored.type.dtype is BOOL else later - earlier
    return x
