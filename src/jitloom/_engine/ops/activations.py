"""Activation functions."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import (
    ERF,
    EXP,
    EXPM1,
    LOG,
    LOG1P,
    MAXIMUM,
    TANH,
    as_node,
    sign,
    where,
)
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce, reshape
from jitloom._engine.ops.checks import axes_of, axis_of, check_channels
from jitloom._engine.ops.elementwise import as_float, clamp, like, rounded_once, unary_float
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.reductions import Axes
from jitloom._engine.ops.shapes import along, sum_to
from jitloom._engine.ops.traits import NO, OTHER, SAME, full_precision, saves


@saves(output=SAME)
@composite
def relu(x: Node) -> Node:
    return MAXIMUM(0, x)


@relu.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [where(out <= 0, 0, grad)]


@composite
def relu6(x: Node) -> Node:
    return hardtanh(x, as_node(0), as_node(6))


@composite
def leaky_relu(x: Node, slope: Node) -> Node:
    return where(x > 0, x, x * slope)


@saves(SAME)
@composite
def prelu(x: Node, slopes: Node) -> Node:
    """`leaky_relu` with one slope, or with one for each channel on axis 1."""
    if slopes.size == 1:
        return leaky_relu(x, reshape(slopes, ()))
    check_channels("prelu", x, slopes.size)
    return leaky_relu(x, along(reshape(slopes, [slopes.size]), 1, x.ndim))


@composite
def hardtanh(x: Node, low: Node, high: Node) -> Node:
    return clamp(x, low, high)


@hardtanh.gradient
def _(grad: Node, out: Node, x: Node, low: Node, high: Node) -> list[Node]:
    """Unlike `clamp`, it gives `x` no gradient on a bound."""
    is_low, is_high = out <= low, out >= high
    by_low, by_high = where(is_low, grad, 0), where(is_high & ~is_low, grad, 0)
    return [
        where(is_low | is_high, 0, grad),
        sum_to(by_low, low.shape),
        sum_to(by_high, high.shape),
    ]


@composite
@rounded_once
def elu(x: Node, alpha: Node) -> Node:
    return where(x > 0, x, EXPM1(where(x > 0, 0, x)) * alpha)


@composite
def scaled_elu(x: Node, alpha: Node, scale: Node, steepness: Node) -> Node:
    """SELU and CELU: `steepness` multiplies the negative inputs only."""
    y = as_float(x)
    return like(elu(where(y > 0, y, y * steepness), alpha) * scale, x)


@composite
def threshold(x: Node, limit: Node, value: Node) -> Node:
    return where(x <= limit, value.cast(x.dtype), x)


@composite
@rounded_once
def shrink(x: Node, radius: Node, *, soft: bool) -> Node:
    """Zero within `radius` of zero. Beyond it `x`, moved that much closer if `soft`."""
    return where(abs(x) <= radius, 0, x - sign(x) * radius if soft else x)


hard_sigmoid = unary_float("hard_sigmoid", lambda x: relu6(x + 3) / 6)
hard_swish = unary_float("hard_swish", lambda x: x * hard_sigmoid(x))
softsign = unary_float("softsign", lambda x: x / (abs(x) + 1))
tanh_shrink = saves(NO)(unary_float("tanh_shrink", lambda x: x - TANH(x)))
sigmoid = saves(output=SAME)(unary_float("sigmoid", lambda x: 1 / (1 + EXP(-x))))
silu = saves(SAME)(unary_float("silu", lambda x: x * sigmoid(x)))
log_sigmoid = unary_float("log_sigmoid", lambda x: where(x > 0, 0, x) - LOG1P(EXP(-abs(x))))


@sigmoid.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    out = as_float(out)
    return [grad * out * (1 - out)]


@log_sigmoid.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad * sigmoid(-as_float(x))]


@composite
def glu(x: Node, *, axis: int) -> Node:
    """The first half of an axis, times the sigmoid of the second."""
    axis = axis_of("glu", x, axis)
    if x.shape[axis] % 2 != 0:
        raise ShapeError(f"glu cannot halve axis {axis} of shape {list(x.shape)}.")
    half, working = x.shape[axis] // 2, as_float(x)
    return like(narrow(working, axis, 0, half) * sigmoid(narrow(working, axis, half, half)), x)


@saves(SAME)
@composite
def gelu(x: Node, *, approximate: bool) -> Node:
    y = as_float(x)
    if approximate:
        odd = TANH((y + y * y * y * 0.044715) * math.sqrt(2 / math.pi))
    else:
        odd = ERF(y * math.sqrt(0.5))
    return like(y * 0.5 * (1 + odd), x)


@saves(SAME)
@full_precision
@composite
def softplus(x: Node, beta: Node, threshold: Node) -> Node:
    working = as_float(x)
    is_linear = working * beta > threshold
    return like(
        where(is_linear, working, LOG1P(EXP(where(is_linear, 0, working * beta))) / beta), x
    )


mish = saves(SAME)(
    unary_float("mish", lambda x: x * TANH(softplus(x, as_node(1.0), as_node(20.0))))
)


def _shifted(who: str, x: Node, axes: Axes) -> tuple[Node, tuple[int, ...]]:
    """`x` less its maximum, so that no exponential overflows."""
    chosen, working = axes_of(who, x, axes), as_float(x)
    return working - detach(reduce("maximum", working, chosen, keepdims=True)), chosen


@saves(output=SAME)
@full_precision
@composite
def softmax(x: Node, *, axes: Axes) -> Node:
    shifted, chosen = _shifted("softmax", x, axes)
    weights = EXP(shifted)
    return like(weights * (1 / reduce("add", weights, chosen, keepdims=True)), x)


@softmax.gradient
def _(grad: Node, out: Node, x: Node, *, axes: Axes) -> list[Node]:
    grad, out = as_float(grad), as_float(out)
    return [out * (grad - reduce("add", grad * out, axes_of("softmax", x, axes), keepdims=True))]


@saves(output=SAME)
@full_precision
@composite
def log_softmax(x: Node, *, axes: Axes) -> Node:
    shifted, chosen = _shifted("log_softmax", x, axes)
    return like(shifted - LOG(reduce("add", EXP(shifted), chosen, keepdims=True)), x)


@log_softmax.gradient
def _(grad: Node, out: Node, x: Node, *, axes: Axes) -> list[Node]:
    grad, chosen = as_float(grad), axes_of("log_softmax", x, axes)
    return [grad - EXP(as_float(out)) * reduce("add", grad, chosen, keepdims=True)]


@saves(OTHER, output=OTHER)
@full_precision
@composite
def logsumexp(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    chosen, working = axes_of("logsumexp", x, axes), as_float(x)
    greatest = detach(reduce("maximum", working, chosen, keepdims=True))
    shift = where(abs(greatest) < math.inf, greatest, 0)
    total = reduce("add", EXP(working - shift), chosen, keepdims=keepdims)
    return like(LOG(total) + reshape(shift, total.shape), x)
