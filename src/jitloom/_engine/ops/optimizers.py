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
from jitloom._engine.ops.reductions import mean
from jitloom._engine.ops.shapes import permute

State: TypeAlias = list[Node]
Update: TypeAlias = tuple[Node, ...]
"""The new state."""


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


def _ema(average: Node, sample: Node, beta: Node) -> Node:
    return average * beta + sample * (1 - beta)


def _wide(steps: Node) -> Node:
    return steps if steps.type.weak else steps.cast(FLOAT64)


def _bias_correction(beta: Node, steps: Node) -> Node:
    """The weight of the samples in a moving average that started at zero."""
    return 1 - beta ** _wide(steps)


@foreach
def sgd(
    state: State,
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    momentum: Node,
    dampening: Node | None,
    *,
    nesterov: bool,
) -> Update:
    """The state has a velocity only where there is momentum."""
    parameter, *velocities = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    step = grad if dampening is None else grad * (1 - dampening)
    if not velocities:
        return (parameter - (grad if nesterov else step) * lr,)
    velocity = velocities[0] * momentum + step
    return parameter - (grad + velocity * momentum if nesterov else velocity) * lr, velocity


class _AdamSettings(NamedTuple):
    """What Adam and its variants take after the gradient, in this order."""

    lr: Node
    weight_decay: Node | None
    beta1: Node
    beta2: Node
    eps: Node
    steps: Node

    def decay(self, parameter: Node, grad: Node, decoupled: bool) -> tuple[Node, Node]:
        if decoupled and self.weight_decay is not None:
            return parameter * (1 - self.lr * self.weight_decay), grad
        return parameter, _with_weight_decay(grad, parameter, self.weight_decay)

    def moments(self, first: Node, second: Node, grad: Node) -> tuple[Node, Node]:
        return _ema(first, grad, self.beta1), _ema(second, grad * grad, self.beta2)

    def correction(self, beta: Node) -> Node:
        return _bias_correction(beta, self.steps)


@foreach
def adam(state: State, grad: Node, *settings: Any, decoupled: bool, corrects_eps: bool) -> Update:
    """With `corrects_eps`, `eps` is added before the bias correction, and so is scaled by it.

    A fourth array in the state is AMSGrad's greatest second moment so far.
    """
    h = _AdamSettings(*settings)
    parameter, grad = h.decay(state[0], grad, decoupled)
    return _adam([parameter, *state[1:]], grad, h, corrects_eps)


def _adam(state: State, grad: Node, h: _AdamSettings, corrects_eps: bool) -> Update:
    parameter, first, second, *peaks = state
    first, second = h.moments(first, second, grad)
    peaks = [MAXIMUM(peak, second) for peak in peaks]
    correction = SQRT(h.correction(h.beta2))
    floor = h.eps if corrects_eps else h.eps * correction
    root = SQRT(peaks[0] if peaks else second)
    step = first * (h.lr * correction / h.correction(h.beta1)) / (root + floor)
    return parameter - step, first, second, *peaks


@foreach
def lazy_adam(state: State, grad: Node, lr: Node, *settings: Any) -> Update:
    """Adam without weight decay, for the elements that have a gradient. The rest stand still.

    The last setting is None, or a mask of the elements that were looked up, which also move.
    """
    if (looked_up := settings[-1]) is None:
        is_used = reduce("add", abs(grad), range(1, grad.ndim), keepdims=True).ne(0)
    else:
        is_used = looked_up | grad.ne(0)
    moved = _adam(state, grad, _AdamSettings(lr, None, *settings[:-1]), corrects_eps=True)
    return tuple(where(is_used, new, old) for new, old in zip(moved, state, strict=True))


@foreach
def adamax(state: State, grad: Node, *settings: Any) -> Update:
    (parameter, first, peak), h = state, _AdamSettings(*settings)
    grad = _with_weight_decay(grad, parameter, h.weight_decay)
    first, peak = _ema(first, grad, h.beta1), MAXIMUM(peak * h.beta2, abs(grad) + h.eps)
    return parameter - first * (h.lr / h.correction(h.beta1)) / peak, first, peak


@foreach
def nadam(state: State, grad: Node, *settings: Any, decoupled: bool) -> Update:
    """The state has the product of the momenta so far, and then the two moments."""
    parameter, product, first, second = state
    *shared, momentum_decay, steps = settings
    h = _AdamSettings._make([*shared, steps])
    parameter, grad = h.decay(parameter, grad, decoupled)
    first, second = h.moments(first, second, grad)
    now, then = (h.beta1 * (1 - 0.96 ** ((_wide(steps) + n) * momentum_decay) / 2) for n in (0, 1))
    product = product * now
    ahead = grad * ((1 - now) / (1 - product)) + first * (then / (1 - product * then))
    step = ahead * h.lr / (SQRT(second / h.correction(h.beta2)) + h.eps)
    return parameter - step, product, first, second


@foreach
def radam(state: State, grad: Node, *settings: Any, decoupled: bool) -> Update:
    """Plain momentum, until the second moment rests on enough samples to divide by."""
    (parameter, first, second), h = state, _AdamSettings(*settings)
    parameter, grad = h.decay(parameter, grad, decoupled)
    first, second = h.moments(first, second, grad)
    correction, rho_inf = h.correction(h.beta2), 2 / (1 - h.beta2) - 1
    rho = rho_inf - 2 * _wide(h.steps) * (1 - correction) / correction
    rectifier = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
    scale = where(rho > 5, SQRT(rectifier * correction) / (SQRT(second) + h.eps), 1)
    return parameter - first * (h.lr / h.correction(h.beta1)) * scale, first, second


