"""Optimiser updates, each written for one parameter and recorded once for a whole group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.elementwise import ADD, MAXIMUM, MINIMUM, SQRT
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.maths.reductions import as_float


def for_a_group(rule: Callable[..., tuple[Node, ...]]) -> Composite[..., tuple[Node, ...]]:
    """Lift `rule(state, grad, *settings)`, where `state` starts with the parameter.

    The composite takes `count` states of `width` arrays each, `count` gradients, and the settings.
    """

    def update(*operands: Any, count: int, width: int, **attributes: Any) -> tuple[Node, ...]:
        grads, settings = operands[count * width :][:count], operands[count * (width + 1) :]
        results: list[Node] = []
        for number, grad in enumerate(grads):
            state = operands[number * width : (number + 1) * width]
            # The state takes the gradient's layout, and a loaded checkpoint must resume alike.
            row_major = stored(as_float(grad), range(grad.ndim))
            new = rule([as_float(x) for x in state], row_major, *settings, **attributes)
            results += [x.cast(old.dtype) for x, old in zip(new, state, strict=True)]
        return tuple(results)

    return Composite(update, name=rule.__name__)


def _decayed(grad: Node, parameter: Node, weight_decay: Node | None) -> Node:
    return grad if weight_decay is None else grad + parameter * weight_decay


@for_a_group
def sgd(
    state: list[Node], grad: Node, rate: Node, weight_decay: Node | None, momentum: Node,
    dampening: Node | None, *, nesterov: bool,
) -> tuple[Node, ...]:  # fmt: skip
    """The state has a velocity only where there is momentum."""
    parameter, *velocities = state
    grad = _decayed(grad, parameter, weight_decay)
    step = grad if dampening is None else grad * (1 - dampening)
    if not velocities:
        return (parameter - (grad if nesterov else step) * rate,)
    velocity = velocities[0] * momentum + step
    return parameter - (grad + velocity * momentum if nesterov else velocity) * rate, velocity


@for_a_group
def adam(
    state: list[Node], grad: Node, rate: Node, weight_decay: Node | None, beta1: Node, beta2: Node,
    eps: Node, steps: Node, *, decoupled: bool, corrects_eps: bool,
) -> tuple[Node, ...]:  # fmt: skip
    """With `corrects_eps`, `eps` is added before the bias correction, and so is scaled by it."""
    parameter, first, second = state
    if not decoupled:
        grad = _decayed(grad, parameter, weight_decay)
    elif weight_decay is not None:
        parameter = parameter * (1 - rate * weight_decay)
    first = first * beta1 + grad * (1 - beta1)
    second = second * beta2 + grad * grad * (1 - beta2)
    correction = SQRT(1 - beta2**steps)
    floor = eps if corrects_eps else eps * correction
    step = first * (rate * correction / (1 - beta1**steps)) / (SQRT(second) + floor)
    return parameter - step, first, second


@for_a_group
def rmsprop(state: list[Node], grad: Node, rate: Node, alpha: Node, eps: Node) -> tuple[Node, ...]:
    parameter, square = state
    square = square * alpha + grad * grad * (1 - alpha)
    return parameter - grad * rate / (SQRT(square) + eps), square


@composite
def clip_by_norm(limit: Node, power: Node, *grads: Node, norm: str) -> tuple[Node, ...]:
    """The joint norm of `grads`, then each of them scaled so that it is at most `limit`.

    `norm` is "euclidean", "maximum", or "power" for the p-norm with p = `power`.
    """
    sizes = [abs(as_float(grad)) for grad in grads if grad.size != 0] or [as_float(limit) * 0]
    if norm == "maximum":
        total = _over_all("maximum", MAXIMUM, sizes)
    elif norm == "euclidean":
        total = SQRT(_over_all("add", ADD, [size * size for size in sizes]))
    else:
        total = _over_all("add", ADD, [size**power for size in sizes]) ** (1 / power)
    scale = MINIMUM(limit / (total + 1e-6), 1)
    return total, *[(as_float(grad) * scale).cast(grad.dtype) for grad in grads]


def _over_all(op: str, join: Callable[[Node, Node], Node], arrays: list[Node]) -> Node:
    """Joined in pairs, so that the expression stays shallow for a thousand arrays."""
    parts = [reduce(op, x, range(x.ndim)) for x in arrays]
    while len(parts) > 1:
        parts = [*map(join, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return parts[0]
