"""Reductions over axes: sums, extremes, moments and norms; and scans and differences along one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.algebra import ravel
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, UINT8, DType
from jitloom._engine.ir.elementwise import MAXIMUM, SQRT, common_dtype, full_like, where
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.row_ops import prefix_reduce
from jitloom._engine.ops.checks import axes_of, axis_of
from jitloom._engine.ops.elementwise import as_float, hypot, like, logaddexp, rounded_once
from jitloom._engine.ops.indexing import index_dtype, narrow, scatter, shifted
from jitloom._engine.ops.manipulation import flip
from jitloom._engine.ops.shapes import along, swap_last
from jitloom._engine.ops.traits import NO, OTHER, full_precision, saves, saves_nothing

Axes = tuple[int, ...] | None


def count_of(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def keepdims_shape(x: Node, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


def check_not_empty(who: str, x: Node, axes: Sequence[int]) -> None:
    if count_of(x, axes) == 0:
        raise ShapeError(f"{who} over axes {list(axes)} of shape {list(x.shape)} has no elements.")


@saves(OTHER, output=OTHER, nothing_if_linear=True)
@full_precision
@composite
def reduce(x: Node, *, op: str, axes: Axes, keepdims: bool, dtype: DType | None = None) -> Node:
    """`x` is cast to `dtype` first."""
    chosen = axes_of({"add": "sum", "mul": "prod"}.get(op, op), x, axes)
    if op in ("maximum", "minimum"):
        check_not_empty(op, x, chosen)
    return meta.reduce(op, x if dtype is None else x.cast(dtype), chosen, keepdims=keepdims)


@saves(OTHER, output=OTHER)
@full_precision
@composite
def shared_extreme(x: Node, *, op: str, axes: Axes, keepdims: bool) -> Node:
    """`op` is "maximum" or "minimum". The elements that tie divide its gradient among them."""
    return reduce(x, op=op, axes=axes, keepdims=keepdims)


@shared_extreme.gradient
def _(grad: Node, out: Node, x: Node, *, axes: Axes, **_: object) -> list[Node]:
    chosen = axes_of("max", x, axes)
    kept = keepdims_shape(x, chosen)
    wins = x.eq(meta.reshape(out, kept)) | x.ne(x)
    winners = meta.reduce("add", wins.cast(INT32), chosen, keepdims=True)
    return [where(wins, meta.reshape(grad, kept) / winners, 0)]


@saves_nothing
@full_precision
@composite
def mean(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    chosen = axes_of("mean", x, axes)
    total = meta.reduce("add", as_float(x), chosen, keepdims=keepdims)
    return like(total / count_of(x, chosen), x)


@full_precision
@composite
def variance(x: Node, *, axes: Axes, keepdims: bool, correction: int) -> Node:
    """In two passes, so that a large mean does not cancel it away."""
    chosen, working = axes_of("variance", x, axes), as_float(x)
    deviation = working - mean(working, axes=chosen, keepdims=True)
    squares = meta.reduce("add", deviation * deviation, chosen, keepdims=keepdims)
    return like(squares / max(count_of(x, chosen) - correction, 0), x)


def safe_sqrt(x: Node) -> Node:
    """The square root, with a gradient of zero at zero."""
    is_zero = x.eq(0)
    return where(is_zero, 0, SQRT(where(is_zero, 1, x)))


@saves(OTHER, output=OTHER)
@full_precision
@composite
def standard_deviation(x: Node, *, axes: Axes, keepdims: bool, correction: int) -> Node:
    spread = variance(as_float(x), axes=axes, keepdims=keepdims, correction=correction)
    return like(safe_sqrt(spread), x)


def position_over(x: Node, axes: Sequence[int], dtype: DType | None = None) -> Node:
    """Each element's own position, counted row-major over `axes`."""
    space = meta.axes_over(*x.shape)
    flat = ravel([space[axis] for axis in axes], [x.shape[axis] for axis in axes])
    return meta.index(space, flat, dtype or index_dtype(count_of(x, axes)))


def first_position(x: Node, extreme: Node, axes: Sequence[int]) -> Node:
    """The least `position_over` at which `x` equals `extreme`, or is NaN."""
    position, count = position_over(x, axes), count_of(x, axes)
    wins = x.eq(extreme) | x.ne(x)
    return meta.reduce("minimum", where(wins, position, count - 1), axes, keepdims=True)


@full_precision
@composite
def arg_reduce(x: Node, *, op: str, axes: Axes, keepdims: bool, dtype: DType) -> tuple[Node, Node]:
    """The extreme and its first position, which alone gets the gradient."""
    chosen = axes_of(f"arg{op[:3]}", x, axes)
    check_not_empty(f"arg{op[:3]}", x, chosen)
    extreme = meta.reduce(op, x, chosen, keepdims=True)
    position = first_position(x, extreme, chosen).cast(dtype)
    shape = [n for axis, n in enumerate(extreme.shape) if keepdims or axis not in chosen]
    return meta.reshape(extreme, shape), meta.reshape(position, shape)


