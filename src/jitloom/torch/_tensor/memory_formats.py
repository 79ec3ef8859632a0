"""Memory formats: the order of axes that PyTorch gives an op's result.

It decides whether `reshape` copies the result. These layouts count as not known, so `view` accepts
a result that PyTorch's would refuse.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, Key
from jitloom._engine.ops.products import parse_equation
from jitloom._engine.purity import size_oblivious
from jitloom._engine.tensor.layout import (
    Layout,
    axis_order,
    dense,
    is_dense,
    is_descending,
    selected,
)
from jitloom.torch._tensor import dtypes
from jitloom.torch._tensor.tensor import Tensor


def format_order(format: dtypes.memory_format, rank: int) -> Shape | None:
    if format is dtypes.contiguous_format:
        return None
    ranks = {dtypes.channels_last: 4, dtypes.channels_last_3d: 5}
    if format not in ranks:
        raise TypeError(f"Expected a memory format such as torch.contiguous_format, not {format}.")
    if rank != ranks[format]:
        raise ShapeError(f"{format} is for tensors of {ranks[format]} axes, but got {rank}.")
    return (0, *range(2, rank), 1)


def with_axis_order(result: Tensor, order: Shape) -> Tensor:
    """`order` is from outermost to innermost."""
    if order != tuple(range(len(order))) or result._layout is not None:
        for each in (result, *(result._parts or ())):
            each._layout = dense(result._stored.type.shape, False, order)
    return result


def is_reordered(x: Any) -> bool:
    """A quick test, which is false for nearly all tensors, and for numbers."""
    layout = getattr(x, "_layout", None)
    return layout is not None and len(layout.strides) > 1 and _may_be_reordered(layout)


@lru_cache(maxsize=4096)
def _may_be_reordered(layout: Layout) -> bool:
    shape, strides, _, is_known = layout
    return not (is_descending(strides) or (is_known and is_dense(shape, strides)))


@size_oblivious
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
            return with_axis_order(result, (0, *range(2, result.ndim), 1))
    return result


def column_major(matrices: Tensor) -> Tensor:
    """As LAPACK leaves them."""
    rank = matrices.ndim
    order = *range(rank - 2), rank - 1, rank - 2
    return with_axis_order(matrices, order) if rank > 1 else matrices


def laid_out_by(result: Tensor, *operands: Any) -> Tensor:
    """For an element-wise result: the first operand that steps along two axes orders them."""
    for x in operands:
        if is_reordered(x):
            break
    else:
        return result
    places = [_places(x._strided(), result.ndim) for x in operands if isinstance(x, Tensor)]
    return with_axis_order(result, _joint_order(tuple(places)))


def laid_out_by_index(result: Tensor, x: Tensor, key: Key, indices: Sequence[Tensor]) -> Tensor:
    """For `x[key]`: as an element-wise op on `indices`, and on `x` without their axes."""
    if not is_reordered(x) and not any(map(is_reordered, indices)):
        return result
    shape, strides, *_ = selected(x._strided(), tuple([WHOLE if e is LOOKUP else e for e in key]))
    kept = [entry for entry in key if entry in (None, WHOLE, LOOKUP) or type(entry) is tuple]
    axes = [axis for axis, entry in enumerate(kept) if entry is LOOKUP]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # apart, they move to the front
    own = _places(Layout(shape, strides, 0, False), len(shape))
    rest = tuple([place for axis, place in enumerate(own) if axis not in axes])
    count = result.ndim - len(rest)
    places = [rest[:first] + (0,) * count + rest[first:]]
    places += [_places(i._strided(), first + count) + (0,) * (len(rest) - first) for i in indices]
    return with_axis_order(result, _joint_order(tuple(places)))


def laid_out_by_fft(result: Tensor, x: Tensor, passes: Sequence[Sequence[int]]) -> Tensor:
    """Each pass puts the axes that it transforms innermost."""
    order = list(axis_order(x._strided().strides))
    for axes in passes:
        order = [axis for axis in order if axis not in axes] + [a for a in order if a in axes]
    return with_axis_order(result, tuple(order))


def laid_out_by_einsum(result: Tensor, equation: str, operands: Sequence[Tensor]) -> Tensor:
    places = tuple([_places(x._strided(), x.ndim) for x in operands])
    return with_axis_order(result, _einsum_order(equation, places))


@lru_cache(maxsize=1024)
def _einsum_order(equation: str, places: tuple[Shape, ...]) -> Shape:
    """Operands join from the left: by a batched product, or element-wise if nothing is summed."""
    inputs, output = parse_equation(equation, places)
    labels = list(dict.fromkeys([*output, *sorted({x for each in inputs for x in each})]))
    left, *others = [
        {label: place for label, place in zip(*pair, strict=False) if place}
        for pair in zip(inputs, places, strict=True)
    ]
    order = labels
    for n, right in enumerate(others):
        needed = set(output).union(*others[n + 1 :])
        kept = [x for x in labels if x in needed]
        if (left.keys() & right.keys()) <= needed:
            sides = [tuple([side.get(x, 0) for x in kept]) for side in (left, right)]
            order = [kept[axis] for axis in _joint_order(tuple(sides))]
        else:
            batch = [x for x in kept if x in left and x in right]
            rows = [x for x in kept if x in left and x not in right]
            columns = [x for x in kept if x not in left]
            # The factors are swapped where that makes the result row-major.
            unused = [x for x in labels if x not in left or x not in needed | right.keys()]
            is_swapped = rows and unused and labels.index(unused[-1]) < labels.index(rows[0])
            order = batch + (columns + rows if is_swapped else rows + columns)
        left = {x: len(order) - depth for depth, x in enumerate(order) if x in left or x in right}
    return tuple([labels.index(x) for x in order if x in output])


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
