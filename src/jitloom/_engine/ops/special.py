"""Special functions: erfinv, erfc, the normal distribution's, the gamma family, and polynomials.

The erfc family keeps its digits in the tails, where `1 - erf` has none. `lgamma` and `polygamma`
are asymptotic series, entered far enough out by the recurrence and reflected for negative
arguments, in float64, since the terms cancel near their zeros. The incomplete gamma functions,
gamma samples, zeta and the orthogonal polynomials are host ops, since their loops depend on data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64
from jitloom._engine.ir.elementwise import (
    COS,
    ERF,
    EXP,
    FLOOR,
    LOG,
    LOG1P,
    MAXIMUM,
    MINIMUM,
    RINT,
    SIN,
    SQRT,
    broadcast_shapes,
    sign,
    where,
)
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.elementwise import as_float, integer_power, like
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.shapes import sum_to
from jitloom._engine.ops.traits import NO, OTHER, saves

# From M. Giles, "Approximating the erfinv function" (2010): highest power first.
_ERFINV_CENTRE = (
    2.81022636e-08,
    3.43273939e-07,
    -3.5233877e-06,
    -4.39150654e-06,
    0.00021858087,
    -0.00125372503,
    -0.00417768164,
    0.246640727,
    1.50140941,
)
_ERFINV_TAIL = (
    -0.000200214257,
    0.000100950558,
    0.00134934322,
    -0.00367342844,
    0.00573950773,
    -0.0076224613,
    0.00943887047,
    1.00167406,
    2.83297682,
)
_ROOT_PI, _ROOT_TAU, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(math.tau), math.sqrt(0.5)


def polynomial(coefficients: Sequence[float], x: Node) -> Node:
    """The highest power comes first."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


@composite
def erfinv(x: Node) -> Node:
    working = as_float(x)
    w = -LOG((1 - working) * (1 + working))
    centre, tail = polynomial(_ERFINV_CENTRE, w - 2.5), polynomial(_ERFINV_TAIL, SQRT(w) - 3)
    y = where(w < 5, centre, tail) * working
    if working.dtype is FLOAT64:
        # The polynomials end where float32 does; beyond, start from the asymptote.
        y = where(w < 16, y, sign(working) * SQRT(w - LOG((w - 1) * (math.pi / 4)) / 2))
        for _ in range(2):  # Halley's method
            step = (ERF(y) - working) * EXP(y * y) * (_ROOT_PI / 2)
            y = y - step / (1 + y * step)
    return like(where(abs(working).eq(1), working * math.inf, y), x)


@erfinv.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    out = as_float(out)
    return [grad * EXP(out * out) * (_ROOT_PI / 2)]


_TAIL, _FRACTION_TERMS = 2.5, 36


@saves(OTHER, output=OTHER)
@composite
def erfcx(x: Node) -> Node:
    """exp(x * x) * erfc(x); in the tail by Laplace's continued fraction."""
    wide = x.cast(FLOAT64)
    near, far = MINIMUM(wide, _TAIL), MAXIMUM(wide, _TAIL)
    fraction = far
    for level in range(_FRACTION_TERMS, 0, -1):
        fraction = far + level / 2 / fraction
    direct = EXP(near * near) * (1 - ERF(near))
    return like(where(wide < _TAIL, direct, 1 / (fraction * _ROOT_PI)), x)


@erfcx.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    wide = x.cast(FLOAT64)
    return [grad * 2 * (wide * erfcx(wide) - 1 / _ROOT_PI)]


def _log_tail(x: Node) -> Node:
    """The logarithm of the probability beyond `abs(x)`."""
    return LOG(erfcx(abs(x) * _ROOT_HALF) / 2) - x * x / 2


@saves(NO)
@composite
def ndtr(x: Node) -> Node:
    tail = EXP(_log_tail(x.cast(FLOAT64)))
    return like(where(x < 0, tail, 1 - tail), x)


@ndtr.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    working = as_float(x)
    return [grad * EXP(working * working * -0.5) / _ROOT_TAU]


@saves(OTHER, output=OTHER)
@composite
def log_ndtr(x: Node) -> Node:
    tail = _log_tail(x.cast(FLOAT64))
    return like(where(x < 0, tail, LOG1P(-EXP(tail))), x)


def _mills_ratio(x: Node) -> Node:
    """The probability below `x`, over the density there."""
    return erfcx(x * -_ROOT_HALF) * (_ROOT_TAU / 2)


@log_ndtr.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / _mills_ratio(x.cast(FLOAT64))]


@saves(output=OTHER)
@composite
def ndtri(p: Node) -> Node:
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


@ndtri.gradient
def _(grad: Node, out: Node, p: Node) -> list[Node]:
    out = as_float(out)
    return [grad * EXP(out * out / 2) * _ROOT_TAU]


@composite
def erfc(x: Node) -> Node:
    """`1 - erf` would have no digits left in the tail."""
    wide = x.cast(FLOAT64)
    tail = EXP(-wide * wide) * erfcx(abs(wide))
    return like(where(wide < 0, 2 - tail, tail).cast(as_float(x).dtype), x)


