"""Joining arrays end to end."""

from __future__ import annotations

from functools import reduce
from itertools import accumulate

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import promote
from jitloom._engine.ir.elementwise import constant, full_like
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reindex, reindex_reduce
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.shapes import unsqueeze


def _is_placeholder(x: Node) -> bool:
    """An empty vector joins anything, so that it can start an accumulation."""
    return x.ndim == 1 and x.shape[0] == 0


def _listed(parts: tuple[Node, ...]) -> str:
    return ", ".join(dict.fromkeys(str(list(part.shape)) for part in parts))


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


@composite
def stack(*parts: Node, axis: int) -> Node:
    if any(part.shape != parts[0].shape for part in parts):
        raise ShapeError(f"stack needs equal shapes, but got {_listed(parts)}.")
    axis = axis_of("stack", parts[0], axis, extra=1)
    return concat(*(unsqueeze(part, axis=axis) for part in parts), axis=axis)
