"""Medians, modes and quantiles. NaN sorts last, and `skips_nan` leaves it out."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT64, DType
from jitloom._engine.ir.elementwise import (
    CEIL,
    FLOOR,
    MAXIMUM,
    MINIMUM,
    RINT,
    constant,
    where,
)
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reduce, reshape
from jitloom._engine.ir.row_ops import argsort
from jitloom._engine.ops.checks import axes_of, check_float
from jitloom._engine.ops.formulas import interpolate
from jitloom._engine.ops.indexing import narrow, take_along
from jitloom._engine.ops.reductions import arg_reduce, as_float, count_of, like
from jitloom._engine.ops.searching import insertion_points
from jitloom._engine.ops.shapes import permute

_ROUNDINGS = {"lower": FLOOR, "higher": CEIL, "nearest": RINT}
INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def _rows(who: str, x: Node, axis: int | None, keepdims: bool) -> tuple[Node, list[int]]:
    """A matrix with a row for each result, and the shape of the results. None is all axes."""
    axes = axes_of(who, x, None if axis is None else [axis])
    if count_of(x, axes) == 0:
        raise ShapeError(f"{who} over axes {list(axes)} of shape {list(x.shape)} has no elements.")
    others = [n for n in range(x.ndim) if n not in axes]
    rows = reshape(permute(x, axes=(*others, *axes)), (count_of(x, others), count_of(x, axes)))
    return rows, [1 if n in axes else e for n, e in enumerate(x.shape) if keepdims or n in others]


def _count_of_numbers(rows: Node) -> Node:
    return reduce("add", rows.eq(rows).cast(INT64), [1], keepdims=True)


def _picked(rows: Node, positions: Node, shape: list[int], dtype: DType) -> tuple[Node, Node]:
    return reshape(take_along(rows, positions, 1), shape), reshape(positions.cast(dtype), shape)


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


@composite
def mode(x: Node, *, axis: int | None, keepdims: bool, dtype: DType) -> tuple[Node, Node]:
    """The least of the most frequent values, and its last position."""
    rows, shape = _rows("mode", x, axis, keepdims)
    order = argsort(rows)
    ordered = take_along(rows, order, 1)
    starts, ends = (insertion_points(ordered, ordered, right=right) for right in (False, True))
    _, longest = arg_reduce(ends - starts, op="maximum", axes=(1,), keepdims=True, dtype=INT64)
    return _picked(rows, take_along(order, take_along(ends, longest, 1) - 1, 1), shape, dtype)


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
        found = interpolate(at(FLOOR(ranks)), at(CEIL(ranks)), weight)
    return like(reshape(permute(found, axes=(1, 0)), (*levels.shape, *shape)), x)
