"""Optimiser updates, each written for one parameter and recorded once for a whole group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import MAXIMUM, MINIMUM, SQRT, as_node, sign, where
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ops.orthogonalising import orthogonalised
from jitloom._engine.ops.reductions import as_float


def for_a_group(rule: Callable[..., tuple[Node, ...]]) -> Composite[..., tuple[Node, ...]]:
    """Lift `rule(state, grad, *settings)`, where `state` starts with the parameter.

    The composite takes `count` states of `width` arrays each, `count` gradients, and the settings.
    """

    def update(
        *operands: Any, count: int, width: int, maximize: bool = False, **attributes: Any
    ) -> tuple[Node, ...]:
        grads, settings = operands[count * width :][:count], operands[count * (width + 1) :]
        results: list[Node] = []
        for number, grad in enumerate(grads):
            state = operands[number * width : (number + 1) * width]
            # The state takes the gradient's layout, and a loaded checkpoint must resume alike.
            row_major = stored(as_float(-grad if maximize else grad), range(grad.ndim))
            new = rule([as_float(x) for x in state], row_major, *settings, **attributes)
            results += [x.cast(old.dtype) for x, old in zip(new, state, strict=True)]
        return tuple(results)

    return Composite(update, name=rule.__name__)


def _decayed(grad: Node, parameter: Node, weight_decay: Node | None) -> Node:
    return grad if weight_decay is None else grad + parameter * weight_decay


def _decayed_either(
    parameter: Node, grad: Node, rate: Node, weight_decay: Node | None, decoupled: bool
) -> tuple[Node, Node]:
    if decoupled and weight_decay is not None:
        return parameter * (1 - rate * weight_decay), grad
    return parameter, _decayed(grad, parameter, weight_decay)


def _moved(average: Node, sample: Node, beta: Node) -> Node:
    return average * beta + sample * (1 - beta)


def _wide(steps: Node) -> Node:
    return steps if steps.type.weak else steps.cast(FLOAT64)


def _warmth(beta: Node, steps: Node) -> Node:
    """The share of a running average that comes from samples, and not from its start at zero."""
    return 1 - beta ** _wide(steps)


@for_a_group
def sgd(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    momentum: Node,
    dampening: Node | None,
    *,
    nesterov: bool,
) -> tuple[Node, ...]:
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
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
    *,
    decoupled: bool,
    corrects_eps: bool,
) -> tuple[Node, ...]:
    """With `corrects_eps`, `eps` is added before the bias correction, and so is scaled by it.

    A fourth array in the state is AMSGrad's greatest second moment so far.
    """
    parameter, grad = _decayed_either(state[0], grad, rate, weight_decay, decoupled)
    return _adam([parameter, *state[1:]], grad, rate, beta1, beta2, eps, steps, corrects_eps)


def _adam(
    state: list[Node],
    grad: Node,
    rate: Node,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
    corrects_eps: bool,
) -> tuple[Node, ...]:
    parameter, first, second, *peaks = state
    first, second = _moved(first, grad, beta1), _moved(second, grad * grad, beta2)
    peaks = [MAXIMUM(peak, second) for peak in peaks]
    correction = SQRT(_warmth(beta2, steps))
    floor = eps if corrects_eps else eps * correction
    root = SQRT(peaks[0] if peaks else second)
    step = first * (rate * correction / _warmth(beta1, steps)) / (root + floor)
    return parameter - step, first, second, *peaks


@for_a_group
def lazy_adam(
    state: list[Node],
    grad: Node,
    rate: Node,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
    looked_up: Node | None,
) -> tuple[Node, ...]:
    """Adam for what was `looked_up` or has a gradient. The rest, and its moments, stand still."""
    if looked_up is None:
        is_used = reduce("add", abs(grad), range(1, grad.ndim), keepdims=True).ne(0)
    else:
        is_used = looked_up | grad.ne(0)
    moved = _adam(state, grad, rate, beta1, beta2, eps, steps, corrects_eps=True)
    return tuple(where(is_used, new, old) for new, old in zip(moved, state, strict=True))


@for_a_group
def adamax(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
) -> tuple[Node, ...]:
    parameter, first, peak = state
    grad = _decayed(grad, parameter, weight_decay)
    first, peak = _moved(first, grad, beta1), MAXIMUM(peak * beta2, abs(grad) + eps)
    return parameter - first * (rate / _warmth(beta1, steps)) / peak, first, peak


@for_a_group
def nadam(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    beta1: Node,
    beta2: Node,
    eps: Node,
    momentum_decay: Node,
    steps: Node,
    *,
    decoupled: bool,
) -> tuple[Node, ...]:
    """The state has the product of the momenta so far, and then the two moments."""
    parameter, product, first, second = state
    parameter, grad = _decayed_either(parameter, grad, rate, weight_decay, decoupled)
    first, second = _moved(first, grad, beta1), _moved(second, grad * grad, beta2)
    now, then = (beta1 * (1 - 0.96 ** ((_wide(steps) + n) * momentum_decay) / 2) for n in (0, 1))
    product = product * now
    ahead = grad * ((1 - now) / (1 - product)) + first * (then / (1 - product * then))
    step = ahead * rate / (SQRT(second / _warmth(beta2, steps)) + eps)
    return parameter - step, product, first, second


@for_a_group
def radam(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
    *,
    decoupled: bool,
) -> tuple[Node, ...]:
    """Plain momentum, until the second moment rests on enough samples to divide by."""
    parameter, first, second = state
    parameter, grad = _decayed_either(parameter, grad, rate, weight_decay, decoupled)
    first, second = _moved(first, grad, beta1), _moved(second, grad * grad, beta2)
    warmth, most = _warmth(beta2, steps), 2 / (1 - beta2) - 1
    samples = most - 2 * _wide(steps) * (1 - warmth) / warmth
    trust = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
    scale = where(samples > 5, SQRT(trust * warmth) / (SQRT(second) + eps), 1)
    return parameter - first * (rate / _warmth(beta1, steps)) * scale, first, second


@for_a_group
def adan(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node,
    beta1: Node,
    beta2: Node,
    beta3: Node,
    eps: Node,
    steps: Node,
) -> tuple[Node, ...]:
    """Adaptive Nesterov momentum (Xie et al., 2022)."""
    parameter, mean, square, trend, previous = state
    change = grad - previous
    ahead = grad + change * beta2
    mean, trend = _moved(mean, grad, beta1), _moved(trend, change, beta2)
    square = _moved(square, ahead * ahead, beta3)
    step = mean * (rate / _warmth(beta1, steps)) + trend * (rate * beta2 / _warmth(beta2, steps))
    step = step / (SQRT(square / _warmth(beta3, steps)) + eps)
    return (parameter - step) / (1 + rate * weight_decay), mean, square, trend, grad


@for_a_group
def rmsprop(
    state: list[Node],
    grad: Node,
    rate: Node,
    alpha: Node,
    eps: Node,
    weight_decay: Node | None = None,
    momentum: Node | None = None,
    *,
    centered: bool = False,
) -> tuple[Node, ...]:
    """After the mean square, the state has a velocity if there is momentum, then any mean."""
    parameter, square, *rest = state
    grad = _decayed(grad, parameter, weight_decay)
    spread = square = _moved(square, grad * grad, alpha)
    if centered:
        rest[-1] = _moved(rest[-1], grad, alpha)
        spread = square - rest[-1] * rest[-1]
    if momentum is None:
        return parameter - grad * rate / (SQRT(spread) + eps), square, *rest
    rest[0] = rest[0] * momentum + grad / (SQRT(spread) + eps)
    return parameter - rest[0] * rate, square, *rest


@for_a_group
def adagrad(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    rate_decay: Node,
    eps: Node,
    steps: Node,
) -> tuple[Node, ...]:
    parameter, squares = state
    grad = _decayed(grad, parameter, weight_decay)
    squares = squares + grad * grad
    rate = rate / (1 + (_wide(steps) - 1) * rate_decay)
    return parameter - grad * rate / (SQRT(squares) + eps), squares


@for_a_group
def adadelta(
    state: list[Node], grad: Node, rate: Node, weight_decay: Node | None, rho: Node, eps: Node
) -> tuple[Node, ...]:
    """The state has the mean squares of the gradients, then of the steps."""
    parameter, square, travel = state
    grad = _decayed(grad, parameter, weight_decay)
    square = _moved(square, grad * grad, rho)
    step = SQRT(travel + eps) / SQRT(square + eps) * grad
    return parameter - step * rate, square, _moved(travel, step * step, rho)


@for_a_group
def averaged_sgd(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node | None,
    decay: Node,
    power: Node,
    start: Node,
    steps: Node,
) -> tuple[Node, ...]:
    """The state has this step's rate, its share in the average, and the average."""
    parameter, pace, share, average = state
    parameter = parameter * (1 - decay * pace) - _decayed(grad, parameter, weight_decay) * pace
    average = where(share.eq(1), parameter, average + (parameter - average) * share)
    pace = rate / (1 + decay * rate * _wide(steps)) ** power
    return parameter, pace, 1 / MAXIMUM(_wide(steps) - start, 1), average


