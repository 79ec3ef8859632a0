"""Sorting and searching: top-k, nonzero, searchsorted and unique.

Where the data decides a shape, the caller reads a count and passes it in.
"""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT64, DType
from jitloom._engine.ir.elementwise import MINIMUM, constant, full_like, where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node, Shape, stored
from jitloom._engine.ir.reindex import (
    axes_over,
    broadcast_to,
    index,
    reduce,
    reindex,
    reindex_reduce,
    reshape,
)
from jitloom._engine.ir.row_ops import argsort, prefix_reduce
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.indexing import index_dtype, narrow, scatter, shifted, take_along
from jitloom._engine.ops.shapes import permute, squeeze, swap_last
from jitloom._engine.ops.traits import NO, saves

TOPK_BLOCK = 32
_TALLY_PARTS = 8


def _order(x: Node, axis: int, *, descending: bool) -> Node:
    return swap_last(argsort(swap_last(x, axis), descending=descending), axis)


@composite
def sort(x: Node, *, axis: int, descending: bool, dtype: DType) -> tuple[Node, Node]:
    """The values and their positions. Ties keep their order, and NaN is the greatest."""
    axis = axis_of("sort", x, axis)
    positions = _order(x, axis, descending=descending)
    return take_along(x, positions, axis), positions.cast(dtype)