@arg_reduce.gradient
def _(grad: Node, out: Node, x: Node, position: Node, *, axes: Axes, **_: object) -> list[Node]:
    chosen = axes_of("arg_reduce", x, axes)
    kept = keepdims_shape(x, chosen)
    is_winner = position_over(x, chosen, position.dtype).eq(meta.reshape(position, kept))
    return [where(is_winner, meta.reshape(grad, kept), 0)]


@full_precision
@composite
def extreme_position(x: Node, **settings: Any) -> Node:
    """Only the position that `arg_reduce` gives: a call with one output is quicker to record."""
    return arg_reduce(x, **settings)[1]


_NORM_OPS = {"inf": "maximum", "-inf": "minimum"}


def norm_order(power: float) -> tuple[str, float | None]:
    """The `order` and the `power` that stand for a p-norm below."""
    if math.isinf(power):
        return str(float(power)), None
    return (str(int(power)), None) if power in (0, 1, 2) else ("any", float(power))


@saves(OTHER, output=OTHER)
@full_precision
@composite
def norm(
    x: Node, power: Node | None, floor: Node | None, *, order: str, axes: Axes, keepdims: bool
) -> Node:
    """`order` is "0", "1", "2", "inf", "-inf", or "any" for `power`.

    `floor` is the least that the sum of powers may be. At zero, the gradient is zero.
    """
    chosen, working = axes_of("norm", x, axes), as_float(x)
    op, terms = _NORM_OPS.get(order, "add"), working * working if order == "2" else abs(working)
    if op != "add":
        check_not_empty("norm", x, chosen)
    if power is not None:
        terms = _safe_power(terms, power)
    elif order == "0":
        terms = working.ne(0).cast(working.dtype)
    total = meta.reduce(op, terms, chosen, keepdims=keepdims)
    total = total if floor is None else MAXIMUM(floor, total)
    if power is not None:
        return like(_safe_power(total, 1 / power), x)
    return like(safe_sqrt(total) if order == "2" else total, x)


def _safe_power(x: Node, power: Node) -> Node:
    is_zero = x.eq(0)
    return where(is_zero, where(power > 0, 0.0, math.inf), where(is_zero, 1, x) ** power)


@full_precision
@composite
def normalize(x: Node, power: Node | None, floor: Node | None, *, order: str, axes: Axes) -> Node:
    working = as_float(x)
    return like(working / norm(working, power, floor, order=order, axes=axes, keepdims=True), x)


@full_precision
@composite
def renorm(x: Node, power: Node | None, limit: Node, *, order: str, axes: Axes) -> Node:
    """`x`, scaled down wherever its `norm` over `axes` is above `limit`."""
    working = as_float(x)
    length = norm(working, power, None, order=order, axes=axes, keepdims=True)
    return like(where(length > limit, working * limit / (length + 1e-7), working), x)


def _length(real: Node, imag: Node | None, power: Node | None, order: str, axes: Axes) -> Node:
    """Of real or complex vectors. Elements that tie for an infinite order share its gradient."""
    sizes = as_float(real) if imag is None else hypot(real, imag)
    if order in _NORM_OPS:
        return shared_extreme(abs(sizes), op=_NORM_OPS[order], axes=axes, keepdims=True)
    return norm(sizes, power, None, order=order, axes=axes, keepdims=True)


@full_precision
@composite
def unit_vectors(
    real: Node, imag: Node | None, power: Node | None, least: Node, *, order: str, axes: Axes
) -> tuple[Node, Node | None]:
    """As `normalize`, but with a floor for the length itself."""
    length = _length(real, imag, power, order, axes)
    length = where(length < least, least, length)
    return like(as_float(real) / length, real), None if imag is None else imag / length


@full_precision
@composite
def weight_norm(
    real: Node, imag: Node | None, length: Node, *, axes: Axes
) -> tuple[Node, Node | None]:
    """The direction of each vector along `axes`, with the 2-norm `length`."""
    factor = length / _length(real, imag, None, "2", axes)
    result = (real * factor).cast(common_dtype([real, length]))
    return result, None if imag is None else imag * factor


def _neighbours(x: Node, axis: int) -> tuple[Node, Node]:
    """All but the last along `axis`, and all but the first."""
    gaps = max(x.shape[axis] - 1, 0)
    return narrow(x, axis, 0, gaps), narrow(x, axis, x.shape[axis] - gaps, gaps)


@composite
def diff(x: Node, *, axis: int) -> Node:
    earlier, later = _neighbours(x, axis_of("diff", x, axis))
    return later ^ earlier if x.dtype is BOOL else later - earlier


