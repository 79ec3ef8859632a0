"""Bessel functions of orders 0 and 1, and Airy's function.

Each is a power series near 0, and Hankel's asymptotic expansion or a quadrature beyond. They work
in float64, since the terms of those that oscillate cancel, which leaves about ten digits.
"""

from __future__ import annotations

import math

import numpy as np

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import COS, EXP, LOG, OPS, SIN, SQRT, sign, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.elementwise import like
from jitloom._engine.ops.special import polynomial
from jitloom._engine.ops.traits import OTHER, saves

_SERIES_TERMS, _HANKEL_TERMS = 36, 24
_I_SERIES_TO, _J_SERIES_TO, _K_SERIES_TO = 18, 12.5, 2
_STEP, _STEPS = 0.3, 22
"""Of the trapezoidal rule, which then reaches float64's precision from `_K_SERIES_TO` on."""


def _series(x: Node, order: int, turn: int, *, weighs: bool = False) -> Node:
    """I for a `turn` of 1, and J for -1. With `weighs`, the companion series in K and Y."""
    terms = []
    for k in range(_SERIES_TERMS):
        harmonic = sum(1 / n for top in (k, k + order) for n in range(1, top + 1))
        weight = harmonic / 2 - np.euler_gamma if weighs else 1
        terms.append(weight * turn**k / (math.factorial(k) * math.factorial(k + order)))
    total = polynomial(terms[::-1], x * x / 4)
    return total * x / 2 if order else total


def _logarithmic_series(x: Node, order: int, turn: int) -> Node:
    return _series(x, order, turn) * LOG(x / 2) - _series(x, order, turn, weighs=True)


def _hankel_terms(order: float) -> list[float]:
    """The coefficient of each power of 1 / x, from the lowest."""
    terms = [1.0]
    for k in range(1, _HANKEL_TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _far_j_and_y(x: Node, order: float) -> tuple[Node, Node]:
    terms, inverse_square = _hankel_terms(order), -1 / (x * x)
    even, odd = (polynomial(terms[n::2][::-1], inverse_square) for n in (0, 1))
    phase, size = x - (order / 2 + 0.25) * math.pi, SQRT(2 / math.pi / x)
    cosine, sine = COS(phase) * size, SIN(phase) * size
    return even * cosine - odd / x * sine, even * sine + odd / x * cosine


def _far_scaled_k(x: Node, order: float) -> Node:
    """The integral of exp(x - x cosh t) cosh(order t), with x cosh t - x as the square of `s`."""
    total = 0.5 / SQRT(2 * x)
    for s in (step * _STEP for step in range(1, _STEPS)):
        height = math.exp(-s * s) / SQRT(2 * x + s * s)
        if order == 1:
            height = height * (1 + s * s / x)
        elif order:
            height = height * OPS["cosh"](2 * order * OPS["asinh"](s / SQRT(2 * x)))
        total = total + height
    return total * (2 * _STEP)


@saves(OTHER, output=OTHER)
@composite
def bessel_i(x: Node, *, order: int, scaled: bool) -> Node:
    """The modified function of the first kind; if `scaled`, times `exp(-abs(x))`."""
    size = abs(x.cast(FLOAT64))
    near = _series(size, order, 1)
    far = polynomial(_hankel_terms(order)[::-1], -1 / size) / SQRT(math.tau * size)
    near, far = (near * EXP(-size), far) if scaled else (near, far * EXP(size))
    result = where(size < _I_SERIES_TO, near, far)
    return like(where(x < 0, -result, result) if order else result, x)


@bessel_i.gradient
def _(grad: Node, out: Node, x: Node, *, order: int, scaled: bool) -> list[Node]:
    wide = x.cast(FLOAT64)
    own, slope = (bessel_i(wide, order=n, scaled=scaled) for n in (order, 1 - order))
    if order:
        slope = where(x.eq(0), 0.5, slope - own / where(x.eq(0), 1, wide))
    return [grad * (slope - sign(wide) * own if scaled else slope)]


@composite
def bessel_k(x: Node, *, order: int, scaled: bool) -> Node:
    """The modified function of the second kind; if `scaled`, times `exp(x)`."""
    wide = x.cast(FLOAT64)
    series, far = _logarithmic_series(wide, order, 1), _far_scaled_k(wide, order)
    near = 1 / wide + series if order else -series
    near, far = (near * EXP(wide), far) if scaled else (near, far * EXP(-wide))
    return like(where(x.eq(0), math.inf, where(wide < _K_SERIES_TO, near, far)), x)


@composite
def bessel_j(x: Node, *, order: int) -> Node:
    size = abs(x.cast(FLOAT64))
    result = where(size < _J_SERIES_TO, _series(size, order, -1), _far_j_and_y(size, order)[0])
    return like(where(x < 0, -result, result) if order else result, x)


@composite
def bessel_y(x: Node, *, order: int) -> Node:
    wide = x.cast(FLOAT64)
    series = _logarithmic_series(wide, order, -1)
    near = (series - 1 / wide if order else series) * (2 / math.pi)
    result = where(wide < _J_SERIES_TO, near, _far_j_and_y(wide, order)[1])
    return like(where(x.eq(0), -math.inf, result), x)


@composite
def spherical_bessel_j0(x: Node) -> Node:
    wide = x.cast(FLOAT64)
    return like(where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, SIN(wide) / wide)), x)


@composite
def airy_ai(x: Node) -> Node:
    """Away from 0, by the Bessel functions of order 1/3."""
    wide = x.cast(FLOAT64)
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
    for n in range(3, 3 * _SERIES_TERMS, 3):
        even.append(even[-1] / (n * (n - 1)))
        odd.append(odd[-1] / (n * (n + 1)))
    cube, root = wide * wide * wide, SQRT(abs(wide))
    near = polynomial(even[::-1], cube) + wide * polynomial(odd[::-1], cube)
    phase = abs(wide) * root * (2 / 3)
    decaying = _far_scaled_k(phase, 1 / 3) * EXP(-phase) * root / (math.pi * math.sqrt(3))
    j, y = _far_j_and_y(phase, 1 / 3)
    far = where(x > 0, decaying, (j - y / math.sqrt(3)) * root / 2)
    return like(where(phase < where(x > 0, _K_SERIES_TO, _J_SERIES_TO), near, far), x)
