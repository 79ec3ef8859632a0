"""Laying a batch of images out as one."""

from __future__ import annotations

from jitloom._engine.ir.algebra import floordiv, mod
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import MAXIMUM
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reduce, reindex
from jitloom._engine.ops.elementwise import clamp
from jitloom._engine.ops.reductions import as_float


@composite
def to_unit_range(images: Node, low: Node | None, high: Node | None, *, each: bool) -> Node:
    """Without bounds, they are the extremes of `each` image, or of the whole batch."""
    images, axes = as_float(images), range(each, images.ndim)
    low = reduce("minimum", images, axes, keepdims=True) if low is None else low
    high = reduce("maximum", images, axes, keepdims=True) if high is None else high
    return (clamp(images, low, high) - low) / MAXIMUM(high - low, 1e-30)


@composite
def grid(images: Node, fill: Node, *, columns: int, padding: int) -> Node:
    """`[n, c, h, w]` images as one `[c, height, width]`, with `padding` around each."""
    count, channels, height, width = images.shape
    rows, tall, wide = (count + columns - 1) // columns, height + padding, width + padding
    c, y, x = space = axes_over(channels, rows * tall + padding, columns * wide + padding)
    number = floordiv(y, tall) * columns + floordiv(x, wide)
    at = (number, c, mod(y, tall) - padding, mod(x, wide) - padding)
    return reindex(images, space, at, fill=fill)
