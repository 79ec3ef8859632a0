"""Arrays that are made from a shape and a few numbers."""

from __future__ import annotations

import math

from jitloom._engine.errors import AxisError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, INT64, DType
from jitloom._engine.ir.elementwise import COS, full_like, where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.ops.indexing import index_dtype


@composite(sizes=("shape",))
def full(value: Node, *, shape: Shape, dtype: DType) -> Node:
    check_shape("full", shape)
    return broadcast_to(value.cast(dtype), shape)


@composite
def ones_like(x: Node) -> Node:
    return full_like(x, 1)


@composite
def zeros_like(x: Node) -> Node:
    return full_like(x, 0)


@composite(sizes=("shape",))
def iota(*, shape: Shape, axis: int, dtype: DType) -> Node:
    """Each element's own position along `axis`."""
    check_shape("index", shape)
    if not -len(shape) <= axis < len(shape):
        raise AxisError(f"index got axis {axis}, but the shape is {list(shape)}.")
    space = axes_over(*shape)
    return index(space, space[axis], dtype)


@composite(sizes=("shape",))
def eye(*, shape: Shape, dtype: DType) -> Node:
    check_shape("eye", shape)
    row, column = space = axes_over(*shape)
    return index(space, row - column, index_dtype(max(shape))).eq(0).cast(dtype)


@composite(sizes=("count",))
def arange(start: Node, step: Node, *, count: int, dtype: DType) -> Node:
    """start, start + step, and so on, worked out in 64 bits so that no error builds up."""
    wide = FLOAT64 if start.dtype.is_float or step.dtype.is_float else INT64
    return (iota(shape=(count,), axis=0, dtype=wide) * step + start).cast(dtype)


@composite(sizes=("count",))
def linspace(first: Node, last: Node, *, count: int, dtype: DType) -> Node:
    """`count` numbers, whose ends are exactly `first` and `last`."""
    steps, gaps = iota(shape=(count,), axis=0, dtype=FLOAT64), max(count - 1, 1)
    return where(steps.eq(gaps), last, steps * (last - first) / gaps + first).cast(dtype)


@composite(sizes=("count",))
def cosine_window(*coefficients: Node, count: int, is_periodic: bool) -> Node:
    """The sum of `coefficients[k] * cos(k * angle)`, as the angle goes round once."""
    check_shape("window", [count])
    steps = iota(shape=(count,), axis=0, dtype=FLOAT64)
    if count == 1:
        return full_like(steps, 1)
    angle = steps * math.tau / (count if is_periodic else count - 1)
    total = coefficients[0]
    for k, coefficient in enumerate(coefficients[1:], 1):
        total = total + COS(angle * k) * coefficient
    return total
