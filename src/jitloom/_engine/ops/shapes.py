"""Views: ops that reshape, permute or broadcast, and change no element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import BOOL, DType
from jitloom._engine.ir.elementwise import broadcast_shapes, constant, full_like, where
from jitloom._engine.ir.expr import total
from jitloom._engine.ir.node import Node, Shape, stored
from jitloom._engine.ops.checks import axes_of, axis_of, check_shape
from jitloom._engine.ops.traits import saves_nothing


@saves_nothing
@composite
def identity(x: Node) -> Node:
    return x


@saves_nothing
@composite
def fusible_copy(x: Node) -> Node:
    """`x`, as an element-wise result rather than a view. Unlike a barrier, it fuses."""
    return where(constant(True, BOOL), x, x)


@composite
def contiguous(x: Node) -> Node:
    return stored(x, range(x.ndim))


@composite(sizes=("shape", "strides", "offset"))
def strided(flat: Node, *, shape: Shape, strides: Shape, offset: int) -> Node:
    """out[i] = flat[offset + the sum of i * strides]."""
    space = meta.axes_over(*shape)
    steps = (axis * stride for axis, stride in zip(space, strides, strict=True))
    return meta.reindex(flat, space, [total(steps) + offset])


@composite(sizes=("shape",))
def reshape(x: Node, *, shape: Shape) -> Node:
    """One extent may be -1, and is then worked out."""
    known = [extent for extent in shape if extent != -1]
    check_shape("reshape", known)
    if len(known) == len(shape):
        return meta.reshape(x, shape)
    count = math.prod(known)
    if len(known) < len(shape) - 1 or count == 0 or x.size % count != 0:
        raise ShapeError(f"reshape cannot turn shape {list(x.shape)} into {list(shape)}.")
    return meta.reshape(x, [x.size // count if extent == -1 else extent for extent in shape])


@composite
def flatten(x: Node, *, first: int, last: int) -> Node:
    first, last = axis_of("flatten", x, first), axis_of("flatten", x, last)
    if first > last:
        raise ShapeError(f"flatten got axes {first} to {last} of shape {list(x.shape)}, backward.")
    shape = x.shape
    return meta.reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@composite
def unsqueeze(x: Node, *, axis: int) -> Node:
    axis = axis_of("unsqueeze", x, axis, extra=1)
    return meta.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@composite
def squeeze(x: Node, *, axis: int | None) -> Node:
    """Without an axis, drop all of extent 1."""
    if axis is None:
        return meta.reshape(x, [extent for extent in x.shape if extent != 1])
    axis = axis_of("squeeze", x, axis)
    if x.shape[axis] != 1:
        raise ShapeError(f"squeeze needs extent 1 on axis {axis}, but got shape {list(x.shape)}.")
    return meta.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


@composite
def permute(x: Node, *, axes: tuple[int, ...]) -> Node:
    order = axes_of("permute", x, axes)
    if len(order) != x.ndim:
        raise ShapeError(f"permute got axes {list(axes)}, but the input has shape {list(x.shape)}.")
    own = meta.axes_over(*x.shape)
    return meta.reindex(x, [own[axis] for axis in order], own, in_bounds=True)


@composite
def swap_axes(x: Node, *, first: int, second: int) -> Node:
    first, second = axis_of("transpose", x, first), axis_of("transpose", x, second)
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return permute(x, axes=tuple(order))


def swap_last(x: Node, axis: int) -> Node:
    """`axis` and the last axis exchanged, which is its own inverse."""
    return swap_axes(x, first=axis, second=-1)


@composite(sizes=("shape",))
def broadcast(x: Node, *, shape: Shape, new_axes: tuple[int, ...]) -> Node:
    """Insert `new_axes`, counted in the result, and then broadcast `x` and `shape` together."""
    check_shape("broadcast", shape)
    rank = max(len(shape), x.ndim + len(new_axes))
    inserted = axes_of("broadcast", x, new_axes, extra=rank - x.ndim)
    extents = iter((1,) * (rank - x.ndim - len(inserted)) + x.shape)
    spread = [1 if axis in inserted else next(extents) for axis in range(rank)]
    return meta.broadcast_to(meta.reshape(x, spread), broadcast_shapes("broadcast", spread, shape))


def along(vector: Node, axis: int, rank: int) -> Node:
    """`vector` shaped to broadcast along `axis` of an array of `rank` axes."""
    return meta.reshape(vector, (*vector.shape, *(1,) * (rank - axis - vector.ndim)))


def crop_or_pad(x: Node, *shape: int) -> Node:
    """`x` with each axis cropped, or padded with zeros, at its end."""
    space = meta.axes_over(*shape)
    return meta.reindex(x, space, space)


def sum_to(x: Node, shape: Sequence[int]) -> Node:
    """The adjoint of broadcasting an array of `shape` to that of `x`."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    spread = [axis for axis, extent in enumerate(padded) if extent == 1]
    return meta.reshape(meta.reduce("add", x, spread, keepdims=True), shape)


@composite(sizes=("shape",))
def summed_to(x: Node, *, shape: Shape, dtype: DType) -> Node:
    return x.cast(dtype) if x.shape == shape else sum_to(x, shape).cast(dtype)


@cache
def at_least_1d(op: Composite[..., Any]) -> Composite[..., Any]:
    """`op`, with shape [1] for each output that would be 0-d."""

    def lifted(x: Node | None) -> Node | None:
        return x if x is None or x.ndim else meta.reshape(x.cast(x.dtype), (1,))

    def body(*operands: Node, **attributes: Any) -> Any:
        result = op(*operands, **attributes)
        return tuple(map(lifted, result)) if isinstance(result, tuple) else lifted(result)

    return Composite(body, tuple(op.sizes), op.name)


@saves_nothing
@composite
def overwrite(old: Node, new: Node) -> Node:
    """`new`, in the shape and dtype of `old`, whose gradient is zero rather than absent."""
    return meta.broadcast_to(new.cast(old.dtype), old.shape)


@overwrite.gradient
def _(grad: Node, out: Node, old: Node, new: Node) -> list[Node]:
    return [full_like(old, 0), sum_to(grad, new.shape)]


@composite(sizes=("shape",))
def expand(x: Node, *, shape: Shape) -> Node:
    return meta.broadcast_to(x, shape)


@composite(sizes=("size", "step"))
def sliding_windows(x: Node, *, axis: int, size: int, step: int) -> Node:
    """`axis` counts the windows, and a new last axis runs through each."""
    count = (x.shape[axis] - size) // step + 1
    *own, i = space = meta.axes_over(*x.shape[:axis], count, *x.shape[axis + 1 :], size)
    at = [each * step + i if n == axis else each for n, each in enumerate(own)]
    return meta.reindex(x, space, at, in_bounds=True)
