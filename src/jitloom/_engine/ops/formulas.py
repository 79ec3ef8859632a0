"""Element-wise ops that are a short formula of the primitives."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitloom._engine.ir import elementwise as ops
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.error_function import scaled_complement
from jitloom._engine.ops.reductions import as_float, like, rounded_once
from jitloom._engine.ops.shapes import sum_to

_LN2 = math.log(2)


def _of_a_float(name: str, formula: Callable[[Node], Node]) -> Composite[[Node], Node]:
    return Composite(lambda x: like(formula(as_float(x)), x), name=name)


def _of_two_floats(name: str, formula: Callable[[Node, Node], Node]) -> Composite[..., Node]:
    def body(a: Node, b: Node) -> Node:
        dtype = ops.common_dtype([a, b])
        dtype = dtype if dtype.is_float else FLOAT32
        return formula(a.cast(dtype.working), b.cast(dtype.working)).cast(dtype)

    return Composite(body, name=name)


def _sinc(x: Node) -> Node:
    angle = where(x.eq(0), 1, x * math.pi)
    return where(x.eq(0), 1, ops.SIN(angle) / angle)


def _log_add_exp(a: Node, b: Node) -> Node:
    greater, lesser = where(a > b, a, b), where(a > b, b, a)
    is_endless = abs(greater).eq(math.inf) & lesser.eq(lesser)
    return greater + ops.LOG1P(ops.EXP(where(is_endless, -math.inf, lesser - greater)))


def _x_log_y(x: Node, y: Node) -> Node:
    return x * ops.LOG(where(x.eq(0) & ((y <= 0) | y.eq(math.inf)), 1, y))


def _is_negative(x: Node) -> Node:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


reciprocal = _of_a_float("reciprocal", lambda x: 1 / x)
exp2 = _of_a_float("exp2", lambda x: 2.0**x)
entropy_term = _of_a_float("entr", lambda x: where(x < 0, -math.inf, -_x_log_y(x, x)))
sinc = _of_a_float("sinc", _sinc)
fraction = _of_a_float("frac", lambda x: x - ops.TRUNC(x))
radians = _of_a_float("deg2rad", lambda x: x * (math.pi / 180))
degrees = _of_a_float("rad2deg", lambda x: x * (180 / math.pi))
log_add_exp = _of_two_floats("logaddexp", _log_add_exp)
log_add_exp2 = _of_two_floats("logaddexp2", lambda a, b: _log_add_exp(a * _LN2, b * _LN2) / _LN2)
ldexp = _of_two_floats("ldexp", lambda a, b: a.cast(FLOAT64) * 2.0 ** b.cast(FLOAT64))
x_log_y = _of_two_floats("xlogy", _x_log_y)
copy_sign = _of_two_floats("copysign", lambda a, b: where(_is_negative(b), -abs(a), abs(a)))
sign_bit = Composite(_is_negative, name="signbit")


@composite
def logit(x: Node, eps: Node | None) -> Node:
    """With `eps`, of `x` limited to [eps, 1 - eps]."""
    p = as_float(x)
    p = p if eps is None else where(p < eps, eps, where(p > 1 - eps, 1 - eps, p))
    return like(ops.LOG(p / (1 - p)), x)


@composite
def erfc(x: Node) -> Node:
    """`1 - erf` would have no digits left in the tail."""
    wide = x.cast(FLOAT64)
    tail = ops.EXP(-wide * wide) * scaled_complement(abs(wide))
    return like(where(wide < 0, 2 - tail, tail).cast(as_float(x).dtype), x)


@erfc.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    working = as_float(x)
    return [grad * ops.EXP(-working * working) * (-2 / math.sqrt(math.pi))]


@entropy_term.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad * (-1 - ops.LOG(as_float(x)))]


@copy_sign.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [sum_to(grad * ops.sign(a) * ops.sign(out), a.shape), ops.full_like(b, 0)]


@composite
@rounded_once
def truncated_quotient(a: Node, b: Node) -> Node:
    if ops.common_dtype([a, b]).is_float:
        return ops.TRUNC(a / b)
    floored = a // b
    return floored + ((a % b).ne(0) & (a < 0).ne(b < 0)).cast(floored.dtype)


@composite
def truncated_remainder(a: Node, b: Node) -> Node:
    """It has the sign of `a`."""
    magnitude = abs(a) % abs(b)
    return where(a < 0, -magnitude, magnitude)


@truncated_remainder.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [sum_to(grad, a.shape), sum_to(-grad * truncated_quotient(a, b), b.shape)]


@composite
def extreme_of_two(a: Node, b: Node, *, op: str) -> Node:
    """`op` is "maximum" or "minimum". A tie gives each half of the gradient."""
    return ops.OPS[op](a, b)


@extreme_of_two.gradient
def _(grad: Node, out: Node, a: Node, b: Node, *, op: str) -> list[Node]:
    share = where(a.eq(b), grad / 2, grad)
    a_loses, b_loses = (a < b, b < a) if op == "maximum" else (a > b, b > a)
    return [sum_to(where(a_loses, 0, share), a.shape), sum_to(where(b_loses, 0, share), b.shape)]


@composite
def extreme_number(a: Node, b: Node, *, op: str) -> Node:
    """`op` is "maximum" or "minimum". NaN loses."""
    return where((a >= b if op == "maximum" else a <= b) | b.ne(b), a, b)


@composite
@rounded_once
def add_scaled(a: Node, b: Node, scale: Node) -> Node:
    return a + b.cast(ops.common_dtype([a, b])) * scale


@composite
@rounded_once
def add_product(x: Node, a: Node, b: Node, scale: Node, *, op: str) -> Node:
    """`op` is "mul" or "div"."""
    return x + ops.OPS[op](a * scale, b)


@composite
@rounded_once
def interpolate(start: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, so that both ends are exact."""
    gap = end - start
    return where(abs(weight) < 0.5, start + gap * weight, end - gap * (1 - weight))


@composite
def round_to(x: Node, power_of_ten: Node, *, is_fraction: bool) -> Node:
    """To multiples of `power_of_ten`, or of its reciprocal, which no float would hold exactly."""
    working = as_float(x)
    if is_fraction:
        return like(ops.RINT(working * power_of_ten) / power_of_ten, x)
    return like(ops.RINT(working / power_of_ten) * power_of_ten, x)


@composite
def step_function(x: Node, at_zero: Node) -> Node:
    return where(x.eq(0), at_zero, (x > 0).cast(x.dtype))


@composite
def replace_non_finite(x: Node, nan: Node, greatest: Node, least: Node) -> Node:
    finite = where(x.eq(math.inf), greatest, where(x.eq(-math.inf), least, x))
    return where(x.ne(x), nan, finite)


@composite
def is_close(a: Node, b: Node, relative: Node, absolute: Node, *, equal_nan: bool) -> Node:
    x, y = (as_float(each) if each.dtype.is_float else each.cast(FLOAT64) for each in (a, b))
    gap = abs(x - y)
    close = a.eq(b) | ((gap < math.inf) & (gap <= abs(y) * relative + absolute))
    return close | (a.ne(a) & b.ne(b)) if equal_nan else close
