"""Ops that reverse, repeat, rotate or blank out elements."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reindex, reshape
from jitloom._engine.ops.checks import axes_of, axis_of, check_shape
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.joining import concat


@composite
def flip(x: Node, *, axes: tuple[int, ...]) -> Node:
    chosen, space = axes_of("flip", x, axes), axes_over(*x.shape)
    at = [own.extent - 1 - own if n in chosen else own for n, own in enumerate(space)]
    return reindex(x, space, at, in_bounds=True)


@composite(sizes=("counts",))
def tile(x: Node, *, counts: Shape) -> Node:
    """The whole of `x`, `counts` times along its last axes and along new leading ones."""
    check_shape("repeat", counts)
    shape, counts = (1,) * (len(counts) - x.ndim) + x.shape, (1,) * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, shape, strict=True))
    spread = reshape(x, [n for extent in shape for n in (1, extent)])
    repeated = broadcast_to(spread, [n for pair in pairs for n in pair])
    return reshape(repeated, [count * extent for count, extent in pairs])


@composite(sizes=("count",))
def repeat_each(x: Node, *, count: int, axis: int) -> Node:
    check_shape("repeat_interleave", [count])
    axis = axis_of("repeat_interleave", x, axis)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = reshape(x, (*before, extent, 1, *after))
    repeated = broadcast_to(spread, (*before, extent, count, *after))
    return reshape(repeated, (*before, extent * count, *after))


@composite(sizes=("shift",))
def roll(x: Node, *, shift: int, axis: int) -> Node:
    """`shift` is at least 0 and at most the extent."""
    axis = axis_of("roll", x, axis)
    kept = x.shape[axis] - shift
    return concat(narrow(x, axis, kept, shift), narrow(x, axis, 0, kept), axis=axis)


@composite(sizes=("offset",))
def triangle(x: Node, *, offset: int, upper: bool) -> Node:
    """Zero on one side of the diagonal that starts in column `offset`."""
    if x.ndim < 2:
        who = "triu" if upper else "tril"
        raise ShapeError(f"{who} needs matrices, but the input has shape {list(x.shape)}.")
    *_, row, column = space = axes_over(*x.shape)
    above = column - row - offset
    return reindex(x, space, space, where=[above if upper else -above], in_bounds=True)


@composite(sizes=("offset",))
def diagonal(x: Node, *, offset: int, axes: tuple[int, int]) -> Node:
    """The diagonal of two axes, as a new last axis in their place."""
    first, second = axes_of("diagonal", x, axes)
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[first] - row, x.shape[second] - column), 0)
    others = [n for n in range(x.ndim) if n not in (first, second)]
    *own, i = space = axes_over(*(x.shape[n] for n in others), length)
    at = dict(zip(others, own, strict=True)) | {first: i + row, second: i + column}
    return reindex(x, space, [at[n] for n in range(x.ndim)], in_bounds=True)


@composite(sizes=("offset",))
def diagonal_matrix(x: Node, *, offset: int) -> Node:
    """Square matrices with the last axis of `x` on a diagonal."""
    side = x.shape[-1] + abs(offset)
    *batch, row, column = space = axes_over(*x.shape[:-1], side, side)
    above = column - row - offset
    return reindex(x, space, (*batch, row if offset >= 0 else column), where=[above, -above])
