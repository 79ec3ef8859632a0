"""Optimiser updates, gradient clipping and unscaling, and the host side of L-BFGS.

An update is written for one parameter, and `foreach` records it once for a whole group. The strong
Wolfe line search and the two-loop recursion are Nocedal and Wright's section 3.5 and algorithm 7.4.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import ADD, AND, MAXIMUM, MINIMUM, SQRT, as_node, sign, where
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ops.elementwise import as_float
from jitloom._engine.ops.products import matmul
from jitloom._engine.ops.shapes import permute


def foreach(rule: Callable[..., tuple[Node, ...]]) -> Composite[..., tuple[Node, ...]]:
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


def _with_weight_decay(grad: Node, parameter: Node, weight_decay: Node | None) -> Node:
    return grad if weight_decay is None else grad + parameter * weight_decay


def _apply_weight_decay(
    parameter: Node, grad: Node, lr: Node, weight_decay: Node | None, decoupled: bool
) -> tuple[Node, Node]:
    if decoupled and weight_decay is not None:
        return parameter * (1 - lr * weight_decay), grad
    return parameter, _with_weight_decay(grad, parameter, weight_decay)


def _ema(average: Node, sample: Node, beta: Node) -> Node:
    return average * beta + sample * (1 - beta)


def _wide(steps: Node) -> Node:
    return steps if steps.type.weak else steps.cast(FLOAT64)


def _bias_correction(beta: Node, steps: Node) -> Node:
    """The weight of the samples in a moving average that started at zero."""
    return 1 - beta ** _wide(steps)


@foreach
def sgd(
    state: list[Node],
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    momentum: Node,
    dampening: Node | None,
    *,
    nesterov: bool,
) -> tuple[Node, ...]:
    """The state has a velocity only where there is momentum."""
    parameter, *velocities = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    step = grad if dampening is None else grad * (1 - dampening)
    if not velocities:
        return (parameter - (grad if nesterov else step) * lr,)
    velocity = velocities[0] * momentum + step
    return parameter - (grad + velocity * momentum if nesterov else velocity) * lr, velocity


@foreach
def adam(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    parameter, grad = _apply_weight_decay(state[0], grad, lr, weight_decay, decoupled)
    return _adam([parameter, *state[1:]], grad, lr, beta1, beta2, eps, steps, corrects_eps)


def _adam(
    state: list[Node],
    grad: Node,
    lr: Node,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
    corrects_eps: bool,
) -> tuple[Node, ...]:
    parameter, first, second, *peaks = state
    first, second = _ema(first, grad, beta1), _ema(second, grad * grad, beta2)
    peaks = [MAXIMUM(peak, second) for peak in peaks]
    correction = SQRT(_bias_correction(beta2, steps))
    floor = eps if corrects_eps else eps * correction
    root = SQRT(peaks[0] if peaks else second)
    step = first * (lr * correction / _bias_correction(beta1, steps)) / (root + floor)
    return parameter - step, first, second, *peaks


@foreach
def lazy_adam(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    moved = _adam(state, grad, lr, beta1, beta2, eps, steps, corrects_eps=True)
    return tuple(where(is_used, new, old) for new, old in zip(moved, state, strict=True))


@foreach
def adamax(
    state: list[Node],
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    beta1: Node,
    beta2: Node,
    eps: Node,
    steps: Node,
) -> tuple[Node, ...]:
    parameter, first, peak = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    first, peak = _ema(first, grad, beta1), MAXIMUM(peak * beta2, abs(grad) + eps)
    return parameter - first * (lr / _bias_correction(beta1, steps)) / peak, first, peak


@foreach
def nadam(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    parameter, grad = _apply_weight_decay(parameter, grad, lr, weight_decay, decoupled)
    first, second = _ema(first, grad, beta1), _ema(second, grad * grad, beta2)
    now, then = (beta1 * (1 - 0.96 ** ((_wide(steps) + n) * momentum_decay) / 2) for n in (0, 1))
    product = product * now
    ahead = grad * ((1 - now) / (1 - product)) + first * (then / (1 - product * then))
    step = ahead * lr / (SQRT(second / _bias_correction(beta2, steps)) + eps)
    return parameter - step, product, first, second


@foreach
def radam(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    parameter, grad = _apply_weight_decay(parameter, grad, lr, weight_decay, decoupled)
    first, second = _ema(first, grad, beta1), _ema(second, grad * grad, beta2)
    correction, most = _bias_correction(beta2, steps), 2 / (1 - beta2) - 1
    samples = most - 2 * _wide(steps) * (1 - correction) / correction
    rectifier = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
    scale = where(samples > 5, SQRT(rectifier * correction) / (SQRT(second) + eps), 1)
    return parameter - first * (lr / _bias_correction(beta1, steps)) * scale, first, second


@foreach
def adan(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    mean, trend = _ema(mean, grad, beta1), _ema(trend, change, beta2)
    square = _ema(square, ahead * ahead, beta3)
    step = mean * (lr / _bias_correction(beta1, steps)) + trend * (
        lr * beta2 / _bias_correction(beta2, steps)
    )
    step = step / (SQRT(square / _bias_correction(beta3, steps)) + eps)
    return (parameter - step) / (1 + lr * weight_decay), mean, square, trend, grad


@foreach
def rmsprop(
    state: list[Node],
    grad: Node,
    lr: Node,
    alpha: Node,
    eps: Node,
    weight_decay: Node | None = None,
    momentum: Node | None = None,
    *,
    centered: bool = False,
) -> tuple[Node, ...]:
    """After the mean square, the state has a velocity if there is momentum, then any mean."""
    parameter, square, *rest = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    variance = square = _ema(square, grad * grad, alpha)
    if centered:
        rest[-1] = _ema(rest[-1], grad, alpha)
        variance = square - rest[-1] * rest[-1]
    if momentum is None:
        return parameter - grad * lr / (SQRT(variance) + eps), square, *rest
    rest[0] = rest[0] * momentum + grad / (SQRT(variance) + eps)
    return parameter - rest[0] * lr, square, *rest


@foreach
def adagrad(
    state: list[Node],
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    lr_decay: Node,
    eps: Node,
    steps: Node,
) -> tuple[Node, ...]:
    parameter, squares = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    squares = squares + grad * grad
    lr = lr / (1 + (_wide(steps) - 1) * lr_decay)
    return parameter - grad * lr / (SQRT(squares) + eps), squares


@foreach
def adadelta(
    state: list[Node], grad: Node, lr: Node, weight_decay: Node | None, rho: Node, eps: Node
) -> tuple[Node, ...]:
    """The state has the mean squares of the gradients, then of the steps."""
    parameter, square, acc_delta = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    square = _ema(square, grad * grad, rho)
    step = SQRT(acc_delta + eps) / SQRT(square + eps) * grad
    return parameter - step * lr, square, _ema(acc_delta, step * step, rho)


@foreach
def averaged_sgd(
    state: list[Node],
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    decay: Node,
    power: Node,
    start: Node,
    steps: Node,
) -> tuple[Node, ...]:
    """The state has this step's learning rate, its share in the average, and the average."""
    parameter, eta, share, average = state
    parameter = (
        parameter * (1 - decay * eta) - _with_weight_decay(grad, parameter, weight_decay) * eta
    )
    average = where(share.eq(1), parameter, average + (parameter - average) * share)
    eta = lr / (1 + decay * lr * _wide(steps)) ** power
    return parameter, eta, 1 / MAXIMUM(_wide(steps) - start, 1), average