@erfc.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    working = as_float(x)
    return [grad * EXP(-working * working) * (-2 / _ROOT_PI)]


_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The numbers B(2), B(4) and so on."""
_ASYMPTOTIC_FROM = 10


def _rounded(result: Node, x: Node) -> Node:
    return result.cast(x.dtype if x.dtype.is_float else FLOAT32)


def _reduced_angle(x: Node) -> Node:
    """pi * x modulo pi, reduced first so that no digits are lost."""
    return (x - RINT(x)) * math.pi


@composite
def lgamma(x: Node) -> Node:
    wide = x.cast(FLOAT64)
    size = abs(wide)
    rising = size
    for step in range(1, _ASYMPTOTIC_FROM):
        rising = rising * (size + step)
    far = where(size < _ASYMPTOTIC_FROM, size + _ASYMPTOTIC_FROM, size)
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    stirling = (far - 0.5) * LOG(far) - far + polynomial(terms[::-1], 1 / (far * far)) / far
    positive = stirling + math.log(math.tau) / 2 - LOG(where(size < _ASYMPTOTIC_FROM, rising, 1))
    negative = math.log(math.pi) - LOG(size) - LOG(abs(SIN(_reduced_angle(wide)))) - positive
    result = where(wide < 0, negative, where(wide.eq(1) | wide.eq(2), 0, positive))
    return _rounded(where(size.eq(math.inf), size, result), x)


@lgamma.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad * polygamma(x, order=0)]


@composite
def multigammaln(x: Node, *, dimensions: int) -> Node:
    if dimensions < 1:
        raise ValueError(f"multigammaln needs p of at least 1, but got {dimensions}.")
    wide = x.cast(FLOAT64)
    total = lgamma(wide) + dimensions * (dimensions - 1) / 4 * math.log(math.pi)
    for n in range(1, dimensions):
        total = total + lgamma(wide - n / 2)
    return _rounded(total, x)


def _positive_polygamma(x: Node, order: int) -> Node:
    shift, factorial = _ASYMPTOTIC_FROM + order, math.factorial
    near = integer_power(x, exponent=-order - 1)
    for step in range(1, shift):
        near = near + integer_power(x + step, exponent=-order - 1)
    far = x + shift
    terms = [
        b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)
    ]
    tail = (polynomial(terms[::-1], 1 / (far * far)) / far + factorial(order) / 2) / far
    if order == 0:
        return LOG(far) - tail - near
    leading = (tail + float(factorial(order - 1))) * integer_power(far, exponent=-order)
    size = leading + near * float(factorial(order))
    return size if order % 2 else -size


def _cotangent_derivative(x: Node, order: int) -> Node:
    """Of pi * cot(pi * x). Each is a polynomial in the cotangent."""
    powers = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        powers = powers.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    angle = _reduced_angle(x)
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


_PRECISION = 1e-15
_LARGE = 1e4
"""The loops take about sqrt(a) iterations, so larger shapes use an asymptotic expansion."""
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


def _log_prefactor(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """The logarithm of `x` times the density."""
    return a * np.log(x) - x - _lgamma(a)


def _smaller_tail(a: NDArray[Any], x: NDArray[Any], is_lower: NDArray[Any]) -> NDArray[Any]:
    """The probability below `x` or above it, divided by `exp(_log_prefactor(a, x))`."""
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
    tail[~is_large] = _smaller_tail(*small, is_lower[~is_large]) * np.exp(_log_prefactor(*small))
    limit = np.where((np.minimum(a, x) >= 0) & (a != x), x > a, math.nan)
    lower, upper = np.where(is_lower, tail, 1 - tail), np.where(is_lower, 1 - tail, tail)
    return np.where(is_inside, lower, limit), np.where(is_inside, upper, 1 - limit)


def _dx_da(a: NDArray[Any], x: NDArray[Any]) -> Any:
    """How fast `x` must grow with `a` to keep its probability."""
    is_inside, a, x = _inside(a, x)
    is_large, dx_da = a >= _LARGE, np.empty(a.shape)
    dx_da[is_large] = _asymptotic_dx_da(a[is_large], x[is_large])
    dx_da[~is_large] = _differenced_dx_da(a[~is_large], x[~is_large])
    return np.where(is_inside, dx_da, 0)


def _asymptotic_dx_da(a: NDArray[Any], x: NDArray[Any]) -> Any:
    ratio = x / a
    return np.where(ratio == 1, 1, ratio * np.log(ratio) / (ratio - 1)) + 1 / (6 * a)


def _differenced_dx_da(a: NDArray[Any], x: NDArray[Any]) -> Any:
    is_lower, step = x < a + 1, 1e-5 * np.minimum(a, np.sqrt(a))
    before, after = (
        _smaller_tail(near, x, is_lower) * np.exp(_log_prefactor(near, x) - _log_prefactor(a, x))
        for near in (a - step, a + step)
    )
    return np.where(is_lower, -x, x) * (after - before) / (2 * step)


_DX_DA = HostOp("igamma for its first argument", _dx_da)


def _tails_rule(
    by_lower: Planar | None, by_upper: Planar | None, a: Planar, x: Planar, *known: Planar
) -> tuple[Planar, Planar]:
    grad = (0 if by_lower is None else by_lower.real) - (0 if by_upper is None else by_upper.real)
    shape, point = a.real.cast(FLOAT64), x.real.cast(FLOAT64)
    power = (shape - 1) * LOG(where(shape.eq(1) & point.eq(0), 1, point))
    by_x = where(point.eq(math.inf), 0, EXP(power - point - lgamma(shape))) * grad
    by_a = where(point.eq(0), 0, -by_x) * known[-1].real
    return Planar(sum_to(by_a, a.real.shape)), Planar(sum_to(by_x, x.real.shape))


IGAMMA = HostOp("igamma", _tails, _tails_rule, lambda run, a, x, *tails: run(_DX_DA, a, x))
"""Of a shape `a` and a point `x`: the regularised lower and upper incomplete gamma functions."""


def _draw(a: NDArray[Any], *, stream: tuple[int, int], least: float) -> Any:
    generator = np.random.default_rng([number % (1 << 64) for number in stream])
    return np.maximum(generator.standard_gamma(a), least)


STANDARD_GAMMA = HostOp(
    "a gamma sample",
    _draw,
    lambda grad, a, drawn, dx_da: grad * dx_da,
    lambda run, a, drawn, **settings: run(_DX_DA, a, drawn),
)
"""Differentiable in the shape by implicit reparameterisation (Figurnov et al., 2018)."""


def _hurwitz_sum(s: NDArray[Any], q: NDArray[Any]) -> Any:
    """The first terms one by one, and the rest by the Euler-Maclaurin formula."""
    total = np.zeros(np.broadcast_shapes(s.shape, q.shape), s.dtype)
    for _ in range(2 * _ASYMPTOTIC_FROM):
        total, q = total + q**-s, q + 1
    while (is_near := (q < _ASYMPTOTIC_FROM) & (q + 1 > q)).any():
        total, q = total + np.where(is_near, q**-s, 0), q + is_near
    total, term = total + q ** (1 - s) / (s - 1) + q**-s / 2, s * q ** (-s - 1)
    for k, number in enumerate(_BERNOULLI, 1):
        total = total + term * number / math.factorial(2 * k)
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (q * q)
    return total


def _zeta(s: NDArray[Any], q: NDArray[Any]) -> Any:
    broadcast_shapes("zeta", s.shape, q.shape)
    is_pole = (s == 1) | ((s > 1) & (q <= 0) & (q == np.floor(q)))
    total = _hurwitz_sum(s, np.where(q == np.floor(q), abs(q), q))
    return np.where(is_pole, math.inf, np.where(s > 1, total, math.nan))


def _zeta_slope(s: NDArray[Any], q: NDArray[Any]) -> Any:
    """The derivative in `s`, by a complex step."""
    slope = _hurwitz_sum(s + 1e-30j, abs(q)).imag * 1e30
    return np.where((s > 1) & (q > 0), slope, math.nan)


def _zeta_rule(
    grad: Planar, s: Planar, q: Planar, out: Planar, following: Planar, slope: Planar
) -> tuple[Planar, Planar]:
    by_s, by_q = (grad * slope).real, -(grad * s * following).real
    return Planar(sum_to(by_s, s.real.shape)), Planar(sum_to(by_q, q.real.shape))


def _zeta_residuals(run: Callable[..., Any], s: Any, q: Any, out: Any) -> tuple[Any, ...]:
    return *run(ZETA, s + 1, q), *run(_ZETA_SLOPE, s, q)


_ZETA_SLOPE = HostOp("zeta for its first argument", _zeta_slope)
ZETA = HostOp("zeta", _zeta, _zeta_rule, _zeta_residuals)
"""Hurwitz's: the sum of `(q + k) ** -s` over k from 0."""


def _chebyshev_step(x: Any, k: int, last: Any, before: Any) -> Any:
    return 2 * x * last - before


RECURRENCES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev_step),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _chebyshev_step),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _chebyshev_step),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _chebyshev_step),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1 - x,
        lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
    ),
}
"""Each family's polynomial of degree 1; and that of degree k + 1, from those of k and k - 1."""


def _orthogonal_polynomial(x: NDArray[Any], n: NDArray[Any], *, family: str) -> Any:
    shape, (first, step) = broadcast_shapes(family, x.shape, n.shape), RECURRENCES[family]
    degrees, last, before = np.where(abs(n) < 2.0**63, np.trunc(n), -1), first(x), 1
    result = np.broadcast_to(np.where(degrees == 0, 1.0, 0.0), shape)
    for k in range(1, int(degrees.max(initial=0)) + 1):
        result = np.where(degrees == k, last, result)
        last, before = step(x, k, last, before), last
    return result


ORTHOGONAL_POLYNOMIAL = HostOp("a polynomial", _orthogonal_polynomial)
"""Of points and degrees. A negative degree gives 0."""