@for_a_group
def rprop(
    state: list[Node], grad: Node, shrink: Node, grow: Node, least: Node, most: Node
) -> tuple[Node, ...]:
    """Each element's step grows while its gradient keeps its sign."""
    parameter, previous, size = state
    agreement = grad * previous
    size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
    size, grad = MINIMUM(MAXIMUM(size, least), most), where(agreement < 0, 0, grad)
    return parameter - sign(grad) * size, grad, size


@for_a_group
def muon(
    state: list[Node],
    grad: Node,
    rate: Node,
    weight_decay: Node,
    momentum: Node,
    a: Node,
    b: Node,
    c: Node,
    eps: Node,
    *,
    nesterov: bool,
    iterations: int,
    matches_adam: bool,
) -> tuple[Node, ...]:
    """A matrix's momentum, made nearly orthogonal. `matches_adam` gives it the size of Adam's."""
    parameter, average = state
    average = _moved(average, grad, momentum)
    direction = _moved(average, grad, momentum) if nesterov else average
    rows, columns = map(as_node, grad.shape)
    gain = SQRT(MAXIMUM(rows, columns)) / 5 if matches_adam else SQRT(MAXIMUM(rows / columns, 1))
    step = orthogonalised(direction, a, b, c, eps, steps=iterations) * (rate * gain)
    return parameter * (1 - rate * weight_decay) - step, average


@composite
def count_step(steps: Node) -> tuple[Node]:
    return (steps + 1,)
