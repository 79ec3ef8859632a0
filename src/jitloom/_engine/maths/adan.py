"""Adaptive Nesterov momentum (Xie et al., 2022)."""

from __future__ import annotations

from jitloom._engine.ir.elementwise import SQRT
from jitloom._engine.ir.node import Node
from jitloom._engine.maths.optimizers import for_a_group


@for_a_group
def adan(
    state: list[Node], grad: Node, rate: Node, weight_decay: Node, beta1: Node, beta2: Node,
    beta3: Node, eps: Node, steps: Node,
) -> tuple[Node, ...]:  # fmt: skip
    parameter, mean, square, trend, previous = state
    change = grad - previous
    ahead = grad + change * beta2
    mean = mean * beta1 + grad * (1 - beta1)
    trend = trend * beta2 + change * (1 - beta2)
    square = square * beta3 + ahead * ahead * (1 - beta3)
    direction = mean * (rate / (1 - beta1**steps)) + trend * (rate * beta2 / (1 - beta2**steps))
    step = direction / (SQRT(square / (1 - beta3**steps)) + eps)
    return (parameter - step) / (1 + rate * weight_decay), mean, square, trend, grad
