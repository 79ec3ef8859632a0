"""Pooling over the trailing axes of an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import ceildiv, floordiv, ravel
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32, INT64, UINT8, DType
from jitloom._engine.ir.elementwise import check_index, constant, where
from jitloom._engine.ir.expr import Axis, Index, Lookup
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
from jitloom._engine.ops.convolution import Sliding
from jitloom._engine.ops.elementwise import as_float, like, trunc_divide
from jitloom._engine.ops.reductions import first_position, mean
from jitloom._engine.purity import pure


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
    steps = sliding.steps("pool", x.shape, kernel, ceil_mode=ceil_mode)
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
def _(grad: Node, out: Node, x: Node, winner: Node, *, op: str, **window: Any) -> list[Node]:
    space, at, _ = _windows(x, **window)
    grad, winner = (reindex(y, space, space[: x.ndim], in_bounds=True) for y in (grad, winner))
    won = index(space, ravel(space[x.ndim :], window["kernel"]), INT32).eq(winner)
    return [reindex_reduce("add", where(won, grad, 0), x.shape, at)]


@composite
def extreme_pool_with_positions(
    x: Node, *, op: str, kernel: Shape, sliding: Sliding, ceil_mode: bool, dtype: DType
) -> tuple[Node, Node]:
    """The extremes, and where each lies, counted row-major over the pooled axes of `x`."""
    y, winner = extreme_pool(x, op=op, kernel=kernel, sliding=sliding, ceil_mode=ceil_mode)
    space, rank, flat = axes_over(*y.shape), len(kernel), constant(0, dtype)
    for n, (stride, padding, dilation) in enumerate(zip(*sliding, strict=True)):
        tap = winner.cast(dtype) // math.prod(kernel[n + 1 :]) % kernel[n]
        at = index(space, space[n - rank] * stride - padding, dtype) + tap * dilation
        # Padding wins only in a tie with every element, and then the first of those stands in.
        flat = flat * x.shape[n - rank] + where(at < 0, at % dilation, at)
    return y, flat


@pure
def unpooled_shape(pooled: Shape, kernel: Shape, stride: Shape, padding: Shape) -> Shape:
    """The least extents that pool to the last ones of `pooled`."""
    sides = zip(pooled[-len(kernel) :], kernel, stride, padding, strict=False)
    return tuple([(extent - 1) * step + taps - 2 * margin for extent, taps, step, margin in sides])


@composite(sizes=("shape",))
def unpool(x: Node, positions: Node, *, shape: Shape, op: str = "set") -> Node:
    """Zeros whose last axes are `shape`, with each element of `x` set or added at its position."""
    rank, count = len(shape), math.prod(shape)
    if x.ndim <= rank or positions.shape != x.shape:
        raise ShapeError(
            f"unpool needs channels, {rank} more axes and one index for each element, "
            f"but got shapes {list(x.shape)} and {list(positions.shape)}."
        )
    positions = check_index(positions, (positions >= 0) & (positions < count), count, "index")
    space, leading = axes_over(*x.shape), x.shape[:-rank]
    at = (*space[:-rank], Lookup(0, *space))
    flat = reindex_reduce(op, x, (*leading, count), at, lookups=[positions])
    return reshape(flat, (*leading, *shape))


@composite
def average_pool(
    x: Node,
    *,
    kernel: Shape,
    sliding: Sliding,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
    truncates: bool = False,
) -> Node:
    """With `truncates`, integers are summed as they are, and divided toward zero."""
    space, at, taps = _windows(x, kernel, sliding, ceil_mode)
    is_whole = truncates and x.dtype.is_integer
    total = reduce("add", reindex(x.cast(INT64) if is_whole else as_float(x), space, at), taps)

    def divided(count: Any) -> Node:
        return trunc_divide(total, count).cast(x.dtype) if is_whole else like(total / count, x)

    if divisor or (not ceil_mode and (count_padding or not any(sliding.padding))):
        return divided(divisor or math.prod(kernel))
    margins = sliding.padding if count_padding else (0,) * len(kernel)
    rank = len(kernel)
    counted = [extent + 2 * margin for extent, margin in zip(x.shape[-rank:], margins, strict=True)]
    shifted = [i + margin for i, margin in zip(at[-rank:], margins, strict=True)]
    ones = reindex(broadcast_to(constant(1, total.dtype), counted), space[-2 * rank :], shifted)
    return divided(reduce("add", ones, range(rank, 2 * rank)))


@composite
def power_pool(x: Node, power: Node, *, kernel: Shape, sliding: Sliding, ceil_mode: bool) -> Node:
    """The root of each window's sum of powers. A window that is cut short is scaled up to whole."""
    powers = as_float(x) ** power
    average = average_pool(
        powers, kernel=kernel, sliding=sliding, ceil_mode=ceil_mode, count_padding=True
    )
    total = average * math.prod(kernel)
    is_zero = total.eq(0)  # where the root's slope is infinite
    return like(where(is_zero, 0, where(is_zero, 1, total) ** (1 / power)), x)


