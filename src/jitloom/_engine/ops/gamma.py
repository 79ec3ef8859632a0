"""The logarithm of the gamma function, and its derivatives.

Each is an asymptotic series, entered far enough out by the recurrence, and reflected for negative
arguments. All work in float64, since the terms cancel near the functions' zeros.
"""

from __future__ import annotations

import math

import numpy as np

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64
from jitloom._engine.ir.elementwise import COS, FLOOR, LOG, RINT, SIN, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.elementwise import small_power
from jitloom._engine.ops.transcendental import polynomial

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The numbers B(2), B(4) and so on."""
_FAR = 10


def _rounded(result: Node, x: Node) -> Node:
    return result.cast(x.dtype if x.dtype.is_float else FLOAT32)


def _half_turns(x: Node) -> Node:
    """pi * x, less the whole half turns, which would cost digits."""
    return (x - RINT(x)) * math.pi


@composite
def lgamma(x: Node) -> Node:
    wide = x.cast(FLOAT64)
    size = abs(wide)
    rising = size
    for step in range(1, _FAR):
        rising = rising * (size + step)
    far = where(size < _FAR, size + _FAR, size)
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    stirling = (far - 0.5) * LOG(far) - far + polynomial(terms[::-1], 1 / (far * far)) / far
    positive = stirling + math.log(math.tau) / 2 - LOG(where(size < _FAR, rising, 1))
    negative = math.log(math.pi) - LOG(size) - LOG(abs(SIN(_half_turns(wide)))) - positive
    result = where(wide < 0, negative, where(wide.eq(1) | wide.eq(2), 0, positive))
    return _rounded(where(size.eq(math.inf), size, result), x)


@lgamma.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad * polygamma(x, order=0)]


@composite
def multivariate_lgamma(x: Node, *, dimensions: int) -> Node:
    if dimensions < 1:
        raise ValueError(f"multigammaln needs p of at least 1, but got {dimensions}.")
    wide = x.cast(FLOAT64)
    total = lgamma(wide) + dimensions * (dimensions - 1) / 4 * math.log(math.pi)
    for n in range(1, dimensions):
        total = total + lgamma(wide - n / 2)
    return _rounded(total, x)


def _positive_polygamma(x: Node, order: int) -> Node:
    shift, factorial = _FAR + order, math.factorial
    near = small_power(x, exponent=-order - 1)
    for step in range(1, shift):
        near = near + small_power(x + step, exponent=-order - 1)
    far = x + shift
    terms = [
        b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)
    ]
    tail = (polynomial(terms[::-1], 1 / (far * far)) / far + factorial(order) / 2) / far
    if order == 0:
        return LOG(far) - tail - near
    leading = (tail + float(factorial(order - 1))) * small_power(far, exponent=-order)
    size = leading + near * float(factorial(order))
    return size if order % 2 else -size


def _cotangent_derivative(x: Node, order: int) -> Node:
    """Of pi * cot(pi * x). Each is a polynomial in the cotangent."""
    powers = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        powers = powers.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    angle = _half_turns(x)
    return polynomial(powers.coef[::-1].astype(float).tolist(), COS(angle) / SIN(angle))


@composite
def polygamma(x: Node, *, order: int) -> Node:
    """Derivative number `order + 1` of `lgamma`; order 0 is the digamma function."""
    if order < 0:
        raise ValueError(f"polygamma needs an order of at least 0, but got {order}.")
    wide = x.cast(FLOAT64)
    positive = _positive_polygamma(where(wide < 0, 1 - wide, wide), order)
    negative = positive * (-1) ** order - _cotangent_derivative(wide, order)
    at_pole = math.nan if order == 0 else math.inf * (-1) ** (order + 1)
    return _rounded(where(wide < 0, where(wide.eq(FLOOR(wide)), at_pole, negative), positive), x)


@polygamma.gradient
def _(grad: Node, out: Node, x: Node, *, order: int) -> list[Node]:
    return [grad * polygamma(x, order=order + 1)]
