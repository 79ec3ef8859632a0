"""Sorting and running totals along any axis."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32, DType
from jitloom._engine.ir.elementwise import constant, full_like, where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reshape
from jitloom._engine.ir.row_ops import argsort, prefix_reduce
from jitloom._engine.ops.autocast import full_precision
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.formulas import log_add_exp
from jitloom._engine.ops.indexing import narrow, scatter, take_along
from jitloom._engine.ops.rearranging import flip
from jitloom._engine.ops.reductions import as_float, like
from jitloom._engine.ops.shapes import squeeze, swap_axes

BLOCK = 32


def _swapped(x: Node, axis: int) -> Node:
    return swap_axes(x, first=axis, second=-1)


def _order(x: Node, axis: int, *, descending: bool) -> Node:
    return _swapped(argsort(_swapped(x, axis), descending=descending), axis)


@composite
def sort(x: Node, *, axis: int, descending: bool, dtype: DType) -> tuple[Node, Node]:
    """The values and their positions. Ties keep their order, and NaN is the greatest."""
    axis = axis_of("sort", x, axis)
    positions = _order(x, axis, descending=descending)
    return take_along(x, positions, axis), positions.cast(dtype)


def leading_positions(x: Node, count: int, *, descending: bool) -> Node:
    """The first `count` of `argsort(x)`, without sorting all of a long last axis.

    They lie in the `count` blocks whose own best elements come first, so only those are sorted.
    """
    *rows, length = x.shape
    last = x.ndim - 1
    if count == 0 or length < 4 * BLOCK * count:
        return narrow(argsort(x, descending=descending), last, 0, count)
    worst = x.dtype.limits[not descending] if descending or not x.dtype.is_float else math.nan
    fill = constant(worst, x.dtype)
    *row, block, i = space = axes_over(*rows, (length + BLOCK - 1) // BLOCK, BLOCK)
    blocks = reindex(x, space, (*row, block * BLOCK + i), fill=fill)
    ranking = argsort(_best(blocks, descending=descending), descending=descending)
    chosen = narrow(ranking, last, 0, count)
    chosen = take_along(chosen, argsort(chosen), last)  # in their own order, for the sake of ties

    *row, block, i = space = axes_over(*rows, count, BLOCK)
    position, flat = Lookup(0, *row, block) * BLOCK + i, (*rows, count * BLOCK)
    candidates = reshape(reindex(x, space, (*row, position), fill=fill, lookups=[chosen]), flat)
    winners = narrow(argsort(candidates, descending=descending), last, 0, count)
    return take_along(reshape(index(space, position, lookups=[chosen]), flat), winners, last)


def _best(blocks: Node, *, descending: bool) -> Node:
    """The element of the last axis that would be sorted first."""
    axes = [blocks.ndim - 1]
    if descending or not blocks.dtype.is_float:
        return reduce("maximum" if descending else "minimum", blocks, axes)
    is_nan = blocks.ne(blocks)
    least = reduce("minimum", where(is_nan, math.inf, blocks), axes)
    return where(reduce("and", is_nan, axes), math.nan, least)


@composite(sizes=("count",))
def topk(x: Node, *, count: int, axis: int, largest: bool, dtype: DType) -> tuple[Node, Node]:
    axis = axis_of("topk", x, axis)
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"topk cannot take {count} from axis {axis} of shape {list(x.shape)}.")
    positions = _swapped(leading_positions(_swapped(x, axis), count, descending=largest), axis)
    return take_along(x, positions, axis), positions.cast(dtype)


@sort.gradient
@topk.gradient
def _(grad: Node, out: Node, x: Node, positions: Node, *, axis: int, **_: object) -> list[Node]:
    """By the positions that were returned, so that the backward pass need not sort again."""
    return [scatter(full_like(x, 0), positions, grad, axis=axis, op="set")]


@composite(sizes=("rank",))
def kth_smallest(
    x: Node, *, rank: int, axis: int, keepdims: bool, dtype: DType
) -> tuple[Node, Node]:
    """`rank` counts from 1."""
    axis = axis_of("kthvalue", x, axis)
    if not 1 <= rank <= x.shape[axis]:
        raise ShapeError(f"Axis {axis} of shape {list(x.shape)} has no element of rank {rank}.")
    position = narrow(_order(x, axis, descending=False), axis, rank - 1, 1)
    value, position = take_along(x, position, axis), position.cast(dtype)
    return (
        (value, position) if keepdims else (squeeze(value, axis=axis), squeeze(position, axis=axis))
    )


@full_precision
@composite
def cumsum(x: Node, *, axis: int) -> Node:
    axis = axis_of("cumsum", x, axis)
    return _swapped(prefix_reduce("add", _swapped(x, axis)), axis)


@composite
def running_extreme(x: Node, *, axis: int, largest: bool) -> tuple[Node, Node]:
    """The extreme so far and its last position, by doubling the span that each one covers."""
    axis = axis_of("cummax", x, axis)
    space, best, span = axes_over(*x.shape), detach(x), 1
    positions = index(space, space[axis])
    while span < x.shape[axis]:
        at = [own - span if n == axis else own for n, own in enumerate(space)]
        earlier = reindex(best, space, at)
        beats = (earlier > best if largest else earlier < best) | earlier.ne(earlier)
        wins = beats & best.eq(best) & (index(space, space[axis]) >= span)
        positions = stored(where(wins, reindex(positions, space, at), positions))
        best, span = stored(where(wins, earlier, best)), 2 * span
    return take_along(x, positions, axis), positions


@composite
def running_log_sum_exp(x: Node, *, axis: int) -> Node:
    """By doubling the span that each result covers, so that no one shift has to suit them all."""
    axis = axis_of("logcumsumexp", x, axis)
    space, total, span = axes_over(*x.shape), as_float(x), 1
    while span < x.shape[axis]:
        at = [own - span if n == axis else own for n, own in enumerate(space)]
        earlier = reindex(total, space, at, fill=-math.inf)
        total, span = stored(log_add_exp(total, earlier)), 2 * span
    return like(total, x)


@full_precision
@composite
def cumprod(x: Node, *, axis: int) -> Node:
    axis = axis_of("cumprod", x, axis)
    return _swapped(detach(prefix_reduce("mul", _swapped(x, axis))), axis)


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
    first_zero = reduce("add", where(zeros.eq(1), x, 0), [axis], keepdims=True)
    at_first = from_here_on(cumprod(where(zeros.eq(1), 1, x), axis=axis))
    at_second = from_here_on(cumprod(where(is_zero & (zeros <= 2), 1, x), axis=axis)) * first_zero
    at_zero = where(zeros.eq(1), at_first, where(zeros.eq(2), at_second, 0))
    return [where(is_zero, at_zero, from_here_on(out) / where(is_zero, 1, x))]
