"""Functions of one float that are built from the element-wise primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import ERF, EXP, LOG, RINT, SQRT, sign, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.reductions import as_float, like
from jitloom._engine.ops.shapes import sum_to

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
_HALF_ROOT_PI = math.sqrt(math.pi) / 2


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
            step = (ERF(y) - working) * EXP(y * y) * _HALF_ROOT_PI
            y = y - step / (1 + y * step)
    return like(where(abs(working).eq(1), working * math.inf, y), x)


@erfinv.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    out = as_float(out)
    return [grad * EXP(out * out) * _HALF_ROOT_PI]


def _logarithm(x: Node, base: int) -> Node:
    """Exact at whole powers, where programs round it to find levels and counts of digits."""
    estimate = LOG(x) * (1 / math.log(base))
    whole = RINT(estimate)
    return where((float(base) ** whole).eq(x), whole, estimate)


@composite
def log2(x: Node) -> Node:
    return like(_logarithm(as_float(x), 2), x)


@log2.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / (as_float(x) * math.log(2))]


@composite
def log10(x: Node) -> Node:
    working = as_float(x)
    if working.dtype is FLOAT64:
        return _logarithm(working, 10)
    return like((LOG(x.cast(FLOAT64)) / math.log(10)).cast(working.dtype), x)  # rounds to exact


@log10.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / (as_float(x) * math.log(10))]


@composite
def rsqrt(x: Node) -> Node:
    return like(1 / SQRT(as_float(x)), x)


@composite
def hypot(a: Node, b: Node) -> Node:
    """Scaled by the longer side, so that no square overflows."""
    x, y = abs(a), abs(b)
    longer, shorter = where(x > y, x, y), as_float(where(x > y, y, x))
    ratio = shorter / where(longer.eq(0), 1, as_float(longer))
    length = as_float(longer) * SQRT(1 + ratio * ratio)
    return like(where(x.eq(math.inf) | y.eq(math.inf), math.inf, length), longer)


@hypot.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    """Zero at the origin."""
    length = where(out.eq(0), 1, as_float(out))
    return [sum_to(grad * (side / length), side.shape) for side in (a, b)]
