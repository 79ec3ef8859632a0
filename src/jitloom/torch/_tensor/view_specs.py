"""From a tensor's layout and a view's arguments to the view op and the layout of its result.

A program takes the same few views over and over, so each is checked and worked out only once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from jitloom._engine.errors import AxisError, ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops import indexing, manipulation, shapes
from jitloom._engine.ops.indexing import WHOLE, Key, resolve
from jitloom._engine.purity import size_oblivious
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.layout import Layout, axis_among
from jitloom._engine.tensor.view_ops import ViewSpec

_cached = lru_cache(maxsize=4096)


@_cached
def select(old: Layout, key: Key) -> ViewSpec:
    """For a key without index operands."""
    return (indexing.select, (("key", key),)), _layout.selected(old, key)


@_cached
def resolved(shape: Shape, items: tuple[Any, ...]) -> Key:
    """`resolve`, with each slice given as (start, stop), since a slice cannot be hashed."""
    return resolve([slice(*each) if type(each) is tuple else each for each in items], shape)


@_cached
def subscripted(old: Layout, items: tuple[Any, ...]) -> ViewSpec:
    return select(old, resolved(old.shape, items))


def select_along(old: Layout, axis: int, entry: Any) -> ViewSpec:
    return select(old, (WHOLE,) * axis + (entry,) + (WHOLE,) * (len(old.shape) - axis - 1))


def existing_axis(who: str, shape: Shape, dim: int) -> int:
    if not shape:
        raise AxisError(f"{who} cannot be applied to a 0-d tensor.")
    return axis_among(who, shape, dim)


def pieces(old: Layout, axis: int, bounds: Sequence[int]) -> tuple[ViewSpec, ...]:
    return tuple([select_along(old, axis, (a, max(b - a, 0), 1)) for a, b in pairwise(bounds)])


@lru_cache(maxsize=256)  # fewer, since each may hold many specs
def split(old: Layout, sizes: int | Shape, dim: int) -> tuple[ViewSpec, ...]:
    """Into pieces of one size, of which the last may be shorter, or of the sizes listed."""
    axis = existing_axis("split", old.shape, dim)
    extent = old.shape[axis]
    if not isinstance(sizes, tuple):
        if sizes < 0 or (sizes == 0 and extent > 0):
            raise ShapeError(f"split cannot cut dim {dim} of {list(old.shape)} into {sizes}s.")
        return pieces(old, axis, [*range(0, extent or 1, sizes or 1), extent])
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise ShapeError(f"split cannot cut dim {dim} of {list(old.shape)} into {list(sizes)}.")
    return pieces(old, axis, list(accumulate(sizes, initial=0)))


def _reshape_to(new: Layout) -> ViewSpec:
    return (shapes.reshape, (("shape", new.shape),)), new


@size_oblivious
def _resolved(old: Shape, new: Shape) -> Shape:
    """`new`, with its -1 worked out."""
    count, known = math.prod(old), [extent for extent in new if extent != -1]
    shape = new
    if len(known) == len(new) - 1 and math.prod(known) > 0:
        shape = tuple([count // math.prod(known) if extent == -1 else extent for extent in new])
    if math.prod(shape) != count or (shape and min(shape) < 0):
        raise ShapeError(f"The shape {list(new)} is invalid for a tensor of shape {list(old)}.")
    return shape


@_cached
def reshape(old: Layout, wanted: Shape) -> tuple[ViewSpec, bool]:
    """Also whether strides can say it. If they cannot, the layout is that of a copy."""
    shape = _resolved(old.shape, wanted)
    strides = _layout.reshaped_strides(old.shape, old.strides, shape)
    if strides is None:
        return _reshape_to(_layout.dense(shape, False)), False
    return _reshape_to(Layout(shape, strides, old.offset, old.is_known)), True


@_cached
def flattened(shape: Shape, start_dim: int, end_dim: int) -> Shape:
    first, last = axis_among("flatten", shape, start_dim), axis_among("flatten", shape, end_dim)
    if first > last:
        raise ShapeError(f"flatten got start_dim {start_dim} after end_dim {end_dim}.")
    return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def unflattened(shape: Shape, dim: int, sizes: Shape) -> Shape:
    axis = axis_among("unflatten", shape, dim)
    return (*shape[:axis], *_resolved(shape[axis : axis + 1], sizes), *shape[axis + 1 :])


@_cached
def unsqueeze(old: Layout, dim: int) -> ViewSpec:
    return _reshape_to(_layout.unsqueezed(old, axis_among("unsqueeze", old.shape, dim, 1)))


@_cached
def squeeze(old: Layout, dims: Shape | None) -> ViewSpec:
    axes = range(len(old.shape))
    chosen = axes if dims is None else [axis_among("squeeze", old.shape, dim) for dim in dims]
    kept = tuple([axis for axis in axes if old.shape[axis] != 1 or axis not in chosen])
    return _reshape_to(_layout.permuted(old, kept))


@_cached
def permute(old: Layout, dims: Shape) -> ViewSpec:
    axes = tuple([axis_among("permute", old.shape, dim) for dim in dims])
    if not len(axes) == len(set(axes)) == len(old.shape):
        raise ShapeError(f"permute got dims {list(dims)} for shape {list(old.shape)}.")
    return (shapes.permute, (("axes", axes),)), _layout.permuted(old, axes)


@_cached
def transpose(old: Layout, dim0: int, dim1: int) -> ViewSpec:
    a, b = axis_among("transpose", old.shape, dim0), axis_among("transpose", old.shape, dim1)
    swapped = {a: b, b: a}
    return permute(old, tuple([swapped.get(axis, axis) for axis in range(len(old.shape))]))


@_cached
def movedim(old: Layout, source: Shape, destination: Shape) -> ViewSpec:
    moved = [axis_among("movedim", old.shape, dim) for dim in source]
    places = [axis_among("movedim", old.shape, dim) for dim in destination]
    if not len(moved) == len(set(moved)) == len(places) == len(set(places)):
        raise ShapeError(f"movedim cannot move dims {list(source)} to {list(destination)}.")
    axes = [axis for axis in range(len(old.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)) if old.shape else ():
        axes.insert(place, axis)
    return permute(old, tuple(axes))


@_cached
@size_oblivious
def expand(old: Layout, wanted: Shape) -> ViewSpec:
    spare = len(wanted) - len(old.shape)
    extents, steps = (1,) * spare + old.shape, (0,) * spare + old.strides
    shape, strides, fits = [], [], spare >= 0
    for axis, asked in enumerate(wanted):
        new = extents[axis] if asked == -1 and axis >= spare else asked
        fits = fits and new >= 0 and (extents[axis] == 1 or extents[axis] == new)
        shape.append(new)
        strides.append(steps[axis] if new == extents[axis] else 0)
    if not fits:
        raise ShapeError(f"expand cannot turn shape {list(old.shape)} into {list(wanted)}.")
    layout = Layout(tuple(shape), tuple(strides), old.offset, old.is_known)
    return (shapes.expand, (("shape", layout.shape),)), layout


def diagonal(old: Layout, offset: int, dim1: int, dim2: int) -> ViewSpec:
    axes = axis_among("diagonal", old.shape, dim1), axis_among("diagonal", old.shape, dim2)
    if axes[0] == axes[1]:
        raise ShapeError(f"diagonal needs two different dims, but got {dim1} and {dim2}.")
    (rows, columns), (down, across), start, _ = _layout.permuted(old, axes)
    rest = _layout.permuted(old, tuple([n for n in range(len(old.shape)) if n not in axes]))
    row, column = max(-offset, 0), max(offset, 0)
    shape = (*rest.shape, max(min(rows - row, columns - column), 0))
    start += row * down + column * across
    layout = Layout(shape, (*rest.strides, down + across), start, old.is_known)
    return (manipulation.diagonal, (("offset", offset), ("axes", axes))), layout


def unfold(old: Layout, dimension: int, size: int, step: int) -> ViewSpec:
    axis = existing_axis("unfold", old.shape, dimension)
    extents, steps, offset, is_known = old
    if not 0 <= size <= extents[axis] or step < 1:
        raise ShapeError(f"unfold cannot take windows of {size} every {step} from {extents[axis]}.")
    shape = (*extents[:axis], (extents[axis] - size) // step + 1, *extents[axis + 1 :], size)
    strides = (*steps[:axis], steps[axis] * step, *steps[axis + 1 :], steps[axis])
    windows = shapes.sliding_windows, (("axis", axis), ("size", size), ("step", step))
    return windows, Layout(shape, strides, offset, is_known)


def as_strided(count: int, shape: Shape, strides: Shape, offset: int) -> ViewSpec:
    """Of a vector of `count` elements."""
    reach = sum((n - 1) * step for n, step in zip(shape, strides, strict=False))
    is_inside = 0 in shape or offset + reach < count
    if len(shape) != len(strides) or min((*shape, *strides, offset)) < 0 or not is_inside:
        raise ShapeError(
            f"as_strided cannot find shape {list(shape)} with strides {list(strides)} from "
            f"{offset} on, in {count} elements."
        )
    op = shapes.strided, (("shape", shape), ("strides", strides), ("offset", offset))
    return op, Layout(shape, strides, offset, True)
