"""Dividing by a measure of size, without first taking the mean away."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import SQRT
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, reduce, reindex
from jitloom._engine.ops.checks import check_parameter
from jitloom._engine.ops.reductions import as_float, like, mean


@composite(sizes=("shape",))
def rms_norm(x: Node, weight: Node | None, eps: Node, *, shape: Shape) -> Node:
    """By the root mean square over the last axes, whose extents are `shape`."""
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"rms_norm expects a shape that ends in {list(shape)}, but got {list(x.shape)}."
        )
    check_parameter("rms_norm", "weight", weight, shape)
    working = as_float(x)
    square = mean(working * working, axes=tuple(range(-len(shape), 0)), keepdims=True)
    y = working * (1 / SQRT(square + eps))
    return like(y if weight is None else y * weight, x)


@composite
def local_response_norm(x: Node, alpha: Node, beta: Node, base: Node, *, size: int) -> Node:
    """By a power of the mean square over `size` neighbouring channels."""
    if x.ndim < 3:
        raise ShapeError(f"local_response_norm needs 3 axes or more, but got {list(x.shape)}.")
    working = as_float(x)
    n, channel, *rest, tap = space = axes_over(*x.shape, size)
    neighbours = reindex(working * working, space, (n, channel + tap - size // 2, *rest))
    return like(working / (reduce("add", neighbours, [x.ndim]) * (alpha / size) + base) ** beta, x)
