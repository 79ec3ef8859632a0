"""Pooling over the trailing axes of an array."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import ceildiv, floordiv, ravel
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32, UINT8
from jitloom._engine.ir.elementwise import constant, where
from jitloom._engine.ir.expr import Axis, Index
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import (
    axes_over,
    broadcast_to,
    identity_of,
    index,
    reduce,
    reindex,
    reindex_reduce,
    reshape,
)
from jitloom._engine.maths.reductions import as_float, first_position, like, mean
from jitloom._engine.maths.windows import Sliding


def _windows(
    x: Node, kernel: Shape, sliding: Sliding, ceil_mode: bool
) -> tuple[tuple[Axis, ...], list[Index], range]:
    """The space of outputs and taps, where each of its points reads `x`, and the taps' axes."""
    rank = len(kernel)
    if x.ndim <= rank:
        raise ShapeError(f"pool needs channels and {rank} more axes, but got {list(x.shape)}.")
    sides = zip(kernel, sliding.padding, sliding.dilation, strict=True)
    if any(2 * padding > (taps - 1) * dilation + 1 for taps, padding, dilation in sides):
        raise ShapeError(f"pool cannot pad by more than half its kernel {list(kernel)}: {sliding}.")
    steps = sliding.steps("pool", x, kernel, ceil_mode=ceil_mode)
    space = axes_over(*x.shape[:-rank], *steps, *kernel)
    at = [*space[: x.ndim - rank], *sliding.at(space[x.ndim - rank : x.ndim], space[x.ndim :])]
    return space, at, range(x.ndim, len(space))


@composite
def extreme_pool(
    x: Node, *, op: str, kernel: Shape, sliding: Sliding, ceil_mode: bool
) -> tuple[Node, Node]:
    """Each window's "maximum" or "minimum", and its first winning tap, which gets the gradient."""
    space, at, taps = _windows(x, kernel, sliding, ceil_mode)
    windows = reindex(x, space, at, fill=constant(identity_of(op, x.dtype), x.dtype))
    extreme = reduce(op, windows, taps, keepdims=True)
    winner = first_position(windows, extreme, taps).cast(
        UINT8 if math.prod(kernel) < 256 else INT32
    )
    shape = extreme.shape[: x.ndim]
    return reshape(extreme, shape), reshape(winner, shape)


@extreme_pool.gradient
def _(
    grad: Node, out: Node, x: Node, winner: Node, *, op: str, kernel: Shape, sliding: Sliding,
    ceil_mode: bool,
) -> list[Node]:  # fmt: skip
    space, at, _ = _windows(x, kernel, sliding, ceil_mode)
    grad, winner = (reindex(y, space, space[: x.ndim], in_bounds=True) for y in (grad, winner))
    won = index(space, ravel(space[x.ndim :], kernel), INT32).eq(winner)
    return [reindex_reduce("add", where(won, grad, 0), x.shape, at)]


@composite
def average_pool(
    x: Node, *, kernel: Shape, sliding: Sliding, ceil_mode: bool, count_padding: bool
) -> Node:
    space, at, taps = _windows(x, kernel, sliding, ceil_mode)
    total = reduce("add", reindex(as_float(x), space, at), taps)
    if not ceil_mode and (count_padding or not any(sliding.padding)):
        return like(total / math.prod(kernel), x)
    margins = sliding.padding if count_padding else (0,) * len(kernel)
    rank = len(kernel)
    counted = [extent + 2 * margin for extent, margin in zip(x.shape[-rank:], margins, strict=True)]
    shifted = [i + margin for i, margin in zip(at[-rank:], margins, strict=True)]
    ones = reindex(broadcast_to(constant(1, total.dtype), counted), space[-2 * rank :], shifted)
    return like(total / reduce("add", ones, range(rank, 2 * rank)), x)


@composite
def adaptive_average_pool(x: Node, *, shape: Sequence[int | None]) -> Node:
    """Output `i` of `n` averages from floor(i * extent / n) up to ceil((i + 1) * extent / n)."""
    rank = len(shape)
    if x.ndim <= rank or any(n is not None and n < 1 for n in shape):
        raise ShapeError(f"adaptive pooling cannot turn shape {list(x.shape)} into {list(shape)}.")
    extents = x.shape[-rank:]
    counts = [extent if n is None else n for n, extent in zip(shape, extents, strict=True)]
    if all(n == 1 for n in counts):
        return mean(x, axes=tuple(range(-rank, 0)), keepdims=True)
    pairs = list(zip(extents, counts, strict=True))
    kernel = [extent // n + (0 if extent % n == 0 else 2) for extent, n in pairs]
    space = axes_over(*x.shape[:-rank], *counts, *kernel)
    positions, taps = space[x.ndim - rank : x.ndim], space[x.ndim :]
    starts = [floordiv(i * extent, n) for i, (extent, n) in zip(positions, pairs, strict=True)]
    stops = [ceildiv((i + 1) * extent, n) for i, (extent, n) in zip(positions, pairs, strict=True)]
    at = [start + tap for start, tap in zip(starts, taps, strict=True)]
    inside = [stop - 1 - i for stop, i in zip(stops, at, strict=True)]
    windows = reindex(
        as_float(x), space, [*space[: x.ndim - rank], *at], where=inside, in_bounds=True
    )
    total = reduce("add", windows, range(x.ndim, len(space)))
    area = math.prod(stop - start for start, stop in zip(starts, stops, strict=True))
    return like(total / index(positions, area, total.dtype), x)
