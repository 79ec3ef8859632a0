"""Functions that rearrange a Var. Their results are values, not views."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from jitloom._engine.ops import shapes
from jitloom._engine.tensor.handle import TensorBase
from jitloom._var.recording import VarLike, as_var, ints, record, spread_ints

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def reshape(x: VarLike, *shape: Any) -> Var:
    """The same elements in another shape. One extent may be -1."""
    return record(shapes.reshape, as_var(x), shape=spread_ints("reshape", shape))


def flatten(input: VarLike, start_dim: int = 0, end_dim: int = -1) -> Var:
    """Join the axes from `start_dim` to `end_dim`, both included."""
    first, last = ints("flatten", (start_dim, end_dim))
    return record(shapes.flatten, as_var(input), first=first, last=last)


def squeeze(x: VarLike, dim: int | None = None) -> Var:
    """Drop axis `dim`, whose extent must be 1; without `dim`, every such axis."""
    return record(shapes.squeeze, as_var(x), axis=None if dim is None else operator.index(dim))


def unsqueeze(x: VarLike, dim: int) -> Var:
    """Insert an axis of extent 1."""
    return record(shapes.unsqueeze, as_var(x), axis=operator.index(dim))


def transpose(x: VarLike, *dim: Any) -> Var:
    """With no axes, reverse all; with two ints, swap those; otherwise permute."""
    x, axes = as_var(x), spread_ints("transpose", dim)
    if len(dim) == 2:
        return record(shapes.swap_axes, x, first=axes[0], second=axes[1])
    return record(shapes.permute, x, axes=axes or tuple(reversed(range(x.ndim))))


def broadcast(x: VarLike, shape: Any, dims: Any = ()) -> Var:
    """Insert new axes at `dims`, then broadcast with `shape`, which may be given as a Var."""
    extents = (
        shape._stored.type.shape if isinstance(shape, TensorBase) else ints("broadcast", shape)
    )
    return record(shapes.broadcast, as_var(x), shape=extents, new_axes=ints("broadcast", dims))


def expand(x: VarLike, *shape: Any) -> Var:
    """Broadcast with `shape`, in which -1 keeps the extent of `x`."""
    x, extents = as_var(x), spread_ints("expand", shape)
    first_own = len(extents) - x.ndim
    return broadcast(x, [1 if n == -1 and at >= first_own else n for at, n in enumerate(extents)])


def expand_as(x: VarLike, y: Var, dims: Any = ()) -> Var:
    """Broadcast with the shape of `y`, after inserting new axes at `dims`."""
    return broadcast(x, y, dims)


def view_as(x: VarLike, y: Var) -> Var:
    """Reshape to the shape of `y`."""
    return reshape(x, y.shape)


def t(x: VarLike) -> Var:
    """Swap the last two axes. A vector stays as it is."""
    x = as_var(x)
    return transpose(x, -2, -1) if x.ndim > 1 else clone(x)


def clone(x: VarLike) -> Var:
    """Another handle to the same value, through which gradients flow."""
    return record(shapes.identity, as_var(x))


view, permute, broadcast_var = reshape, transpose, broadcast
copy = contiguous = clone
