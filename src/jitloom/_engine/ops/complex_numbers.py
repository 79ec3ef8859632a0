"""Complex arithmetic. A complex array is two real ones: a + bi, and c + di."""

from __future__ import annotations

import math

from jitloom._engine.ir import elementwise as ops
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.elementwise import hypot

Parts = tuple[Node, Node]


@composite
def multiply(a: Node, b: Node, c: Node, d: Node) -> Parts:
    return a * c - b * d, a * d + b * c


@composite
def divide(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """The divisor is scaled first, so that its squares neither overflow nor vanish."""
    scale = ops.MAXIMUM(abs(c), abs(d))
    c, d = ops.where(scale.eq(0), 1, c / scale), ops.where(scale.eq(0), 0, d / scale)
    divisor = (c * c + d * d) * scale
    return (a * c + b * d) / divisor, (b * c - a * d) / divisor


@composite
def polar(radius: Node, angle: Node) -> Parts:
    return radius * ops.COS(angle), radius * ops.SIN(angle)


@composite
def exp(a: Node, b: Node) -> Parts:
    return polar(ops.EXP(a), b)


@composite
def log(a: Node, b: Node) -> Parts:
    return ops.LOG(hypot(a, b)), ops.ATAN2(b, a)


@composite
def power(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """Zero has no logarithm, so its powers are given apart: 0, 1 or infinite."""
    is_zero = a.eq(0) & b.eq(0)
    real, imag = exp(*multiply(*log(ops.where(is_zero, 1, a), b), c, d))
    vanishes, is_endless = is_zero & (c > 0), is_zero & (c.ne(0) | d.ne(0))
    return (
        ops.where(vanishes, 0, ops.where(is_endless, math.inf, real)),
        ops.where(vanishes, 0, ops.where(is_endless, math.nan, imag)),
    )


@composite
def sin(a: Node, b: Node) -> Parts:
    return ops.SIN(a) * ops.COSH(b), ops.COS(a) * ops.SINH(b)


@composite
def cos(a: Node, b: Node) -> Parts:
    return ops.COS(a) * ops.COSH(b), -ops.SIN(a) * ops.SINH(b)


@composite
def sqrt(a: Node, b: Node) -> Parts:
    """The larger part has no cancellation, and the smaller follows from it."""
    # `abs` would give no gradient on the axes, where the root is smooth.
    larger = ops.SQRT((hypot(a, b) + ops.where(a >= 0, a, -a)) / 2)
    smaller = b / ops.where(larger.eq(0), 1, 2 * larger)
    side = ops.where((b < 0) | (1 / b < 0), -1.0, 1.0)  # -0.0 lies below the cut
    return ops.where(a >= 0, larger, smaller * side), ops.where(a >= 0, smaller, larger * side)
