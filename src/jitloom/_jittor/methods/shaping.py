"""Reshaping, rearranging, splitting and stacking. The results are values, not views."""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.joining import join
from jitloom._engine.ops import creation, indexing, manipulation, products, shapes, sorting
from jitloom._engine.ops.indexing import WHOLE
from jitloom._engine.purity import intrinsic
from jitloom._engine.tensor.base import TensorBase
from jitloom._jittor.arguments import (
    Dims,
    DTypeLike,
    axis_in,
    engine_dtype,
    index_dtype,
    ints,
    spread_ints,
)
from jitloom._jittor.methods.base import VarLike, as_var, record
from jitloom._jittor.methods.elementwise import Casts

V = TypeVar("V", bound="Shaping[Any]")


def nonempty_vars(who: str, parts: Any) -> list[Any]:
    found: list[Any] = [as_var(part) for part in parts]
    if not found:
        raise ShapeError(f"{who} needs at least one Var.")
    return found


def _pieces(x: V, axis: int, entries: Iterable[Any]) -> list[V]:
    before, after = (WHOLE,) * axis, (WHOLE,) * (x.ndim - axis - 1)
    return [record(indexing.select, x, key=(*before, entry, *after)) for entry in entries]


@intrinsic
def _has_zero(extents: tuple[int, ...]) -> bool:
    """A capture's dynamic extents do not count, or each reshape would become a branch."""
    return any(type(each) is int and each == 0 for each in extents)


