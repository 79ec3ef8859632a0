"""Reductions and scans: sums, extremes, softmax, variances and norms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, INT64, UINT8, DType
from jitloom._engine.ops import activations, reductions, shapes, statistics
from jitloom._engine.ops.checks import checked
from jitloom._engine.tensor.aliasing import ComplexOperandError
from jitloom._engine.tensor.saved import saving
from jitloom.torch import return_types
from jitloom.torch._ops.autocast import CUDA_FP32, FP32, rounded_once
from jitloom.torch._ops.creation import tensor
from jitloom.torch._ops.registry import FUNCTIONS, dispatched, function, method, operation
from jitloom.torch._tensor.dtypes import DEFAULT, as_dtype, promote_types
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import (
    Dims,
    Op,
    as_floats,
    axes_in,
    axis_in,
    ints,
    record,
    record_all,
    record_complex,
    record_linear,
    shape_of,
    spread_ints,
)
from jitloom.torch._tensor.tensor import Tensor


def reduced(who: str, op: Op, x: Tensor, dim: Dims, keepdim: bool, /, **attributes: Any) -> Tensor:
    return record(op, x, axes=axes_in(who, x, dim), keepdims=bool(keepdim), **attributes)


def _accumulator_dtype(x: Tensor, dtype: Any) -> DType:
    if dtype is None:
        own = x._stored.type.dtype
        return own if own.is_float else INT64
    if as_dtype(dtype).is_complex:
        raise ComplexOperandError
    return as_dtype(dtype)._engine


def require_floats(who: str, x: Tensor, dtype: Any = None) -> Tensor:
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
    return reduced("mean", reductions.mean, require_floats("mean", input, dtype), dim, keepdim)


@method(linear=True)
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
    return _mean_of_numbers(require_floats("nanmean", input, dtype), dim, keepdim)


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

    def located(composite: Op, x: Tensor, dim: int | None, keepdim: bool) -> Any:
        check_not_empty(x, dim)
        axes = axes_in(name, x, dim if dim is None or type(dim) is int else (dim,))
        return record(composite, x, op=op, axes=axes, keepdims=bool(keepdim), dtype=INT64)

    def value(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        check_not_empty(input, dim)
        return reduced(name, reductions.shared_extreme, input, dim, keepdim, op=op)

    def overloaded(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
    ) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return FUNCTIONS[op](input, dim if other is None else other)
        if dim is None:
            return value(input)
        return pair(located(reductions.arg_reduce, input, dim, keepdim))

    def index(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return located(reductions.extreme_position, input, dim, keepdim)  # type: ignore[no-any-return]

    def cumulative(input: Tensor, dim: int) -> Any:
        axis, x = axis_in(f"cum{name}", input, dim), input if input.ndim else input[None]
        found = record_all(reductions.cummin_or_cummax, x, axis=axis, largest=name == "max")
        return cumulative_pair([each if input.ndim else each[0] for each in found])

    for prefix, plain in (("", overloaded), ("arg", index), ("cum", cumulative), ("a", value)):
        operation(name=prefix + name)(plain)
    return value


amax, amin = _register_extremes("max", "maximum"), _register_extremes("min", "minimum")


@operation(exact_out=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return return_types.aminmax(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _register_quadrature(op: Op, *aliases: str) -> None:
    def integral(
        y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
    ) -> Tensor:
        if x is not None and dx is not None:
            raise TypeError(f"{op.name} takes x or dx, but not both.")
        spacing = x if x is not None else 1.0 if dx is None else dx
        is_integer = y._stored.type.dtype.is_integer
        y, axis = y if is_integer else as_floats(y), axis_in(op.name, y, dim)
        return record(op, y, spacing, axis=axis, default=DEFAULT.dtype._engine)

    function(*aliases, name=op.name, autocast=CUDA_FP32)(integral)


_register_quadrature(reductions.trapezoid, "trapz")
_register_quadrature(reductions.cumulative_trapezoid)


def _derivative(y: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """That of the parabola through each point and its neighbours."""
    y = y.movedim(axis, -1)
    are_places = isinstance(spacing, Tensor) and spacing.ndim
    if y.shape[-1] <= edge_order or (are_places and spacing.shape != y.shape[-1:]):
        raise ShapeError(
            f"gradient needs over {edge_order} elements along dim {axis}, and as many "
            f"coordinates if any, but there are {y.shape[-1]}."
        )
    if are_places and spacing.is_meta != y.is_meta:
        raise JitloomError(f"gradient got an input on {y.device}, and spacing on {spacing.device}.")
    gaps = spacing.diff() if are_places else spacing
    slopes = y.diff() / gaps
    if are_places:
        before, after = gaps[:-1], gaps[1:]
        inner = (slopes[..., :-1] * after + slopes[..., 1:] * before) / (before + after)
    else:
        inner = (y[..., 2:] - y[..., :-2]) / (2 * gaps)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:  # a chord's slope is the mean of the parabola's at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    joined: Tensor = FUNCTIONS["cat"](
        [each.movedim(-1, axis) for each in (first, inner, last)], axis
    )
    return joined


@function()
def gradient(
    input: Tensor, *, spacing: Any = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Finite differences along each of `dim`. `spacing` has a gap or the coordinates for each."""
    dims = range(input.ndim) if dim is None else ints("gradient", dim)
    axes = [axis_in("gradient", input, each) for each in dims]
    if not isinstance(spacing, tuple | list):
        spacing = [1 if spacing is None else spacing] * len(axes)
    if edge_order not in (1, 2) or not len(spacing) == len(axes) == len(set(axes)):
        raise ShapeError(
            "gradient needs an edge_order of 1 or 2, and a spacing for each of distinct dims, but "
            f"got {edge_order}, and {len(spacing)} for {axes}."
        )
    y = input if input.is_complex() else as_floats(input)
    return tuple([_derivative(y, *pair, edge_order) for pair in zip(axes, spacing, strict=True)])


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
    axis, x = axis_in("logcumsumexp", input, dim), require_floats("logcumsumexp", input)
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
    return laid_out_by(x, input) if len(parts) == 1 else x


