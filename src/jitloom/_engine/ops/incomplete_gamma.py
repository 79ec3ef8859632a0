"""The gamma distribution's cumulative probabilities and draws, whose loops depend on the data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import EXP, LOG, broadcast_shapes, where
from jitloom._engine.ops.gamma import lgamma
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.routine import Routine
from jitloom._engine.ops.shapes import sum_to

_PRECISION = 1e-15
_LARGE = 1e4
"""The loops take about sqrt(a) rounds, so from this shape on an asymptotic expansion is used."""
_TEMME = (
    (
        -1 / 3,
        1 / 12,
        -2 / 135,
        1 / 864,
        1 / 2835,
        -139 / 777600,
        1 / 25515,
        -571 / 261273600,
        -281 / 151559100,
        163879 / 197522841600,
        -5221 / 29554024500,
    ),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860, -1 / 2488320, -2743 / 151559100),
    (25 / 6048, -139 / 51840, 1 / 1296),
)
"""The Taylor series in eta of that expansion's coefficient of each power of 1 / a."""
_lgamma = np.vectorize(math.lgamma, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _lower_series(a: NDArray[Any], x: NDArray[Any]) -> Any:
    term = total = 1 / a
    while (term > total * _PRECISION).any():
        a = a + 1
        term = term * x / a
        total = total + term
    return total


def _upper_fraction(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """Legendre's continued fraction, by Lentz's method."""
    b = x + 1 - a
    value = down = 1 / b
    up, step, is_open = np.full_like(b, math.inf), 0, np.ones(b.shape, bool)
    while is_open.any():
        step, b = step + 1, b + 2
        down, up = 1 / (b + step * (a - step) * down), b + step * (a - step) / up
        value = value * up * down
        is_open &= abs(up * down - 1) > _PRECISION
    return value


def _log_front(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """The logarithm of `x` times the density."""
    return a * np.log(x) - x - _lgamma(a)


def _smaller_tail(a: NDArray[Any], x: NDArray[Any], is_lower: NDArray[Any]) -> NDArray[Any]:
    """The probability below `x` or above it, divided by `exp(_log_front(a, x))`."""
    tail = np.empty(a.shape)
    tail[is_lower] = _lower_series(a[is_lower], x[is_lower])
    tail[~is_lower] = _upper_fraction(a[~is_lower], x[~is_lower])
    return tail


def _temme_tail(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """The probability beyond `x`, away from `a`, by Temme's uniform asymptotic expansion."""
    excess = np.clip((x - a) / a, -0.5, 0.5)  # any tail beyond underflows
    near = excess**2 * np.polyval(1 / np.arange(11, 1, -1), -excess)
    exponent = np.where(abs(excess) < 0.02, near, excess - np.log1p(excess))
    side = np.where(x < a, -1, 1)
    eta = side * np.sqrt(2 * exponent)
    series = sum(np.polyval(terms[::-1], eta) * (1 / a) ** k for k, terms in enumerate(_TEMME))
    correction = np.exp(-a * exponent) * series / np.sqrt(a) / math.sqrt(math.tau)
    return _erfc(np.sqrt(a * exponent)) / 2 + side * correction


def _inside(a: NDArray[Any], x: NDArray[Any]) -> tuple[Any, Any, Any]:
    """Where both are positive and finite; and both, with ones elsewhere."""
    broadcast_shapes("igamma", a.shape, x.shape)
    is_inside = (np.minimum(a, x) > 0) & (np.maximum(a, x) < math.inf)
    return is_inside, np.where(is_inside, a, 1), np.where(is_inside, x, 1)


def _tails(a: NDArray[Any], x: NDArray[Any]) -> tuple[Any, Any]:
    is_inside, shape, point = _inside(a, x)
    is_large = shape >= _LARGE
    is_lower = np.where(is_large, point < shape, point < shape + 1)
    tail, small = np.empty(shape.shape), (shape[~is_large], point[~is_large])
    tail[is_large] = _temme_tail(shape[is_large], point[is_large])
    tail[~is_large] = _smaller_tail(*small, is_lower[~is_large]) * np.exp(_log_front(*small))
    limit = np.where((np.minimum(a, x) >= 0) & (a != x), x > a, math.nan)
    lower, upper = np.where(is_lower, tail, 1 - tail), np.where(is_lower, 1 - tail, tail)
    return np.where(is_inside, lower, limit), np.where(is_inside, upper, 1 - limit)


def _drift(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """How fast `x` must grow with `a` to keep its probability."""
    is_inside, a, x = _inside(a, x)
    is_large, drift = a >= _LARGE, np.empty(a.shape)
    drift[is_large] = _asymptotic_drift(a[is_large], x[is_large])
    drift[~is_large] = _differenced_drift(a[~is_large], x[~is_large])
    return np.where(is_inside, drift, 0)


def _asymptotic_drift(a: NDArray[Any], x: NDArray[Any]) -> Any:
    ratio = x / a
    return np.where(ratio == 1, 1, ratio * np.log(ratio) / (ratio - 1)) + 1 / (6 * a)


def _differenced_drift(a: NDArray[Any], x: NDArray[Any]) -> Any:
    is_lower, step = x < a + 1, 1e-5 * np.minimum(a, np.sqrt(a))
    before, after = (
        _smaller_tail(near, x, is_lower) * np.exp(_log_front(near, x) - _log_front(a, x))
        for near in (a - step, a + step)
    )
    return np.where(is_lower, -x, x) * (after - before) / (2 * step)


_DRIFT = Routine("igamma for its first argument", _drift)


def _tails_rule(
    by_lower: Planar | None, by_upper: Planar | None, a: Planar, x: Planar, *known: Planar
) -> tuple[Planar, Planar]:
    grad = (0 if by_lower is None else by_lower.real) - (0 if by_upper is None else by_upper.real)
    shape, point = a.real.cast(FLOAT64), x.real.cast(FLOAT64)
    power = (shape - 1) * LOG(where(shape.eq(1) & point.eq(0), 1, point))
    by_x = where(point.eq(math.inf), 0, EXP(power - point - lgamma(shape))) * grad
    by_a = where(point.eq(0), 0, -by_x) * known[-1].real
    return Planar(sum_to(by_a, a.real.shape)), Planar(sum_to(by_x, x.real.shape))


TAILS = Routine("igamma", _tails, _tails_rule, lambda run, a, x, *tails: run(_DRIFT, a, x))
"""Of a shape `a` and a point `x`: the regularised lower and upper incomplete gamma functions."""


def _draw(a: NDArray[Any], *, stream: tuple[int, int], least: float) -> Any:
    generator = np.random.default_rng([number % (1 << 64) for number in stream])
    return np.maximum(generator.standard_gamma(a), least)


DRAW = Routine(
    "a gamma sample",
    _draw,
    lambda grad, a, drawn, drift: grad * drift,
    lambda run, a, drawn, **settings: run(_DRIFT, a, drawn),
)
"""Differentiable in the shape by implicit reparameterisation (Figurnov et al., 2018)."""
