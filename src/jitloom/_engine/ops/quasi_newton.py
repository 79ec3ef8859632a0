"""The direction of limited-memory BFGS (Nocedal and Wright, algorithm 7.4), on the host."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.ops.line_search import Vector


def descent(grad: Vector, history: Sequence[tuple[Vector, Vector, float]], scale: float) -> Vector:
    """Minus `grad`, times the inverse Hessian that `history` makes of `scale` times the identity.

    It has, oldest first, each step's change in gradient, its stride, and one over their product.
    """
    direction, shares = -grad, []
    for change, stride, weight in reversed(history):
        shares.append(stride @ direction * weight)
        direction -= shares[-1] * change
    direction *= scale
    for change, stride, weight in history:
        direction += (shares.pop() - change @ direction * weight) * stride
    return direction