@foreach
def rprop(
    state: list[Node], grad: Node, shrink: Node, grow: Node, least: Node, most: Node
) -> tuple[Node, ...]:
    """Each element's step grows while its gradient keeps its sign."""
    parameter, previous, size = state
    agreement = grad * previous
    size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
    size, grad = MINIMUM(MAXIMUM(size, least), most), where(agreement < 0, 0, grad)
    return parameter - sign(grad) * size, grad, size


@foreach
def muon(
    state: list[Node],
    grad: Node,
    lr: Node,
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
    average = _ema(average, grad, momentum)
    direction = _ema(average, grad, momentum) if nesterov else average
    rows, columns = map(as_node, grad.shape)
    gain = SQRT(MAXIMUM(rows, columns)) / 5 if matches_adam else SQRT(MAXIMUM(rows / columns, 1))
    step = newton_schulz(direction, a, b, c, eps, steps=iterations) * (lr * gain)
    return parameter * (1 - lr * weight_decay) - step, average


@composite
def count_step(steps: Node) -> tuple[Node]:
    return (steps + 1,)


@composite
def newton_schulz(x: Node, a: Node, b: Node, c: Node, eps: Node, *, steps: int) -> Node:
    """Newton and Schulz's iteration, which maps each singular value s to a s + b s^3 + c s^5."""
    if x.shape[0] > x.shape[1]:
        wide = newton_schulz(permute(x, axes=(1, 0)), a, b, c, eps, steps=steps)
        return permute(wide, axes=(1, 0))
    x = x / MAXIMUM(SQRT(reduce("add", x * x, [0, 1])), eps.cast(x.dtype))
    for _ in range(steps):
        gram = matmul(x, permute(x, axes=(1, 0)))
        x = x * a + matmul(gram * b + matmul(gram, gram) * c, x)
    return x


@composite
def unscale(scale: Node, *grads: Node) -> tuple[Node, ...]:
    """Whether every gradient is finite, then each of them divided by `scale`."""
    finite = _reduce_all("and", AND, [abs(grad) < math.inf for grad in grads])
    return finite, *[(as_float(grad) * (1 / scale)).cast(grad.dtype) for grad in grads]


def norm_for(power: float) -> str:
    """The `norm` that `clip_by_norm` takes for this `power`."""
    return {2.0: "euclidean", math.inf: "maximum"}.get(power, "power")


@composite
def clip_by_norm(limit: Node, power: Node, *grads: Node, norm: str) -> tuple[Node, ...]:
    """The joint norm of `grads`, then each of them scaled so that it is at most `limit`."""
    sizes = [abs(as_float(grad)) for grad in grads if grad.size != 0] or [as_float(limit) * 0]
    if norm == "maximum":
        total = _reduce_all("maximum", MAXIMUM, sizes)
    elif norm == "euclidean":
        total = SQRT(_reduce_all("add", ADD, [size * size for size in sizes]))
    else:
        total = _reduce_all("add", ADD, [size**power for size in sizes]) ** (1 / power)
    return total, *clip_given_norm(limit, total, *grads)


@composite
def clip_given_norm(limit: Node, total: Node, *grads: Node) -> tuple[Node, ...]:
    """Each of `grads` scaled so that their joint norm, now `total`, is at most `limit`."""
    scale = MINIMUM(limit / (as_float(total) + 1e-6), 1)
    return tuple([(as_float(grad) * scale).cast(grad.dtype) for grad in grads])


def _reduce_all(op: str, join: Callable[[Node, Node], Node], arrays: list[Node]) -> Node:
    """Joined in pairs, so that the expression stays shallow for a thousand arrays."""
    parts = [reduce(op, x, range(x.ndim)) for x in arrays]
    while len(parts) > 1:
        parts = [*map(join, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return parts[0]


Vector: TypeAlias = NDArray[Any]

C1, C2, MIN_STEP = 1e-4, 0.9, 1e-9


class Point(NamedTuple):
    length: float
    loss: float
    slope: float
    grad: Vector


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """The minimum of the cubic through two points, kept from `low` to `high`."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
    square = bend * bend - a.slope * b.slope
    if not square >= 0 or not (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
        return (low + high) / 2
    found = b.length - (b.length - a.length) * (b.slope + math.sqrt(square) - bend) / divisor
    return min(max(found, low), high)


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, length: float, reach: float, budget: int
) -> Point:
    """Tries `length` and at most `budget` more. No element moves more than `reach` a unit."""

    def fails_armijo(point: Point) -> bool:
        return point.loss > start.loss + C1 * point.length * start.slope

    def meets_curvature(point: Point) -> bool:
        return abs(point.slope) <= -C2 * start.slope

    before, point, tries = start, probe(length), 0
    while tries < budget:  # lengthen, until a good step must lie between the last two
        if fails_armijo(point) or (tries > 1 and point.loss >= before.loss):
            break
        if meets_curvature(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.length + (point.length - before.length) / 100
        before, point = point, probe(_cubic_minimum(before, point, nearest, point.length * 10))
        tries += 1
    else:
        before = start

    best, other = (before, point) if before.loss <= point.loss else (point, before)
    was_near_an_end = False
    for _ in range(tries, budget):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < MIN_STEP:
            break
        length, margin = _cubic_minimum(best, other, low, high), (high - low) / 10
        is_near_an_end = min(high - length, length - low) < margin
        if is_near_an_end and (was_near_an_end or length in (low, high)):
            length, is_near_an_end = min(max(length, low + margin), high - margin), False
        was_near_an_end, point = is_near_an_end, probe(length)
        if fails_armijo(point) or point.loss >= best.loss:
            best, other = (best, point) if best.loss <= point.loss else (point, best)
        elif meets_curvature(point):
            return point
        else:
            best, other = point, best if point.slope * (other.length - best.length) >= 0 else other
    return best


def lbfgs_direction(
    grad: Vector, history: Sequence[tuple[Vector, Vector, float]], scale: float
) -> Vector:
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