def topk_indices(x: Node, count: int, *, descending: bool) -> Node:
    """The first `count` of `argsort(x)`, without sorting all of a long last axis.

    They lie in the `count` blocks whose own best elements come first, so only those are sorted.
    """
    *rows, length = x.shape
    last = x.ndim - 1
    if count == 0 or length < 4 * TOPK_BLOCK * count:
        return narrow(argsort(x, descending=descending), last, 0, count)
    worst = x.dtype.limits[not descending] if descending or not x.dtype.is_float else math.nan
    fill = constant(worst, x.dtype)
    *row, block, i = space = axes_over(*rows, (length + TOPK_BLOCK - 1) // TOPK_BLOCK, TOPK_BLOCK)
    blocks = reindex(x, space, (*row, block * TOPK_BLOCK + i), fill=fill)
    ranking = argsort(_best(blocks, descending=descending), descending=descending)
    chosen = narrow(ranking, last, 0, count)
    chosen = take_along(chosen, argsort(chosen), last)  # in their own order, for the sake of ties

    *row, block, i = space = axes_over(*rows, count, TOPK_BLOCK)
    position, flat = Lookup(0, *row, block) * TOPK_BLOCK + i, (*rows, count * TOPK_BLOCK)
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
    positions = swap_last(topk_indices(swap_last(x, axis), count, descending=largest), axis)
    return take_along(x, positions, axis), positions.cast(dtype)


@sort.gradient
@topk.gradient
def _(grad: Node, out: Node, x: Node, positions: Node, *, axis: int, **_: object) -> list[Node]:
    """By the positions that were returned, so that the backward pass need not sort again."""
    return [scatter(full_like(x, 0), positions, grad, axis=axis, op="set")]


@saves(NO)
@composite(sizes=("rank",))
def kthvalue(x: Node, *, rank: int, axis: int, keepdims: bool, dtype: DType) -> tuple[Node, Node]:
    """`rank` counts from 1."""
    axis = axis_of("kthvalue", x, axis)
    if not 1 <= rank <= x.shape[axis]:
        raise ShapeError(f"Axis {axis} of shape {list(x.shape)} has no element of rank {rank}.")
    position = narrow(_order(x, axis, descending=False), axis, rank - 1, 1)
    value, position = take_along(x, position, axis), position.cast(dtype)
    if keepdims:
        return value, position
    return squeeze(value, axis=axis), squeeze(position, axis=axis)


@composite
def count_nonzero(x: Node) -> Node:
    return reduce("add", x.cast(BOOL).cast(index_dtype(x.size)), range(x.ndim))


@composite(sizes=("count",))
def nonzero(x: Node, *, count: int, dtype: DType) -> tuple[Node, ...]:
    """For each axis, the coordinates of the `count` elements that are not zero."""
    chosen, counter = reshape(x.cast(BOOL), [x.size]), index_dtype(x.size)
    slots = where(chosen, prefix_reduce("add", chosen.cast(counter)), 0) - 1
    (i,) = space = axes_over(x.size)
    flat = reindex_reduce("set", index(space, i, counter), [count], [Lookup(0, i)], lookups=[slots])
    return coordinates_of(flat, shape=x.shape, dtype=dtype)


@composite(sizes=("shape",))
def coordinates_of(flat: Node, *, shape: Shape, dtype: DType) -> tuple[Node, ...]:
    """Of positions that count row-major through `shape`."""
    flat, found = flat.cast(index_dtype(math.prod(shape))), []
    for axis, extent in enumerate(shape):
        coordinate = flat // math.prod(shape[axis + 1 :]) if axis < len(shape) - 1 else flat
        found.append((coordinate % extent if axis else coordinate).cast(dtype))
    return tuple(found)


def insertion_points(sorted: Node, values: Node, *, right: bool) -> Node:
    """A binary search of the last axis for all values at once. NaN is the greatest."""
    length, dtype = sorted.shape[-1], index_dtype(2 * sorted.shape[-1])
    space = axes_over(*values.shape)
    at = (*space[: sorted.ndim - 1], Lookup(0, *space))
    found, steps = broadcast_to(constant(0, dtype), values.shape), 0
    while 1 << steps <= length:
        steps += 1
    for step in reversed(range(steps)):
        trial = found + (1 << step)
        probe = reindex(sorted, space, at, lookups=[MINIMUM(trial, length) - 1], in_bounds=True)
        if right:
            passed = (probe <= values) | values.ne(values)
        else:
            passed = (probe < values) | (values.ne(values) & probe.eq(probe))
        found = where(passed & (trial <= length), trial, found)
    return found


@composite
def searchsorted(sorted: Node, values: Node, *, right: bool, dtype: DType) -> Node:
    if sorted.ndim != 1 and sorted.shape[:-1] != values.shape[:-1]:
        raise ShapeError(
            "searchsorted needs one sorted vector, or one for each row of values, but got "
            f"shapes {list(sorted.shape)} and {list(values.shape)}."
        )
    return insertion_points(sorted, values, right=right).cast(dtype)


@composite
def isin(x: Node, candidates: Node) -> Node:
    flat = reshape(candidates, [candidates.size])
    ordered = take_along(flat, argsort(flat), 0)
    last = insertion_points(ordered, x, right=True)
    return (last > insertion_points(ordered, x, right=False)) & x.eq(x)


@composite(sizes=("total",))
def repeat_indices(counts: Node, *, total: int) -> Node:
    """0 as often as `counts[0]` says, then 1, and so on; `total` is their sum."""
    counts = counts.cast(index_dtype(total))
    return run_numbers(prefix_reduce("add", counts) - counts, total).cast(INT64)


def run_numbers(starts: Node, length: int) -> Node:
    """For each position, the last run that starts at or before it. The first starts at 0."""
    (i,) = space = axes_over(starts.size)
    numbers = index(space, i, index_dtype(starts.size))
    marks = reindex_reduce("maximum", numbers, [length], [Lookup(0, i)], lookups=[starts])
    return prefix_reduce("maximum", marks)


def tally(positions: Node, weights: Node, *, bins: int) -> Node:
    """The sum of the `weights` at each of the `positions`, which must be below `bins`.

    Many are counted in parts that have bins of their own, so that threads can share them.
    """
    parts = _TALLY_PARTS if positions.size >= max(64 * bins, 1 << 16) else 1
    part, i = space = axes_over(parts, (positions.size + parts - 1) // parts)
    flat = [
        reshape(broadcast_to(x, positions.shape), [positions.size]) for x in (positions, weights)
    ]
    positions, weights = (reindex(x, space, [part * i.extent + i]) for x in flat)
    at = part, Lookup(0, part, i)
    sums = reindex_reduce("add", weights, [parts, bins], at, lookups=[positions], in_bounds=True)
    return reduce("add", sums, [0])


@composite
def extremes(x: Node) -> Node:
    """The least and the greatest element, as a vector."""
    least, greatest = (reduce(op, x, range(x.ndim)) for op in ("minimum", "maximum"))
    (n,) = space = axes_over(2)
    return where(index(space, n).eq(0), least, greatest)


@composite(sizes=("bins",))
def bincount(x: Node, weights: Node | None, *, bins: int) -> Node:
    if weights is None:
        return tally(x.cast(INT64), constant(1, index_dtype(x.size)), bins=bins).cast(INT64)
    return tally(x.cast(INT64), weights, bins=bins)


def _dense_ranks(x: Node) -> Node:
    """For each element of each row, how many distinct values of that row are less."""
    order = argsort(x)
    ordered, (row, i) = take_along(x, order, 1), axes_over(*x.shape)
    is_new = ordered.ne(reindex(ordered, (row, i), (row, i - 1))) & (index((row, i), i) > 0)
    ranks = prefix_reduce("add", is_new.cast(INT64))
    return reindex_reduce("set", ranks, x.shape, (row, Lookup(0, row, i)), lookups=[order])


def _slice_keys(x: Node, axis: int) -> Node:
    """A vector that compares as the slices along `axis` do."""
    others = [n for n in range(x.ndim) if n != axis]
    count, width = x.shape[axis], math.prod(x.shape[n] for n in others)
    if width == 0:
        return broadcast_to(constant(0, INT64), [count])
    keys = reshape(permute(x, axes=(*others, axis)), (width, count))
    while width > 1:  # the ranks of neighbouring columns join into one key
        ranks, width = _dense_ranks(keys), (width + 1) // 2
        pair, i = space = axes_over(width, count)
        major, minor = (reindex(ranks, space, (2 * pair + n, i)) for n in (0, 1))
        keys = major * count + minor
    return reshape(keys, [count])


@composite
def find_groups(x: Node, *, axis: int, sorts: bool) -> tuple[Node, Node | None]:
    """Which slices along `axis` start a run of equal ones; and if it `sorts` them, their order."""
    axis, order = axis_of("unique", x, axis), None
    if sorts:
        keys = _slice_keys(x, axis)
        order = argsort(keys)
        x, axis = stored(take_along(keys, order, 0)), 0
    differs = reduce("or", x.ne(shifted(x, axis, 1)), [n for n in range(x.ndim) if n != axis])
    (i,) = line = axes_over(x.shape[axis])
    return differs | index(line, i).eq(0), order


@composite
def unique(
    x: Node, is_first: Node, order: Node | None, starts: Node, *, axis: int, dtype: DType
) -> tuple[Node, Node, Node]:
    """The first slice of each group, the group of each slice, and the size of each group.

    `starts` are the positions at which `is_first` holds.
    """
    (n,) = space = axes_over(starts.size)
    length = is_first.size
    sizes = reindex(starts - length, space, [n + 1]) + length - starts
    groups = prefix_reduce("add", is_first.cast(index_dtype(length))).cast(dtype) - 1
    if order is not None:
        starts, at = take_along(order, starts, 0), [Lookup(0, *axes_over(length))]
        groups = reindex_reduce("set", groups, [length], at, lookups=[order], in_bounds=True)
    space = axes_over(*x.shape[:axis], starts.size, *x.shape[axis + 1 :])
    firsts = (*space[:axis], Lookup(0, space[axis]), *space[axis + 1 :])
    return reindex(x, space, firsts, lookups=[starts], in_bounds=True), groups, sizes.cast(dtype)