class Shaping(Casts[V]):
    def reshape(x: VarLike[V], *shape: Any) -> V:
        """The same elements in another shape. One extent may be -1."""
        x, extents = as_var(x), spread_ints("reshape", shape)
        if _has_zero(extents) and extents.count(-1) == 1:  # any extent would do, and Jittor takes 0
            extents = tuple([0 if each == -1 else each for each in extents])
        return record(shapes.reshape, x, shape=extents)

    def flatten(input: VarLike[V], start_dim: int = 0, end_dim: int = -1) -> V:
        """Join the axes from `start_dim` to `end_dim`, both included."""
        first, last = ints("flatten", (start_dim, end_dim))
        return record(shapes.flatten, as_var(input), first=first, last=last)

    def squeeze(x: VarLike[V], dim: int | None = None) -> V:
        """Drop axis `dim`, whose extent must be 1; without `dim`, every such axis."""
        return record(shapes.squeeze, as_var(x), axis=None if dim is None else operator.index(dim))

    def unsqueeze(x: VarLike[V], dim: int) -> V:
        """Insert an axis of extent 1."""
        return record(shapes.unsqueeze, as_var(x), axis=operator.index(dim))

    def transpose(x: VarLike[V], *dim: Any) -> V:
        """With no axes, reverse all; with two ints, swap those; otherwise permute."""
        x, axes = as_var(x), spread_ints("transpose", dim)
        if len(dim) == 2:
            return record(shapes.swap_axes, x, first=axes[0], second=axes[1])
        return record(shapes.permute, x, axes=axes or tuple(reversed(range(x.ndim))))

    def broadcast_var(x: VarLike[V], y: VarLike[V], dims: Any = ()) -> V:
        """`broadcast` to the shape of the array `y`."""
        return Shaping.broadcast(x, as_var(y), dims)

    def broadcast(x: VarLike[V], shape: Any, dims: Any = ()) -> V:
        """Insert new axes at `dims`, then broadcast with `shape`, which may be given as a Var."""
        extents = (
            shape._stored.type.shape if isinstance(shape, TensorBase) else ints("broadcast", shape)
        )
        return record(shapes.broadcast, as_var(x), shape=extents, new_axes=ints("broadcast", dims))

    def expand(x: VarLike[V], *shape: Any) -> V:
        """Broadcast with `shape`, in which -1 keeps the extent of `x`."""
        x, extents = as_var(x), spread_ints("expand", shape)
        first_own = len(extents) - x.ndim
        return Shaping.broadcast(
            x, [1 if n == -1 and at >= first_own else n for at, n in enumerate(extents)]
        )

    def expand_as(x: VarLike[V], y: V, dims: Any = ()) -> V:
        """Broadcast with the shape of `y`, after inserting new axes at `dims`."""
        return Shaping.broadcast(x, y, dims)

    def view_as(x: VarLike[V], y: V) -> V:
        """Reshape to the shape of `y`."""
        return Shaping.reshape(x, y.shape)

    def t(x: VarLike[V]) -> V:
        """Swap the last two axes. A vector stays as it is."""
        x = as_var(x)
        return Shaping.transpose(x, -2, -1) if x.ndim > 1 else Shaping.clone(x)

    def clone(x: VarLike[V]) -> V:
        """Another Var of the same value, through which gradients flow."""
        return record(shapes.identity, as_var(x))

    view, permute, fuse_transpose = reshape, transpose, transpose
    copy = contiguous = clone

    def flip(x: VarLike[V], dim: Dims = 0) -> V:
        """Reverse one axis or several."""
        return record(manipulation.flip, as_var(x), axes=ints("flip", dim))

    def roll(x: VarLike[V], shifts: int | Sequence[int], dims: Dims = None) -> V:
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

    def repeat(x: VarLike[V], *shape: Any) -> V:
        """Tile `x`. The counts are for its last axes; more counts than axes add leading ones."""
        return record(manipulation.tile, as_var(x), counts=spread_ints("repeat", shape))

    def repeat_interleave(x: VarLike[V], repeats: VarLike[V], dim: int | None = None) -> V:
        """Repeat each slice in place: by one count, or by its own. Without `dim`, flatten first."""
        x = as_var(x) if dim is not None else as_var(x).flatten()
        axis = axis_in("repeat_interleave", x, 0 if dim is None else dim)
        if not hasattr(repeats, "__len__"):
            count = operator.index(repeats)  # type: ignore[arg-type]
            return record(manipulation.repeat_interleave, x, count=count, axis=axis)
        counts: V = as_var(repeats)
        if counts.shape == [1]:
            return Shaping.repeat_interleave(x, operator.index(counts), axis)
        known = counts.numpy()
        if counts.shape != [x.shape[axis]] or known.dtype.kind not in "iu" or (known < 0).any():
            raise ShapeError(
                f"repeat_interleave needs {x.shape[axis]} whole counts of at least 0, not {known}."
            )
        positions = record(sorting.repeat_indices, counts, total=int(known.sum()))
        return record(indexing.take, x, positions, axis=axis)

    def stack(x: V | Iterable[VarLike[V]], dim: int = 0) -> V:
        """Join Vars of one shape along a new axis."""
        parts = nonempty_vars("stack", x)
        return join(parts[0]._Var, manipulation.stack, parts, operator.index(dim))

    def split(d: VarLike[V], split_size: int | Sequence[int], dim: int = 0) -> tuple[V, ...]:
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

    def chunk(x: VarLike[V], chunks: int, dim: int = 0) -> list[V]:
        """At most `chunks` pieces of one size, of which the last may fall short."""
        x = as_var(x)
        if chunks < 1:
            raise ValueError(f"chunk needs at least one chunk, but got {chunks}.")
        extent = x.shape[axis_in("chunk", x, dim)]
        return list(Shaping.split(x, -(-extent // operator.index(chunks)) or [0] * chunks, dim))

    def unbind(x: VarLike[V], dim: int = 0) -> list[V]:
        """Every slice along `dim`, without that axis."""
        x = as_var(x)
        axis = axis_in("unbind", x, dim)
        return _pieces(x, axis, range(x.shape[axis]))

    def tril(input: VarLike[V], diagonal: int = 0) -> V:
        """Zero above a diagonal of the last two axes."""
        return record(
            manipulation.triangle, as_var(input), offset=operator.index(diagonal), upper=False
        )

    def triu(input: VarLike[V], diagonal: int = 0) -> V:
        """Zero below a diagonal of the last two axes."""
        return record(
            manipulation.triangle, as_var(input), offset=operator.index(diagonal), upper=True
        )

    def diagonal(x: VarLike[V], offset: int = 0, dim1: int = 0, dim2: int = 1) -> V:
        """A diagonal of two axes, which becomes the last axis."""
        axes = ints("diagonal", (dim1, dim2))
        return record(manipulation.diagonal, as_var(x), offset=operator.index(offset), axes=axes)

    def diag(x: VarLike[V], diagonal: int = 0) -> V:
        """A diagonal of a matrix, or a square matrix with a vector on that diagonal."""
        x, offset = as_var(x), operator.index(diagonal)
        if x.ndim > 2:
            raise ShapeError(f"diag takes a vector or a matrix, but got shape {x.shape}.")
        if x.ndim == 2:
            return record(manipulation.diagonal, x, offset=offset, axes=(0, 1))
        return record(manipulation.diag_embed, x, offset=offset)

    def outer(x: VarLike[V], y: VarLike[V]) -> V:
        """out[i, j] = x[i] * y[j]."""
        x, y = as_var(x), as_var(y)
        if x.ndim != 1 or y.ndim != 1:
            raise ShapeError(f"outer needs vectors, but got shapes {x.shape} and {y.shape}.")
        return x.unsqueeze(1) * y

    def cross(input: VarLike[V], other: VarLike[V], dim: int = -1) -> V:
        """The cross product of the 3-vectors along `dim`."""
        return record(products.cross, as_var(input), as_var(other), axis=operator.index(dim))

    def index(shape: Any, dim: int | DTypeLike | None = None, dtype: DTypeLike = "int32") -> Any:
        """Each element's coordinate along `dim`; without `dim`, a list with a Var for each axis.

        `shape` may be a Var, which stands for its shape.
        """
        extents = (
            shape._stored.type.shape if isinstance(shape, TensorBase) else ints("index", shape)
        )
        if dim is None or isinstance(dim, str | type | np.dtype):
            return [Shaping.index(extents, axis, dim or dtype) for axis in range(len(extents))]
        target, axis = engine_dtype(dtype), int(dim)
        if target.is_integer and -len(extents) <= axis < len(extents):
            index_dtype("index", dtype, extents[axis])
        return record(creation.iota, shape=extents, axis=axis, dtype=target)

    index_var, __pos__ = index, clone