def _adaptive_windows(
    x: Node, shape: Sequence[int | None], fixed: bool
) -> tuple[tuple[Axis, ...], list[Index], list[Index], Index]:
    """The space of outputs and taps, where it reads `x`, which taps count, and how many do.

    Output `i` of `n` covers floor(i * extent / n) up to ceil((i + 1) * extent / n). If `fixed`,
    the windows are instead of one size, and extent // n apart.
    """
    rank = len(shape)
    if x.ndim <= rank or 0 in x.shape[-rank:] or any(n is not None and n < 1 for n in shape):
        raise ShapeError(f"adaptive pooling cannot turn shape {list(x.shape)} into {list(shape)}.")
    pairs = [(extent, n or extent) for n, extent in zip(shape, x.shape[-rank:], strict=True)]
    if fixed:
        kernel = [extent - (n - 1) * (extent // n) for extent, n in pairs]
    else:
        kernel = [extent // n + (0 if extent % n == 0 else 2) for extent, n in pairs]
    space = axes_over(*x.shape[:-rank], *(n for _, n in pairs), *kernel)
    at: list[Index] = list(space[: x.ndim - rank])
    inside: list[Index] = []
    area: Index = 1
    for (extent, n), i, tap in zip(pairs, space[x.ndim - rank :], space[x.ndim :], strict=False):
        start = i * (extent // n) if fixed else floordiv(i * extent, n)
        stop = start + tap.extent if fixed else ceildiv((i + 1) * extent, n)
        at.append(start + tap)
        inside.append(stop - 1 - start - tap)
        area = area * (stop - start)
    return space, at, inside, area


@composite
def adaptive_average_pool(x: Node, *, shape: Sequence[int | None], fixed: bool = False) -> Node:
    """Average the last axes down to `shape`, where None keeps an extent."""
    space, at, inside, area = _adaptive_windows(x, shape, fixed)
    rank = len(shape)
    if all(n == 1 for n in shape):
        return mean(x, axes=tuple(range(-rank, 0)), keepdims=True)
    total = as_float(x)
    for n, axis in enumerate(range(x.ndim - rank, x.ndim)):  # a box filter is separable
        own = axes_over(*total.shape)
        kept = [*own[:axis], space[axis], *own[axis + 1 :], space[x.ndim + n]]
        read = [*own[:axis], at[axis], *own[axis + 1 :]]
        windows = reindex(total, kept, read, where=[inside[n]], in_bounds=True)
        total = reduce("add", windows, [x.ndim])
    return like(total / index(space[x.ndim - rank : x.ndim], area, total.dtype), x)


@composite
def adaptive_max_pool(
    x: Node, *, shape: Sequence[int | None], fixed: bool, dtype: DType
) -> tuple[Node, Node]:
    """The maxima, and where each first lies, counted row-major over the pooled axes of `x`."""
    space, at, inside, _ = _adaptive_windows(x, shape, fixed)
    rank, taps = len(shape), range(x.ndim, len(space))
    least, count = constant(identity_of("maximum", x.dtype), x.dtype), math.prod(x.shape[-rank:])
    windows = reindex(x, space, at, fill=least, where=inside, in_bounds=True)
    wins = windows.eq(reduce("maximum", windows, taps, keepdims=True)) | windows.ne(windows)
    places = index(space, ravel(at[-rank:], x.shape[-rank:]), dtype)
    positions = reduce("minimum", where(wins, places, count - 1), taps)
    out = axes_over(*positions.shape)
    flat = reshape(x, (*x.shape[:-rank], count))
    return reindex(flat, out, (*out[:-rank], Lookup(0, *out)), lookups=[positions]), positions
