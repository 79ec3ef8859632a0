"""The order of axes that PyTorch gives a result, which decides whether `reshape` copies it.

These layouts count as not known, so `view` accepts a result that PyTorch's would refuse.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom.torch import _dtypes
from jitloom.torch._layout import Layout, axis_order, dense, is_dense
from jitloom.torch._tensor import Tensor


def format_order(format: _dtypes.memory_format, rank: int) -> Shape | None:
    if format is _dtypes.contiguous_format:
        return None
    ranks = {_dtypes.channels_last: 4, _dtypes.channels_last_3d: 5}
    if format not in ranks:
        raise TypeError(f"Expected a memory format such as torch.contiguous_format, not {format}.")
    if rank != ranks[format]:
        raise ShapeError(f"{format} is for tensors of {ranks[format]} axes, but got {rank}.")
    return (0, *range(2, rank), 1)


def _ordered(result: Tensor, order: Shape) -> Tensor:
    if order != tuple(range(len(order))):
        for each in (result, *(result._parts or ())):
            each._layout = dense(result._stored.type.shape, False, order)
    return result


def is_reordered(x: Any) -> bool:
    """A quick test, which is false for nearly all tensors, and for numbers."""
    layout = getattr(x, "_layout", None)
    return layout is not None and not (layout.is_known and is_dense(layout.shape, layout.strides))


def has_channels_last(x: Tensor, ranks: Sequence[int] = (4, 5)) -> bool:
    layout = x._layout
    if layout is None or len(layout.shape) not in ranks or 0 in layout.strides:
        return False
    if layout.strides[1] != 1 and not is_reordered(x):
        return False
    order, space = axis_order(layout.strides), range(2, len(layout.shape))
    if layout.shape[1] == 1 and len(space) > 1:  # its stride ties with that of the last axis
        return order == (0, *space[:-1], 1, space[-1])
    return order == (0, *space, 1)


def in_format_of(result: Tensor, *operands: Tensor, ranks: Sequence[int] = (4, 5)) -> Tensor:
    """For a layer: its result has its channels last if any of `operands` has."""
    for x in operands:
        if x._layout is not None and has_channels_last(x, ranks):
            return _ordered(result, (0, *range(2, result.ndim), 1))
    return result


def column_major(matrices: Tensor) -> Tensor:
    """As LAPACK leaves them."""
    rank = matrices.ndim
    return _ordered(matrices, (*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else matrices


def laid_out_by(result: Tensor, *operands: Any) -> Tensor:
    """For an element-wise result: the first operand that steps along two axes orders them."""
    for x in operands:
        if is_reordered(x):
            break
    else:
        return result
    places = [_places(x._strided(), result.ndim) for x in operands if isinstance(x, Tensor)]
    return _ordered(result, _joint_order(tuple(places)))


def _places(layout: Layout, rank: int) -> Shape:
    """For each axis a number that orders as its stride does, or 0 if it is broadcast.

    Unlike the strides, these stay the same while sizes vary in a capture.
    """
    shape, strides, *_ = layout
    places = [0] * rank
    for depth, axis in enumerate(axis_order(strides)):
        if shape[axis] != 1 and strides[axis] != 0:
            places[axis - len(shape)] = rank - depth
    return tuple(places)


@lru_cache(maxsize=1024)
def _joint_order(operands: tuple[Shape, ...]) -> Shape:
    def lead(a: int, b: int) -> int:
        """Positive if `a` lies outside `b`, and 0 if no operand tells."""
        return next((x[a] - x[b] for x in operands if x[a] and x[b]), 0)

    order = list(reversed(range(len(operands[0]))))  # innermost first
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            gap = lead(order[earlier], order[moving])
            if gap < 0:
                break
            if gap > 0:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return tuple(reversed(order))
