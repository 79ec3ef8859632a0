"""Joining Vars, and cutting them into pieces."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import indexing, manipulation
from jitloom._engine.ops.indexing import WHOLE
from jitloom._var.recording import VarLike, as_var, axis_in, ints, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def _parts(who: str, parts: Iterable[VarLike]) -> list[Var]:
    found = [as_var(part) for part in parts]
    if not found:
        raise ShapeError(f"{who} needs at least one Var.")
    return found


def concat(arr: Sequence[VarLike], dim: int = 0) -> Var:
    """Join Vars along an axis that they have."""
    if not isinstance(arr, Sequence):
        raise TypeError(f"concat takes a list of Vars, but got a {type(arr).__name__}.")
    return record(manipulation.concat, *_parts("concat", arr), axis=operator.index(dim))


cat = concat


def stack(x: Iterable[VarLike], dim: int = 0) -> Var:
    """Join Vars of one shape along a new axis."""
    return record(manipulation.stack, *_parts("stack", x), axis=operator.index(dim))


def _pieces(x: Var, axis: int, entries: Iterable[Any]) -> list[Var]:
    before, after = (WHOLE,) * axis, (WHOLE,) * (x.ndim - axis - 1)
    return [record(indexing.select, x, key=(*before, entry, *after)) for entry in entries]


def split(d: VarLike, split_size: int | Sequence[int], dim: int = 0) -> tuple[Var, ...]:
    """Pieces of the listed sizes, or of one size, of which the last may fall short."""
    x = as_var(d)
    axis, sizes = axis_in("split", x, dim), ints("split", split_size)
    extent = x.shape[axis]
    if not hasattr(split_size, "__len__") and sizes[0] > 0:
        sizes = tuple(min(sizes[0], extent - n) for n in range(0, max(extent, 1), sizes[0]))
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise ShapeError(f"split cannot cut axis {axis} of shape {x.shape} by {split_size}.")
    starts = accumulate(sizes, initial=0)
    return tuple(_pieces(x, axis, ((at, n, 1) for at, n in zip(starts, sizes, strict=False))))


def chunk(x: VarLike, chunks: int, dim: int = 0) -> list[Var]:
    """At most `chunks` pieces of one size, of which the last may fall short."""
    x = as_var(x)
    if chunks < 1:
        raise ValueError(f"chunk needs at least one chunk, but got {chunks}.")
    extent = x.shape[axis_in("chunk", x, dim)]
    return list(split(x, -(-extent // operator.index(chunks)) or [0] * chunks, dim))


def unbind(x: VarLike, dim: int = 0) -> list[Var]:
    """Every slice along `dim`, without that axis."""
    x = as_var(x)
    axis = axis_in("unbind", x, dim)
    return _pieces(x, axis, range(x.shape[axis]))