def _register_softmax(op: Op) -> None:
    def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
        x = input if dtype is None else input.to(dtype)
        if not x._stored.type.dtype.is_float:
            raise NotImplementedError(f"{op.name} takes floats, but got {x.dtype}.")
        return record(op, x, axes=axes_in(op.name, x, (dim,)))

    operation(name=op.name, autocast=CUDA_FP32)(softmax)


_register_softmax(activations.softmax)
_register_softmax(activations.log_softmax)


@rounded_once
def _with_fractional_correction(
    op: Op, x: Tensor, dim: Dims, keepdim: bool, correction: float
) -> Tensor:
    uncorrected = reduced(op.name, op, x, dim, keepdim, correction=0)
    count = x.numel() // (uncorrected.numel() or 1)
    scale = count / (count - correction) if count > correction else math.inf
    return uncorrected * (scale if op is reductions.variance else math.sqrt(scale))


def _register_dispersion(name: str, op: Op) -> None:
    """Register `var` and `var_mean`, or those of `std`."""

    def dispersion(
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
            return _with_fractional_correction(
                op, require_floats(name, input), dim, keepdim, correction
            )
        return reduced(
            name, op, require_floats(name, input), dim, keepdim, correction=int(correction)
        )

    def with_mean(
        input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        average = input.mean(None if isinstance(dim, bool) else dim, keepdim)
        return dispatched(dispersion)(input, dim, unbiased, keepdim, **options), average

    operation(name=name)(dispersion)
    function(name=f"{name}_mean")(with_mean)


_register_dispersion("var", reductions.variance)
_register_dispersion("std", reductions.standard_deviation)


@operation()
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Of the rows. Weights are checked eagerly."""
    if fweights is not None and fweights.is_floating_point():
        raise DTypeError(f"cov takes fweights as integers, but got {fweights.dtype}.")
    if any(weights is not None and (weights < 0).any() for weights in (fweights, aweights)):
        raise JitloomError("cov cannot take a negative weight.")
    given = [weights for weights in (fweights, aweights) if weights is not None]
    if given and not (given[0] * given[-1]).any():
        raise JitloomError("cov cannot take weights that sum to zero.")
    if aweights is not None:
        input = input.to(promote_types(input.dtype, aweights.dtype))
    return record_complex(statistics.covariance, as_floats(input), fweights, aweights, correction)


@operation()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    limits = statistics.histogram_range(min, max)
    if min == max:
        input = record(checked, input.detach(), what="histc's own range", domain="finite")
    counts = record(statistics.histogram, input.detach(), *limits, bins=operator.index(bins))
    return counts.to(input.dtype)


@operation()
def hash_tensor(input: Tensor, dim: Dims = None, *, keepdim: bool = False, mode: int = 0) -> Tensor:
    """The exclusive or of the elements' 64-bit forms. It is computed eagerly, on the host."""
    if input.is_complex():
        raise ComplexOperandError
    axes = axes_in("hash_tensor", input, dim)
    if mode != 0 or any(not input.shape[axis] for axis in axes or range(input.ndim)):
        raise JitloomError(
            f"hash_tensor cannot take mode {mode} over {dim} of {list(input.shape)}."
        )
    wide = input.detach().double() if input._stored.type.dtype.is_float else input.long()
    bits = wide.numpy(force=True).view(np.uint64)
    hashes = np.bitwise_xor.reduce(bits, axis=axes, keepdims=True)
    return tensor(hashes if keepdim else np.squeeze(hashes, axes))


@operation()
def corrcoef(input: Tensor) -> Tensor:
    return record_complex(statistics.correlation, as_floats(input))


@operation(autocast=CUDA_FP32)
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x, power = require_floats("norm", input, dtype), 2 if p in ("fro", None) else p
    if isinstance(power, str):
        from jitloom.torch.linalg import matrix_norm  # noqa: PLC0415 - it brings in LAPACK's rules

        return matrix_norm(x, power, (-2, -1) if dim is None else dim, keepdim)
    if math.isinf(power):  # by these, so that ties share the gradient
        result = (amax if power > 0 else amin)(x.abs(), dim, keepdim)
        return saving("norm", result, x, result)
    (order, operand), axes = reductions.norm_order(power), axes_in("norm", x, dim)
    return record(reductions.norm, x, operand, None, order=order, axes=axes, keepdims=bool(keepdim))


@operation(autocast=CUDA_FP32)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    result = _distance(input, other, p)
    return saving("dist", result, input, other, result)


@rounded_once
def _distance(a: Tensor, b: Tensor, p: float) -> Tensor:
    return (a - b).norm(p)


@operation(in_place=True, autocast=CUDA_FP32)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    axis = axis_in("renorm", input, dim)
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ShapeError(
            "renorm needs at least 2 axes, a positive p and a maxnorm of at least 0, but got "
            f"shape {list(input.shape)}, {p} and {maxnorm}."
        )
    order, power = reductions.norm_order(p)
    others = tuple([n for n in range(input.ndim) if n != axis])
    x = require_floats("renorm", input)
    return record(reductions.renorm, x, power, maxnorm, order=order, axes=others)
