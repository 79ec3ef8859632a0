"""The tails of the error function and of the normal distribution, where `1 - erf` has no digits."""

from __future__ import annotations

import math

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import ERF, EXP, LOG, LOG1P, MAXIMUM, MINIMUM, SQRT, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.reductions import as_float, like

_ROOT_PI, _ROOT_TAU, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(math.tau), math.sqrt(0.5)
_TAIL, _DEPTH = 2.5, 36


@composite
def scaled_complement(x: Node) -> Node:
    """exp(x * x) * erfc(x); in the tail by Laplace's continued fraction."""
    wide = x.cast(FLOAT64)
    near, far = MINIMUM(wide, _TAIL), MAXIMUM(wide, _TAIL)
    fraction = far
    for level in range(_DEPTH, 0, -1):
        fraction = far + level / 2 / fraction
    direct = EXP(near * near) * (1 - ERF(near))
    return like(where(wide < _TAIL, direct, 1 / (fraction * _ROOT_PI)), x)


@scaled_complement.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    wide = x.cast(FLOAT64)
    return [grad * 2 * (wide * scaled_complement(wide) - 1 / _ROOT_PI)]


def _log_tail(x: Node) -> Node:
    """The logarithm of the probability beyond `abs(x)`."""
    return LOG(scaled_complement(abs(x) * _ROOT_HALF) / 2) - x * x / 2


@composite
def normal_cdf(x: Node) -> Node:
    tail = EXP(_log_tail(x.cast(FLOAT64)))
    return like(where(x < 0, tail, 1 - tail), x)


@normal_cdf.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    working = as_float(x)
    return [grad * EXP(working * working * -0.5) / _ROOT_TAU]


@composite
def log_normal_cdf(x: Node) -> Node:
    tail = _log_tail(x.cast(FLOAT64))
    return like(where(x < 0, tail, LOG1P(-EXP(tail))), x)


def _mills_ratio(x: Node) -> Node:
    """The probability below `x`, over the density there."""
    return scaled_complement(x * -_ROOT_HALF) * (_ROOT_TAU / 2)


@log_normal_cdf.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / _mills_ratio(x.cast(FLOAT64))]


@composite
def normal_quantile(p: Node) -> Node:
    """Newton's method on the logarithm, from Abramowitz and Stegun's estimate 26.2.22."""
    wide = p.cast(FLOAT64)
    target = LOG(MINIMUM(wide, 1 - wide))
    t = SQRT(target * -2)
    x = (t * 0.27061 + 2.30753) / ((t * 0.04481 + 0.99229) * t + 1) - t
    for _ in range(3):
        ratio = _mills_ratio(x)
        x = x - (LOG(ratio / _ROOT_TAU) - x * x / 2 - target) * ratio
    x = where(target.eq(-math.inf), target, where(wide.eq(0.5), 0, x))
    return like(where(wide > 0.5, -x, x), p)


@normal_quantile.gradient
def _(grad: Node, out: Node, p: Node) -> list[Node]:
    out = as_float(out)
    return [grad * EXP(out * out / 2) * _ROOT_TAU]
