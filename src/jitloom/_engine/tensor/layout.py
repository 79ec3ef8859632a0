"""Layouts: the strides and the offset that a tensor reports.

They decide what aliases what, and nothing else: where the elements lie is the compiler's choice.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jitloom._engine.errors import AxisError
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops.indexing import WHOLE, Key
from jitloom._engine.purity import intrinsic, size_oblivious

_cached = lru_cache(maxsize=4096)


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int
    is_known: bool
    """Otherwise it assumes that some op's result is row-major, which it need not be."""


def axis_among(who: str, shape: Shape, dim: Any, extra: int = 0) -> int:
    """`dim` counted from the front, with `extra` more axes. A 0-d tensor has an axis 0."""
    axis, rank = operator.index(dim), len(shape) + extra or 1
    if not -rank <= axis < rank:
        raise AxisError(f"{who} got dim {axis}, but the input has shape {list(shape)}.")
    return axis % rank


@_cached
def dense(shape: Shape, is_known: bool = True, order: Shape | None = None) -> Layout:
    """Without gaps, and with the axes in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(shape, tuple(strides), 0, is_known)


@intrinsic
def axis_order(strides: Sequence[int]) -> Shape:
    """Strides that vary in a capture keep their order, so their present values decide it."""
    present = [getattr(stride, "hint", stride) for stride in strides]
    return tuple(sorted(range(len(strides)), key=lambda axis: -present[axis]))


@intrinsic
def is_descending(strides: Sequence[int]) -> bool:
    """Whether `axis_order` leaves the axes as they are."""
    last = math.inf
    for stride in strides:
        present = stride if type(stride) is int else stride.hint  # type: ignore[attr-defined]
        if present > last:
            return False
        last = present
    return True


@_cached
@size_oblivious
def is_dense(shape: Shape, strides: Shape, order: Shape | None = None) -> bool:
    steps = zip(shape, strides, dense(shape, True, order).strides, strict=True)
    return 0 in shape or all(extent == 1 or own == wanted for extent, own, wanted in steps)


@_cached
def is_compact(shape: Shape, strides: Shape) -> bool:
    """Whether it has no gap and no overlap, in whatever order of axes."""
    return is_dense(shape, strides, axis_order(strides))


@intrinsic
def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else 1 + sum(reaches)


@_cached
@size_oblivious
def dense_like(operand: Layout) -> Layout | None:
    """The layout of an element-wise result, which keeps its operand's order of axes."""
    shape, strides, _, is_known = operand
    if is_known and is_dense(shape, strides):
        return dense(shape)
    order = axis_order(strides)
    if (not is_known and order == tuple(range(len(shape)))) or 0 in strides:
        return None
    return dense(shape, is_known, order)


@size_oblivious
def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """None if no strides can say it: an axis of `new` would cross a gap."""
    if is_dense(old, strides):
        return dense(new).strides
    runs: list[tuple[int, int]] = []  # the length and step of each evenly spaced run
    for extent, stride in zip(old, strides, strict=True):
        if extent != 1:
            joins = runs and runs[-1][1] == extent * stride
            runs.append((extent * runs.pop()[0] if joins else extent, stride))
    found, left, step = [], 1, runs[-1][1]
    for extent in reversed(new):
        if left == 1 and extent != 1:
            left, step = runs.pop()
        if left % extent:
            return None
        found.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(found))


def permuted(layout: Layout, axes: Shape) -> Layout:
    shape, strides = [tuple([each[axis] for axis in axes]) for each in layout[:2]]
    return Layout(shape, strides, layout.offset, layout.is_known)


def unsqueezed(layout: Layout, axis: int) -> Layout:
    shape, strides, offset, is_known = layout
    stride = shape[axis] * strides[axis] if shape[axis:] else 1
    strides = (*strides[:axis], stride, *strides[axis:])
    return Layout((*shape[:axis], 1, *shape[axis:]), strides, offset, is_known)


def selected(layout: Layout, key: Key) -> Layout:
    """For a key without index operands."""
    old, steps, offset, is_known = layout
    shape, strides, axis = [], [], 0
    for entry in key:
        if entry is None:
            shape.append(1)
            strides.append(old[axis] * steps[axis] if axis < len(old) else 1)
            continue
        if entry is WHOLE:
            shape.append(old[axis])
            strides.append(steps[axis])
        elif type(entry) is tuple:
            shape.append(entry[1])
            strides.append(steps[axis] * entry[2])
            offset += steps[axis] * entry[0]
        else:
            offset += steps[axis] * entry
        axis += 1
    return Layout(tuple(shape), tuple(strides), offset, is_known)
