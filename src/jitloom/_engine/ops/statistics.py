"""Medians, modes, quantiles, histograms and covariances.

NaN sorts last, and `skips_nan` leaves it out. For a covariance, each row of a real or complex
matrix is one variable.
"""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, INT32, INT64, DType
from jitloom._engine.ir.elementwise import (
    CEIL,
    FLOOR,
    MAXIMUM,
    MINIMUM,
    RINT,
    SQRT,
    as_node,
    constant,
    where,
)
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce, reshape
from jitloom._engine.ir.row_ops import argsort, prefix_reduce
from jitloom._engine.ops.checks import axes_of, check_float, check_parameter
from jitloom._engine.ops.elementwise import as_float, clamp, lerp, like
from jitloom._engine.ops.indexing import index_dtype, narrow, shifted, take_along
from jitloom._engine.ops.manipulation import diagonal
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.reductions import arg_reduce, check_not_empty, count_of, position_over
from jitloom._engine.ops.shapes import permute
from jitloom._engine.ops.sorting import tally
from jitloom._engine.ops.traits import NO, OTHER, saves

_ROUNDINGS = {"lower": FLOOR, "higher": CEIL, "nearest": RINT}
INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def _rows(who: str, x: Node, axis: int | None, keepdims: bool) -> tuple[Node, list[int]]:
    """A matrix with a row for each result, and the shape of the results. None is all axes."""
    axes = axes_of(who, x, None if axis is None else [axis])
    check_not_empty(who, x, axes)
    others = [n for n in range(x.ndim) if n not in axes]
    rows = reshape(permute(x, axes=(*others, *axes)), (count_of(x, others), count_of(x, axes)))
    return rows, [1 if n in axes else e for n, e in enumerate(x.shape) if keepdims or n in others]


def _count_of_numbers(rows: Node) -> Node:
    return reduce("add", rows.eq(rows).cast(INT64), [1], keepdims=True)


def _picked(rows: Node, positions: Node, shape: list[int], dtype: DType) -> tuple[Node, Node]:
    return reshape(take_along(rows, positions, 1), shape), reshape(positions.cast(dtype), shape)