def _doubled_areas(y: Node, x: Node, axis: int) -> Node:
    from_end = axis - y.ndim
    widths = x
    if x.ndim:
        places = along(x, 0, -from_end) if x.ndim == 1 else x
        if places.ndim < -from_end or places.shape[from_end] != y.shape[from_end]:
            raise ShapeError(
                f"trapezoid needs a place for each height on axis {axis} of {list(y.shape)}, but "
                f"got shape {list(x.shape)}."
            )
        widths = diff(places, axis=from_end)
    left, right = _neighbours(y, axis)
    return (left + right) * widths


@saves(NO)
@composite
@rounded_once
def trapezoid(y: Node, x: Node, *, axis: int, default: DType) -> Node:
    """The area under heights `y` at the places `x`. A single `x` is the gap between them.

    Integers wrap in the steps in which PyTorch's do, and give the float dtype `default`.
    """
    axis = axis_of("trapezoid", y, axis)
    from_end, count = axis - y.ndim, y.shape[axis]
    if y.dtype.is_integer and x.ndim == 0 and count != 0:
        ends = narrow(y, axis, 0, 1) + narrow(y, axis, count - 1, 1)
        total = meta.reduce("add", y.cast(INT64), [axis]).cast(default)
        return (total - meta.reshape(ends, total.shape).cast(default) / 2) * x
    areas = _doubled_areas(y, x, axis)
    if areas.dtype.is_float:
        return meta.reduce("add", areas, [areas.ndim + from_end]) / 2
    return meta.reduce("add", areas.cast(INT64), [areas.ndim + from_end]).cast(default) / 2


@full_precision
@composite
def cumsum(x: Node, *, axis: int) -> Node:
    axis = axis_of("cumsum", x, axis)
    return swap_last(prefix_reduce("add", swap_last(x, axis)), axis)


@saves(NO)
@composite
@rounded_once
def cumulative_trapezoid(y: Node, x: Node, *, axis: int, default: DType) -> Node:
    """The `trapezoid` from the first place up to each later one."""
    axis = axis_of("cumulative_trapezoid", y, axis)
    areas = _doubled_areas(y, x, axis)
    if areas.dtype.is_float:
        return cumsum(areas, axis=axis - y.ndim) / 2
    return cumsum(areas.cast(INT64), axis=axis - y.ndim).cast(default) / 2


@composite
def cummin_or_cummax(x: Node, *, axis: int, largest: bool) -> tuple[Node, Node]:
    """The extreme so far, and its last position."""
    axis = axis_of("cummax", x, axis)
    rows = swap_last(x.cast(UINT8) if x.dtype is BOOL else x, axis)
    best = detach(prefix_reduce("maximum" if largest else "minimum", rows))
    own = position_over(rows, [x.ndim - 1])
    positions = prefix_reduce("maximum", where(rows.eq(best) | rows.ne(rows), own, 0))
    return swap_last(best, axis).cast(x.dtype), swap_last(positions, axis).cast(INT64)


@cummin_or_cummax.gradient
def _(grad: Node, out: Node, x: Node, positions: Node, *, axis: int, **_: object) -> list[Node]:
    return [scatter(full_like(x, 0), positions, grad, axis=axis, op="add")]


@saves(OTHER, output=OTHER)
@composite
def logcumsumexp(x: Node, *, axis: int) -> Node:
    """A Hillis-Steele scan, so that no one shift has to suit them all."""
    axis = axis_of("logcumsumexp", x, axis)
    total, span = as_float(x), 1
    while span < x.shape[axis]:
        earlier = shifted(total, axis, span, fill=-math.inf)
        total, span = stored(logaddexp(total, earlier)), 2 * span
    return like(total, x)


@saves(OTHER, output=OTHER)
@full_precision
@composite
def cumprod(x: Node, *, axis: int) -> Node:
    axis = axis_of("cumprod", x, axis)
    return swap_last(detach(prefix_reduce("mul", swap_last(x, axis))), axis)


@cumprod.gradient
def _(grad: Node, out: Node, x: Node, *, axis: int) -> list[Node]:
    """Dividing by a factor removes it, unless it is zero: then the product is taken without it.

    Past the first zero all is zero, but the second one still counts in a second derivative.
    """
    axis, grad, x = axis_of("cumprod", x, axis), as_float(grad), as_float(x)

    def from_here_on(products: Node) -> Node:
        return flip(cumsum(flip(grad * products, axes=(axis,)), axis=axis), axes=(axis,))

    is_zero = x.eq(0)
    zeros = where(is_zero, cumsum(is_zero.cast(INT32), axis=axis), 0)
    first_zero = meta.reduce("add", where(zeros.eq(1), x, 0), [axis], keepdims=True)
    at_first = from_here_on(cumprod(where(zeros.eq(1), 1, x), axis=axis))
    at_second = from_here_on(cumprod(where(is_zero & (zeros <= 2), 1, x), axis=axis)) * first_zero
    at_zero = where(zeros.eq(1), at_first, where(zeros.eq(2), at_second, 0))
    return [where(is_zero, at_zero, from_here_on(out) / where(is_zero, 1, x))]
