"""Complex arithmetic and elementary functions. A complex array is two real ones: a + bi, c + di.

On a branch cut, the sign of a zero chooses the side, as in C.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

from jitloom._engine.ir import elementwise as ops
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.elementwise import copysign, hypot

Parts = tuple[Node, Node]
Function = Callable[[Node, Node], Parts]


def _holomorphic(derivative: Function) -> Callable[[Function], Composite[[Node, Node], Parts]]:
    """A composite whose gradient follows from its derivative, by the Cauchy-Riemann equations.

    So its formula may branch and take absolute values, whose own gradients would be wrong.
    """

    def declare(formula: Function) -> Composite[[Node, Node], Parts]:
        real, imag = (
            Composite(lambda a, b: formula(a, b)[0]),
            Composite(lambda a, b: formula(a, b)[1]),
        )

        @real.gradient
        def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
            p, q = derivative(a, b)
            return [grad * p, -grad * q]

        @imag.gradient
        def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
            p, q = derivative(a, b)
            return [grad * q, grad * p]

        return Composite(lambda a, b: (real(a, b), imag(a, b)), name=formula.__name__)

    return declare


def _rotated(name: str, function: Function) -> Composite[[Node, Node], Parts]:
    """-i f(iz), which turns a circular function into the hyperbolic one, and back."""

    def body(a: Node, b: Node) -> Parts:
        real, imag = function(-b, a)
        return imag, -real

    return Composite(body, name=name)


def choose(condition: Node, first: Parts, second: Parts) -> Parts:
    return ops.where(condition, first[0], second[0]), ops.where(condition, first[1], second[1])


def _is_infinite(*parts: Node) -> Node:
    return reduce(operator.or_, [abs(x).eq(math.inf) for x in parts])


def _times(size: Node, factor: Node) -> Node:
    """A zero `factor` wins over a `size` that has overflowed."""
    return ops.where(factor.eq(0) & _is_infinite(size), ops.sign(size), size) * factor


@composite
def multiply(a: Node, b: Node, c: Node, d: Node) -> Parts:
    return a * c - b * d, a * d + b * c


@composite
def divide(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """The divisor is scaled first, so that its squares neither overflow nor vanish."""
    scale = ops.MAXIMUM(abs(c), abs(d))
    c, d = ops.where(scale.eq(0), 1, c / scale), ops.where(scale.eq(0), 0, d / scale)
    divisor = (c * c + d * d) * scale
    return (a * c + b * d) / divisor, (b * c - a * d) / divisor


def _reciprocal(a: Node, b: Node) -> Parts:
    return divide(ops.as_node(1), ops.as_node(0), a, b)


@composite
def polar(radius: Node, angle: Node) -> Parts:
    return radius * ops.COS(angle), radius * ops.SIN(angle)


@composite
def exp(a: Node, b: Node) -> Parts:
    b = ops.where(a.eq(-math.inf), 0, b)  # whatever the angle, even NaN
    return ops.EXP(a) * ops.COS(b), _times(ops.EXP(a), ops.SIN(b))


@composite
def exp2(a: Node, b: Node) -> Parts:
    angle = b * math.log(2)
    return 2.0**a * ops.COS(angle), _times(2.0**a, ops.SIN(angle))


@_holomorphic(exp)
def expm1(a: Node, b: Node) -> Parts:
    half = ops.SIN(b / 2)
    return ops.EXPM1(a) * ops.COS(b) - 2 * half * half, exp(a, b)[1]


@composite
def log(a: Node, b: Node) -> Parts:
    return ops.LOG(hypot(a, b)), ops.ATAN2(b, a)


def _log_in_base(base: int) -> Composite[[Node, Node], Parts]:
    def body(a: Node, b: Node) -> Parts:
        real, imag = log(a, b)
        return real / math.log(base), imag / math.log(base)

    return Composite(body, name=f"log{base}")


log2, log10 = _log_in_base(2), _log_in_base(10)


@_holomorphic(lambda a, b: _reciprocal(1 + a, b))
def log1p(a: Node, b: Node) -> Parts:
    real, imag = log(1 + a, b)
    return ops.where(abs(real) < 0.5, ops.LOG1P(a * (2 + a) + b * b) / 2, real), imag


@composite
def logaddexp(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """The imaginary part is within a quarter turn of that of the operand with the greater real."""
    (a, b), (c, d) = choose(a < c, (c, d), (a, b)), choose(a < c, (a, b), (c, d))
    gap = ops.where(_is_infinite(a) & c.eq(c), -math.inf, c - a)
    real, imag = log1p(*exp(gap, d - b))
    return a + real, b + imag


@composite
def power(a: Node, b: Node, c: Node, d: Node) -> Parts:
    """Zero has no logarithm, so its powers are given apart: 0, 1 or infinite."""
    is_zero = a.eq(0) & b.eq(0)
    real, imag = exp(*multiply(*log(ops.where(is_zero, 1, a), b), c, d))
    vanishes, is_endless = is_zero & (c > 0), is_zero & (c.ne(0) | d.ne(0))
    return (
        ops.where(vanishes, 0, ops.where(is_endless, math.inf, real)),
        ops.where(vanishes, 0, ops.where(is_endless, math.nan, imag)),
    )


@composite
def sinh(a: Node, b: Node) -> Parts:
    return ops.SINH(a) * ops.COS(b), _times(ops.COSH(a), ops.SIN(b))


@composite
def cosh(a: Node, b: Node) -> Parts:
    return ops.COSH(a) * ops.COS(b), _times(ops.SINH(a), ops.SIN(b))


def _tanh_derivative(a: Node, b: Node) -> Parts:
    real, imag = tanh(a, b)
    return 1 - real * real + imag * imag, -2 * real * imag


@_holomorphic(_tanh_derivative)
def tanh(a: Node, b: Node) -> Parts:
    """Divided through by cosh(a)², so that nothing overflows."""
    b = ops.where(_is_infinite(a), 0, b)
    along, shrink = ops.TANH(a), 1 / ops.COSH(a)
    across = ops.COS(b) * shrink
    divisor = along * along + across * across
    return along / divisor, ops.SIN(b) * shrink * across / divisor


sin, tan = _rotated("sin", sinh), _rotated("tan", tanh)


@composite
def cos(a: Node, b: Node) -> Parts:
    return cosh(-b, a)


@composite
def sinc(a: Node, b: Node) -> Parts:
    is_zero = a.eq(0) & b.eq(0)
    angle = ops.where(is_zero, 1, a * math.pi), b * math.pi
    real, imag = divide(*sin(*angle), *angle)
    return ops.where(is_zero, 1, real), ops.where(is_zero, 0, imag)


@composite
def sigmoid(a: Node, b: Node) -> Parts:
    """Of the two equal quotients, the one whose exponential cannot overflow."""
    real, imag = exp(*choose(a < 0, (a, b), (-a, -b)))
    return divide(ops.where(a < 0, real, 1), ops.where(a < 0, imag, 0), 1 + real, imag)


@composite
def sqrt(a: Node, b: Node) -> Parts:
    """The larger part has no cancellation, and the smaller follows from it."""
    # `abs` would give no gradient on the axes, where the root is smooth.
    larger = ops.SQRT((hypot(a, b) + ops.where(a >= 0, a, -a)) / 2)
    smaller = b / ops.where(larger.eq(0) | _is_infinite(b), 1, 2 * larger)
    side = ops.where((b < 0) | (1 / b < 0), -1.0, 1.0)  # -0.0 lies below the cut
    return ops.where(a >= 0, larger, smaller * side), ops.where(a >= 0, smaller, larger * side)


@composite
def rsqrt(a: Node, b: Node) -> Parts:
    return _reciprocal(*sqrt(a, b))


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).


def _asin_derivative(a: Node, b: Node) -> Parts:
    return multiply(*rsqrt(1 - a, -b), *rsqrt(1 + a, b))


@_holomorphic(_asin_derivative)
def asin(a: Node, b: Node) -> Parts:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(1 + a, b)
    limit = ops.ATAN2(a, abs(b)), copysign(math.inf, b)
    return choose(
        _is_infinite(a, b), limit, (ops.ATAN2(a, p * r - q * s), ops.ASINH(p * s - q * r))
    )


def _acos_derivative(a: Node, b: Node) -> Parts:
    real, imag = _asin_derivative(a, b)
    return -real, -imag


@_holomorphic(_acos_derivative)
def acos(a: Node, b: Node) -> Parts:
    (p, q), (r, s) = sqrt(1 - a, -b), sqrt(1 + a, b)
    limit = ops.ATAN2(abs(b), a), -copysign(math.inf, b)
    return choose(_is_infinite(a, b), limit, (2 * ops.ATAN2(p, r), ops.ASINH(q * r - p * s)))


@_holomorphic(lambda a, b: multiply(*rsqrt(a - 1, b), *rsqrt(a + 1, b)))
def acosh(a: Node, b: Node) -> Parts:
    real, imag = acos(a, b)
    return abs(imag), copysign(real, b)


@_holomorphic(lambda a, b: _reciprocal(*multiply(1 - a, -b, 1 + a, b)))
def atanh(a: Node, b: Node) -> Parts:
    """Its real part is odd in `a`, and the formula has no cancellation for a positive one."""
    size = abs(a)
    near, far = hypot(1 - size, b), hypot(1 + size, b)
    real = ops.where(near < 0.5, ops.LOG(far / near) / 2, ops.LOG1P(size / near * 4 / near) / 4)
    imag = ops.ATAN2(b, ((1 - a) * (1 + a) - b * b) / 2) / 2
    is_infinite = _is_infinite(a, b)
    imag = ops.where(is_infinite & b.eq(b), copysign(math.pi / 2, b), imag)
    return copysign(ops.where(is_infinite, 0, real), a), imag


asinh, atan = _rotated("asinh", asin), _rotated("atan", atanh)