@foreach
def adan(
    state: State,
    grad: Node,
    lr: Node,
    weight_decay: Node,
    beta1: Node,
    beta2: Node,
    beta3: Node,
    eps: Node,
    steps: Node,
) -> Update:
    """Adaptive Nesterov momentum (Xie et al., 2022)."""
    parameter, mean, square, trend, previous = state
    change = grad - previous
    ahead = grad + change * beta2
    mean, trend = _ema(mean, grad, beta1), _ema(trend, change, beta2)
    square = _ema(square, ahead * ahead, beta3)
    step = mean * (lr / _bias_correction(beta1, steps))
    step = step + trend * (lr * beta2 / _bias_correction(beta2, steps))
    step = step / (SQRT(square / _bias_correction(beta3, steps)) + eps)
    return (parameter - step) / (1 + lr * weight_decay), mean, square, trend, grad


@foreach
def rmsprop(
    state: State,
    grad: Node,
    lr: Node,
    alpha: Node,
    eps: Node,
    weight_decay: Node | None = None,
    momentum: Node | None = None,
    *,
    centered: bool = False,
) -> Update:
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
    state: State,
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    lr_decay: Node,
    eps: Node,
    steps: Node,
) -> Update:
    parameter, squares = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    squares = squares + grad * grad
    lr = lr / (1 + (_wide(steps) - 1) * lr_decay)
    # An element without a gradient stands still, as in a sparse update, even if `eps` is 0.
    return parameter - grad * lr / where(grad.eq(0), 1, SQRT(squares) + eps), squares


@foreach
def adadelta(
    state: State, grad: Node, lr: Node, weight_decay: Node | None, rho: Node, eps: Node
) -> Update:
    """The state has the mean squares of the gradients, then of the steps."""
    parameter, square, acc_delta = state
    grad = _with_weight_decay(grad, parameter, weight_decay)
    square = _ema(square, grad * grad, rho)
    step = SQRT(acc_delta + eps) / SQRT(square + eps) * grad
    return parameter - step * lr, square, _ema(acc_delta, step * step, rho)


@foreach
def averaged_sgd(
    state: State,
    grad: Node,
    lr: Node,
    weight_decay: Node | None,
    decay: Node,
    power: Node,
    start: Node,
    steps: Node,
) -> Update:
    """The state has this step's learning rate, its share in the average, and the average."""
    parameter, eta, share, average = state
    decayed = parameter * (1 - decay * eta)
    parameter = decayed - _with_weight_decay(grad, parameter, weight_decay) * eta
    average = where(share.eq(1), parameter, average + (parameter - average) * share)
    eta = lr / (1 + decay * lr * _wide(steps)) ** power
    return parameter, eta, 1 / MAXIMUM(_wide(steps) - start, 1), average


@foreach
def rprop(state: State, grad: Node, shrink: Node, grow: Node, least: Node, most: Node) -> Update:
    """Each element's step grows while its gradient keeps its sign."""
    parameter, previous, size = state
    agreement = grad * previous
    size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
    size, grad = MINIMUM(MAXIMUM(size, least), most), where(agreement < 0, 0, grad)
    return parameter - sign(grad) * size, grad, size


def _root_mean_square(x: Node) -> Node:
    return SQRT(mean(x * x, axes=None, keepdims=False))


@foreach
def adafactor(
    state: State,
    grad: Node,
    lr: Node,
    weight_decay: Node,
    beta2_decay: Node,
    eps: Node,
    least_scale: Node,
    threshold: Node,
    steps: Node,
) -> Update:
    """Shazeer and Stern's (2018). A matrix keeps the second moments of its rows and columns."""
    parameter, *moments = state
    count, squares = _wide(steps), grad * grad
    rate = MINIMUM(1 / SQRT(count), lr).cast(grad.dtype)
    beta = (1 - count**beta2_decay).cast(grad.dtype)
    if grad.ndim > 1:
        rows = _ema(moments[0], mean(squares, axes=(-1,), keepdims=True), beta)
        columns = _ema(moments[1], mean(squares, axes=(-2,), keepdims=True), beta)
        moments = [rows, columns]
        second = rows * columns / MAXIMUM(mean(rows, axes=(-2,), keepdims=True), eps)
    else:
        moments = [second := _ema(moments[0], squares, beta)]
    direction = grad / SQRT(MAXIMUM(second, eps * eps))
    rate = rate * MAXIMUM(_root_mean_square(parameter), least_scale)
    rate = rate / MAXIMUM(_root_mean_square(direction) / threshold, 1)
    return parameter * (1 - lr * weight_decay) - direction * rate, *moments


@foreach
def muon(
    state: State,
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
) -> Update:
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

    It has, oldest first, each step's change in gradient y, its displacement s, and 1 / (y . s).
    """
    direction, alphas = -grad, []
    for y, s, rho in reversed(history):
        alphas.append(s @ direction * rho)
        direction -= alphas[-1] * y
    direction *= scale
    for y, s, rho in history:
        direction += (alphas.pop() - y @ direction * rho) * s
    return direction
