"""Ops that concatenate, flip, repeat, roll, mask or pad arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import maximum, minimum, mod
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import promote
from jitloom._engine.ir.elementwise import constant, full_like
from jitloom._engine.ir.expr import Axis, Index, as_index
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import axes_of, axis_of, check_shape
from jitloom._engine.ops.indexing import Key, narrow, update
from jitloom._engine.ops.shapes import unsqueeze
from jitloom._engine.ops.traits import saves_nothing


def _is_placeholder(x: Node) -> bool:
    """An empty vector joins anything, so that it can start an accumulation."""
    return x.ndim == 1 and x.shape[0] == 0


def _listed(parts: tuple[Node, ...]) -> str:
    return ", ".join(dict.fromkeys(str(list(part.shape)) for part in parts))


@saves_nothing
@composite
def concat(*parts: Node, axis: int) -> Node:
    dtype = reduce(promote, [part.dtype for part in parts])
    filled = [part for part in parts if not _is_placeholder(part)] or parts[:1]
    first, *others = (part.cast(dtype) for part in filled)
    axis = axis_of("concat", first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in others:
        around = part.shape[:axis], part.shape[axis + 1 :]
        if part.ndim != first.ndim or around != (before, after):
            raise ShapeError(
                f"concat needs shapes that differ only on axis {axis}, but got {_listed(parts)}."
            )
    shape = (*before, sum(part.shape[axis] for part in (first, *others)), *after)
    if 0 in shape:
        return broadcast_to(constant(0, dtype), shape)
    space, offset = axes_over(*shape), first.shape[axis]
    joined = reindex(first, space, space)
    for part in others:
        at = [own + offset if n == axis else own for n, own in enumerate(axes_over(*part.shape))]
        joined = reindex_reduce("set", part, shape, at, onto=joined, in_bounds=True)
        offset += part.shape[axis]
    return joined


@concat.gradient
def _(grad: Node, out: Node, *parts: Node, axis: int) -> list[Node]:
    axis = axis_of("concat", out, axis)
    counts = [0 if _is_placeholder(part) else part.shape[axis] for part in parts]
    return [
        narrow(grad, axis, start, count) if part.ndim == out.ndim else full_like(part, 0)
        for part, start, count in zip(parts, accumulate(counts, initial=0), counts, strict=False)
    ]


@saves_nothing
@composite
def stack(*parts: Node, axis: int) -> Node:
    if any(part.shape != parts[0].shape for part in parts):
        raise ShapeError(f"stack needs equal shapes, but got {_listed(parts)}.")
    axis = axis_of("stack", parts[0], axis, extra=1)
    return concat(*(unsqueeze(part, axis=axis) for part in parts), axis=axis)


@saves_nothing
@composite
def push(stacked: Node, part: Node, *, axis: int) -> Node:
    """A stack with one more part."""
    return concat(stacked, unsqueeze(part, axis=axis), axis=axis)


def _place(joined: Node | None, part: Node, *, shape: Shape, key: Key) -> Node:
    """A join so far, with one more part. Floats stay in their working dtype until the last.

    A float is added to -0.0, which changes no value, so that the gradient for the earlier parts is
    passed on as it is.
    """
    is_float = part.dtype.is_float
    if joined is None:
        dtype = part.dtype.working if is_float else part.dtype
        joined = broadcast_to(constant(-0.0 if is_float else 0, dtype), shape)
    return update(joined, part, key=key, op="add" if is_float else "set")


PLACE = {op: saves_nothing(Composite(_place, ("shape", "key"), op.name)) for op in (concat, stack)}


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
def repeat_interleave(x: Node, *, count: int, axis: int) -> Node:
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
def diag_embed(x: Node, *, offset: int) -> Node:
    """Square matrices with the last axis of `x` on a diagonal."""
    side = x.shape[-1] + abs(offset)
    *batch, row, column = space = axes_over(*x.shape[:-1], side, side)
    above = column - row - offset
    return reindex(x, space, (*batch, row if offset >= 0 else column), where=[above, -above])


PAD_MODES = ("constant", "replicate", "reflect", "circular")


def _source(mode: str, i: Axis, extent: int, before: int, after: int) -> Index:
    """The element that position `i` of a padded axis shows."""
    at, last = i - before, as_index(extent - 1)
    if mode == "constant" or (before <= 0 and after <= 0):
        return at
    if mode == "replicate":
        return minimum(maximum(at, 0), last)
    if mode == "reflect":
        return minimum(maximum(at, -at), 2 * last - at)
    start = max(-before, 0)  # what is cropped away does not come round
    return mod(at - start, extent - start - max(-after, 0)) + start


def _can_pad(mode: str, extent: int, before: int, after: int) -> bool:
    kept = extent + min(before, 0) + min(after, 0)
    if mode == "constant" or (before <= 0 and after <= 0):
        return kept >= 0
    if mode == "replicate":  # an edge may be repeated although it is cropped away
        return extent > 0 and extent + before + after > 0
    return kept > 0 and (mode != "reflect" or (before < extent and after < extent))


def pad_widths(sides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """What `pad` takes, from the users' (left, right, top, bottom, ...), which runs backward."""
    if len(sides) % 2:
        raise ShapeError(f"pad needs two widths for each axis, but got {list(sides)}.")
    return tuple(zip(sides[-2::-2], sides[::-2], strict=True))


@composite(sizes=("widths",))
def pad(x: Node, value: Node | None, *, widths: tuple[tuple[int, int], ...], mode: str) -> Node:
    """`widths` has (before, after) for each of the last axes, in their order; negatives crop."""
    sides = ((0, 0),) * (x.ndim - len(widths)) + widths
    if len(sides) > x.ndim or not all(
        _can_pad(mode, extent, *side) for extent, side in zip(x.shape, sides, strict=True)
    ):
        raise ShapeError(
            f"pad in mode {mode!r} cannot pad shape {list(x.shape)} by {list(widths)}.",
            hint="A reflection must be narrower than its axis." if mode == "reflect" else "",
        )
    space = axes_over(*(extent + a + b for extent, (a, b) in zip(x.shape, sides, strict=True)))
    at = [_source(mode, i, n, *side) for i, n, side in zip(space, x.shape, sides, strict=True)]
    return reindex(x, space, at, fill=value, in_bounds=mode != "constant")