@saves(NO)
@composite
def median(
    x: Node, *, axis: int | None, keepdims: bool, skips_nan: bool, dtype: DType
) -> tuple[Node, Node]:
    """The lower of the middle two, or else the first NaN; and its position."""
    rows, shape = _rows("median", x, axis, keepdims)
    if skips_nan:
        rank = MAXIMUM(_count_of_numbers(rows) - 1, 0) // 2
        return _picked(rows, take_along(argsort(rows), rank, 1), shape, dtype)
    # A rank that is known beforehand spares most of the sort.
    middle = narrow(argsort(rows), 1, (rows.shape[1] - 1) // 2, 1)
    _, column = space = axes_over(*rows.shape)
    nans = where(rows.ne(rows), index(space, column), rows.shape[1])
    first_nan = reduce("minimum", nans, [1], keepdims=True)
    return _picked(rows, where(first_nan < rows.shape[1], first_nan, middle), shape, dtype)


@saves(OTHER, output=OTHER)
@composite
def median_of_all(x: Node, *, skips_nan: bool) -> Node:
    """Its gradient is divided among the elements that equal it. That of no floats is NaN."""
    if x.size == 0 and x.dtype.is_float:
        return constant(math.nan, x.dtype)
    return median(x, axis=None, keepdims=False, skips_nan=skips_nan, dtype=INT64)[0]


@median_of_all.gradient
def _(grad: Node, out: Node, x: Node, **_: object) -> list[Node]:
    ties = x.eq(out) | (x.ne(x) & out.ne(out))
    return [where(ties, grad / reduce("add", ties.cast(INT64), range(x.ndim)), 0)]


@saves(NO)
@composite
def mode(x: Node, *, axis: int | None, keepdims: bool, dtype: DType) -> tuple[Node, Node]:
    """The least of the most frequent values, and its last position."""
    rows, shape = _rows("mode", x, axis, keepdims)
    order = argsort(rows)
    ordered = stored(take_along(rows, order, 1))
    positions = position_over(rows, [1])
    before = shifted(ordered, 1, 1)
    starts = prefix_reduce("maximum", where(ordered.ne(before) & before.eq(before), positions, 0))
    _, last = arg_reduce(positions - starts, op="maximum", axes=(1,), keepdims=True, dtype=INT64)
    return _picked(rows, take_along(order, last, 1), shape, dtype)


@saves(NO)
@composite
def quantile(
    x: Node, levels: Node, *, axis: int | None, keepdims: bool, interpolation: str, skips_nan: bool
) -> Node:
    """At `levels` from 0 to 1, whose axes come first in the result."""
    check_float("quantile", x)
    rows, shape = _rows("quantile", as_float(x), axis, keepdims)
    ordered = take_along(rows, argsort(rows), 1)
    numbers, last = _count_of_numbers(rows), rows.shape[1] - 1
    ranks = reshape(levels.cast(rows.dtype), [levels.size]) * MAXIMUM(numbers - 1, 0)
    if not skips_nan:
        ranks = where(numbers <= last, last, ranks)

    def at(whole_ranks: Node) -> Node:  # a rank past 2 ** 24 may have been rounded up
        return take_along(ordered, MINIMUM(whole_ranks.cast(INT64), last), 1)

    if interpolation in _ROUNDINGS:
        found = at(_ROUNDINGS[interpolation](ranks))
    else:
        weight = ranks - FLOOR(ranks) if interpolation == "linear" else constant(0.5, rows.dtype)
        found = lerp(at(FLOOR(ranks)), at(CEIL(ranks)), weight)
    return like(reshape(permute(found, axes=(1, 0)), (*levels.shape, *shape)), x)


def histogram_range(low: float, high: float) -> tuple[float | None, float | None]:
    """The operands of `histogram`. Equal limits stand for the data's own."""
    low, high = float(low), float(high)
    if not -math.inf < low <= high < math.inf:
        raise ShapeError(f"histc needs finite limits with min <= max, but got {low} and {high}.")
    return (None, None) if low == high else (low, high)


@composite(sizes=("bins",))
def histogram(x: Node, low: Node | None, high: Node | None, *, bins: int) -> Node:
    """Counts in equal bins, of which the last includes `high`. Without limits, the data's own."""
    if bins < 1:
        raise ShapeError(f"histc needs at least one bin, but got {bins}.")
    values = as_float(x)
    if low is None or high is None:
        is_finite = abs(values) < math.inf
        low = reduce("minimum", where(is_finite, values, math.inf), range(x.ndim))
        high = reduce("maximum", where(is_finite, values, -math.inf), range(x.ndim))
        margin = low.eq(high).cast(values.dtype)
        low, high = low - margin, high + margin
    is_inside = (values >= low) & (values <= high)
    position = where(is_inside, MINIMUM((values - low) * bins / (high - low), bins - 1), 0)
    position = where(position >= 0, position, 0).cast(INT32)  # limits may overflow into a NaN
    counts = tally(position, is_inside.cast(index_dtype(x.size)), bins=bins)
    return counts.cast(x.dtype if x.dtype.is_float else FLOAT32)


def _as_rows(who: str, real: Node, imag: Node | None) -> Planar:
    if real.ndim > 2:
        raise ShapeError(f"{who} takes at most 2 axes, but got shape {list(real.shape)}.")
    return Planar(real, imag).map(lambda x: reshape(as_float(x), (1, 1, *x.shape)[-2:]))


def _results(matrix: Planar, x: Node) -> tuple[Node, Node | None]:
    """That of one variable has no axes."""
    shape = () if matrix.real.size == 1 else matrix.real.shape
    result = matrix.map(lambda part: like(reshape(part, shape), x))
    return result.real, result.imag


def _scatter_matrix(rows: Planar, weights: Node, total: Node) -> Planar:
    """The weighted sums of the products of deviations from the weighted means."""
    centred = rows - (rows * weights).map(lambda x: reduce("add", x, [1], keepdims=True) / total)
    return (centred * weights) @ centred.adjoint


@saves(NO, OTHER)
@composite
def covariance(
    real: Node, imag: Node | None, fweights: Node | None, aweights: Node | None, correction: Node
) -> tuple[Node, Node | None]:
    """Each column was seen `fweights` times, and weighs in proportion to its `aweights`."""
    rows = _as_rows("cov", real, imag)
    columns, dtype = rows.real.shape[1], rows.real.dtype
    weights, total = as_node(1), as_node(columns).cast(dtype)
    for given in fweights, aweights:
        check_parameter("cov", "weight", given, [columns])
        if given is not None:
            weights = weights * given.cast(dtype)
            total = reduce("add", weights, [0])
    if aweights is not None:
        correction = correction * reduce("add", weights * aweights.cast(dtype), [0]) / total
    dof = MAXIMUM(total - correction, 0)
    return _results(_scatter_matrix(rows, weights, total) / Planar(dof), real)


@saves(NO)
@composite
def correlation(real: Node, imag: Node | None) -> tuple[Node, Node | None]:
    """Pearson's coefficients, which rounding cannot take past 1."""
    rows = _as_rows("corrcoef", real, imag)
    scatter = _scatter_matrix(rows, as_node(1), as_node(rows.real.shape[1]))
    std = SQRT(diagonal(scatter.real, offset=0, axes=(0, 1)))
    column, low, high = reshape(std, (std.size, 1)), as_node(-1), as_node(1)
    return _results(scatter.map(lambda x: clamp(x / std / column, low, high)), real)
