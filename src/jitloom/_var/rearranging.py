"""Reversing, rotating and repeating elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import indexing, manipulation, sorting
from jitloom._var.recording import Dims, VarLike, as_var, axis_in, ints, record, spread_ints

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def flip(x: VarLike, dim: Dims = 0) -> Var:
    """Reverse one axis or several."""
    return record(manipulation.flip, as_var(x), axes=ints("flip", dim))


def roll(x: VarLike, shifts: int | Sequence[int], dims: Dims = None) -> Var:
    """Move elements toward the end, from where they wrap around.

    Without `dims`, the shifts are for the first axes.
    """
    x, steps = as_var(x), ints("roll", shifts)
    axes = range(len(steps)) if dims is None else ints("roll", dims)
    if len(axes) != len(steps):
        raise ValueError(f"roll needs an axis for each shift, but got {dims} for {shifts}.")
    x = x.clone()
    for step, axis in zip(steps, axes, strict=True):
        shift = step % max(x.shape[axis_in("roll", x, axis)], 1)
        x = record(manipulation.roll, x, shift=shift, axis=axis)
    return x


def repeat(x: VarLike, *shape: Any) -> Var:
    """Tile `x`. The counts are for its last axes; more counts than axes add leading ones."""
    return record(manipulation.tile, as_var(x), counts=spread_ints("repeat", shape))


def repeat_interleave(x: VarLike, repeats: VarLike, dim: int | None = None) -> Var:
    """Repeat each slice in place: by one count, or by its own. Without `dim`, flatten first."""
    x = as_var(x) if dim is not None else as_var(x).flatten()
    axis = axis_in("repeat_interleave", x, 0 if dim is None else dim)
    if not hasattr(repeats, "__len__"):
        return record(manipulation.repeat_interleave, x, count=operator.index(repeats), axis=axis)  # type: ignore[arg-type]
    counts = as_var(repeats)
    if counts.shape == [1]:
        return repeat_interleave(x, operator.index(counts), axis)
    known = counts.numpy()
    if counts.shape != [x.shape[axis]] or known.dtype.kind not in "iu" or (known < 0).any():
        raise ShapeError(
            f"repeat_interleave needs {x.shape[axis]} whole counts of at least 0, but got {known}."
        )
    positions = record(sorting.repeat_indices, counts, total=int(known.sum()))
    return record(indexing.take, x, positions, axis=axis)


def meshgrid(*tensors: Any) -> list[Var]:
    """For each vector, a grid in which it runs along the axis of its own position."""
    is_listed = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    vectors = [as_var(each) for each in (tensors[0] if is_listed else tensors)]
    if any(each.ndim != 1 for each in vectors):
        raise ShapeError(f"meshgrid takes vectors, but got {[each.shape for each in vectors]}.")
    shape = [len(each) for each in vectors]
    return [
        each.broadcast(shape, [other for other in range(len(shape)) if other != axis])
        for axis, each in enumerate(vectors)
    ]
