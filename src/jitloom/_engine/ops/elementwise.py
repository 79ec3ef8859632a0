"""Element-wise ops: the primitives as composites, and short formulas of them.

A 16-bit op computes in working precision (float32) and rounds once, at its end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from jitloom._engine.ir import elementwise as ops
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType, promote
from jitloom._engine.ir.elementwise import common_dtype
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ops.shapes import sum_to
from jitloom._engine.ops.traits import NO, OTHER, SAME, full_precision, saves, saves_nothing

P = ParamSpec("P")


def as_float(x: Node) -> Node:
    """In the precision that a float result of `x` is computed in."""
    return x.cast(x.dtype.working if x.dtype.is_float else FLOAT32)


def like(result: Node, x: Node) -> Node:
    """Undo `as_float`, for a float `x`."""
    return result.cast(x.dtype) if x.dtype.is_float else result


def rounded_once(formula: Callable[P, Node]) -> Callable[P, Node]:
    """For a formula of several steps: where its result is 16-bit, the steps are in float32."""

    @wraps(formula)
    def body(*operands: Any, **attributes: Any) -> Node:
        dtype = common_dtype([x for x in operands if x is not None])
        if dtype is dtype.working:
            return formula(*operands, **attributes)
        wide: Any = [x if x is None or x.type.weak else x.cast(dtype.working) for x in operands]
        return formula(*wide, **attributes).cast(dtype)

    return body


def in_working_precision(a: Node, b: Node) -> tuple[Node, Node, DType]:
    """Two factors in the dtype that their products are summed in, and the result's dtype."""
    dtype = promote(a.dtype, b.dtype)
    return a.cast(dtype).cast(dtype.working), b.cast(dtype).cast(dtype.working), dtype


def _rounding(op: ops.Elementwise) -> Composite[[Node], Node]:
    return Composite(lambda x: op(x) if x.dtype.is_float else x, name=op.name)


def _logical(op: ops.Elementwise, name: str) -> Composite[..., Node]:
    return Composite(lambda *args: op(*(arg.cast(BOOL) for arg in args)), name=name)


@composite
def sign(x: Node) -> Node:
    return x if x.dtype is BOOL else ops.sign(x)


@sign.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [ops.full_like(x, 0)]


_NAMES = (
    "neg abs invert sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh erf"
)
UNARY: dict[str, Composite[..., Any]] = {
    **{name: Composite(ops.OPS[name], name=name) for name in _NAMES.split()},
    **{op.name: _rounding(op) for op in (ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT)},
    "sign": sign,
    "logical_not": _logical(ops.INVERT, "logical_not"),
}

_NAMES = "add sub mul div floordiv mod pow atan2 maximum minimum and or xor shl shr lt le eq ne"
BINARY: dict[str, Composite[..., Any]] = {
    **{name: Composite(ops.OPS[name], name=name) for name in _NAMES.split()},
    **{f"logical_{o.name}": _logical(o, f"logical_{o.name}") for o in (ops.AND, ops.OR, ops.XOR)},
}

where = Composite(ops.where)


@saves_nothing
@composite
def cast(x: Node, *, dtype: DType) -> Node:
    return x.cast(dtype)


@saves(SAME)
@full_precision
@composite
def integer_power(x: Node, *, exponent: int) -> Node:
    """A power with a small whole exponent, by multiplying."""
    working = x.cast(x.dtype.working)
    result = working
    for _ in range(abs(exponent) - 1):
        result = result * working
    return (result if exponent > 0 else 1 / result).cast(x.dtype)


@composite
def clamp(x: Node, low: Node | None, high: Node | None) -> Node:
    """On a bound itself, `x` keeps the gradient."""
    x = x if low is None else ops.MAXIMUM(low, x)
    return x if high is None else ops.MINIMUM(high, x)


@composite
def stop_fuse(x: Node) -> Node:
    return stored(x)


@composite
def clamp_straight_through(x: Node, low: Node | None, high: Node | None) -> Node:
    """`clamp`, but the whole gradient passes as if nothing had been limited."""
    return clamp(x, low, high)


@clamp_straight_through.gradient
def _(grad: Node, out: Node, x: Node, *bounds: Node | None) -> list[Node]:
    return [sum_to(grad, x.shape)]


@composite
def round_half_away(x: Node) -> Node:
    """Adding a half and truncating would round 0.49999997 up."""
    if not x.dtype.is_float:
        return x
    whole = ops.TRUNC(x)
    return ops.where(abs(x - whole) >= 0.5, whole + ops.sign(x), whole)


@composite
def classify(x: Node, *, kind: str) -> Node:
    """Whether each element is "nan", "inf", "posinf", "neginf" or "finite"."""
    if not x.dtype.is_float:
        return ops.full_like(x.cast(BOOL), kind == "finite")
    if kind in ("posinf", "neginf"):
        return x.eq(math.inf if kind == "posinf" else -math.inf)
    if kind == "nan":
        return x.ne(x)
    return abs(x) < math.inf if kind == "finite" else abs(x).eq(math.inf)


for _name in ("exp", "expm1", "log", "log1p", "sinh", "cosh"):
    full_precision(UNARY[_name])
full_precision(BINARY["pow"])
for _name in ("exp", "expm1", "sqrt", "tan", "tanh"):
    saves(output=SAME)(UNARY[_name])
for _name in ("abs", "log", "log1p", "sin", "cos", "sinh", "cosh", "asin", "acos", "atan", "erf"):
    saves(SAME)(UNARY[_name])
for _op in (BINARY["mul"], BINARY["pow"]):
    saves(SAME)(_op)
for _op in (BINARY["add"], BINARY["sub"], UNARY["neg"]):
    saves_nothing(_op)


_LN2 = math.log(2)


def unary_float(name: str, formula: Callable[[Node], Node]) -> Composite[[Node], Node]:
    """The composite that applies `formula` in working precision."""
    return Composite(lambda x: like(formula(as_float(x)), x), name=name)


def _binary_float(name: str, formula: Callable[[Node, Node], Node]) -> Composite[..., Node]:
    def body(a: Node, b: Node) -> Node:
        dtype = common_dtype([a, b])
        dtype = dtype if dtype.is_float else FLOAT32
        return formula(a.cast(dtype.working), b.cast(dtype.working)).cast(dtype)

    return Composite(body, name=name)


def _sinc(x: Node) -> Node:
    angle = where(x.eq(0), 1, x * math.pi)
    return where(x.eq(0), 1, ops.SIN(angle) / angle)


def _log_add_exp(a: Node, b: Node) -> Node:
    greater, lesser = where(a > b, a, b), where(a > b, b, a)
    is_infinite = abs(greater).eq(math.inf) & lesser.eq(lesser)
    return greater + ops.LOG1P(ops.EXP(where(is_infinite, -math.inf, lesser - greater)))


def _x_log_y(x: Node, y: Node) -> Node:
    return x * ops.LOG(where(x.eq(0) & ((y <= 0) | y.eq(math.inf)), 1, y))


def _x_log1p_y(x: Node, y: Node) -> Node:
    return x * ops.LOG1P(where(x.eq(0) & ((y <= -1) | y.eq(math.inf)), 0, y))


def _is_negative(x: Node) -> Node:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0) if x.dtype.is_float else x < 0


reciprocal = unary_float("reciprocal", lambda x: 1 / x)
rsqrt = unary_float("rsqrt", lambda x: 1 / ops.SQRT(x))
exp2 = unary_float("exp2", lambda x: 2.0**x)
entr = unary_float("entr", lambda x: where(x < 0, -math.inf, -_x_log_y(x, x)))
sinc = unary_float("sinc", _sinc)
frac = unary_float("frac", lambda x: x - ops.TRUNC(x))
deg2rad = unary_float("deg2rad", lambda x: x * (math.pi / 180))
rad2deg = unary_float("rad2deg", lambda x: x * (180 / math.pi))
logaddexp = _binary_float("logaddexp", _log_add_exp)
logaddexp2 = _binary_float("logaddexp2", lambda a, b: _log_add_exp(a * _LN2, b * _LN2) / _LN2)
ldexp = _binary_float("ldexp", lambda a, b: a.cast(FLOAT64) * 2.0 ** b.cast(FLOAT64))
xlogy = _binary_float("xlogy", _x_log_y)
xlog1py = _binary_float("xlog1py", _x_log1p_y)
copysign = _binary_float("copysign", lambda a, b: where(_is_negative(b), -abs(a), abs(a)))
signbit = Composite(_is_negative, name="signbit")
for _op in (reciprocal, rsqrt, exp2):
    saves(output=OTHER)(_op)
saves(NO, OTHER, output=OTHER)(ldexp)
saves(OTHER, NO, output=OTHER)(copysign)


@composite
def logit(x: Node, eps: Node | None) -> Node:
    """With `eps`, of `x` limited to [eps, 1 - eps]."""
    p = as_float(x)
    p = p if eps is None else where(p < eps, eps, where(p > 1 - eps, 1 - eps, p))
    return like(ops.LOG(p / (1 - p)), x)


@entr.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad * (-1 - ops.LOG(as_float(x)))]


@copysign.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [sum_to(grad * ops.sign(a) * ops.sign(out), a.shape), ops.full_like(b, 0)]


@composite
@rounded_once
def trunc_divide(a: Node, b: Node) -> Node:
    if common_dtype([a, b]).is_float:
        return ops.TRUNC(a / b)
    floored = a // b
    return floored + ((a % b).ne(0) & (a < 0).ne(b < 0)).cast(floored.dtype)


@composite
def fmod(a: Node, b: Node) -> Node:
    """It has the sign of `a`."""
    magnitude = abs(a) % abs(b)
    return where(a < 0, -magnitude, magnitude)


@fmod.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [sum_to(grad, a.shape), sum_to(-grad * trunc_divide(a, b), b.shape)]


@composite
def min_or_max(a: Node, b: Node, *, op: str) -> Node:
    """`op` is "maximum" or "minimum". A tie gives each half of the gradient."""
    return ops.OPS[op](a, b)


@min_or_max.gradient
def _(grad: Node, out: Node, a: Node, b: Node, *, op: str) -> list[Node]:
    share = where(a.eq(b), grad / 2, grad)
    a_loses, b_loses = (a < b, b < a) if op == "maximum" else (a > b, b > a)
    return [sum_to(where(a_loses, 0, share), a.shape), sum_to(where(b_loses, 0, share), b.shape)]


@composite
def fmin_or_fmax(a: Node, b: Node, *, op: str) -> Node:
    """`op` is "maximum" or "minimum". NaN loses."""
    return where((a >= b if op == "maximum" else a <= b) | b.ne(b), a, b)


@saves_nothing
@composite
@rounded_once
def add_scaled(a: Node, b: Node, scale: Node) -> Node:
    return a + b.cast(common_dtype([a, b])) * scale


@saves(SAME)
@composite
@rounded_once
def add_product(x: Node, a: Node, b: Node, scale: Node, *, op: str) -> Node:
    """`op` is "mul" or "div"."""
    return x + ops.OPS[op](a.cast(common_dtype([x, a, b])) * scale, b)


@composite
@rounded_once
def lerp(start: Node, end: Node, weight: Node) -> Node:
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
def heaviside(x: Node, at_zero: Node) -> Node:
    return where(x.eq(0), at_zero, (x > 0).cast(x.dtype))


@composite
def nan_to_num(x: Node, nan: Node, greatest: Node, least: Node) -> Node:
    finite = where(x.eq(math.inf), greatest, where(x.eq(-math.inf), least, x))
    return where(x.ne(x), nan, finite)


@composite
def isclose(a: Node, b: Node, relative: Node, absolute: Node, *, equal_nan: bool) -> Node:
    x, y = (as_float(each) if each.dtype.is_float else each.cast(FLOAT64) for each in (a, b))
    gap = abs(x - y)
    close = a.eq(b) | ((gap < math.inf) & (gap <= abs(y) * relative + absolute))
    return close | (a.ne(a) & b.ne(b)) if equal_nan else close


def _logarithm(x: Node, base: int) -> Node:
    """Exact at whole powers, where programs round it to find levels and counts of digits."""
    estimate = ops.LOG(x) * (1 / math.log(base))
    whole = ops.RINT(estimate)
    return where((float(base) ** whole).eq(x), whole, estimate)


log2 = saves(SAME)(unary_float("log2", lambda x: _logarithm(x, 2)))


@log2.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / (as_float(x) * math.log(2))]


@composite
def log10(x: Node) -> Node:
    working = as_float(x)
    if working.dtype is FLOAT64:
        return _logarithm(working, 10)
    return like((ops.LOG(x.cast(FLOAT64)) / math.log(10)).cast(working.dtype), x)  # rounds to exact


@log10.gradient
def _(grad: Node, out: Node, x: Node) -> list[Node]:
    return [grad / (as_float(x) * math.log(10))]


@saves(OTHER, output=OTHER)
@composite
def hypot(a: Node, b: Node) -> Node:
    """Scaled by the longer side, so that no square overflows."""
    x, y = abs(a), abs(b)
    longer, shorter = where(x > y, x, y), as_float(where(x > y, y, x))
    ratio = shorter / where(longer.eq(0), 1, as_float(longer))
    length = as_float(longer) * ops.SQRT(1 + ratio * ratio)
    return like(where(x.eq(math.inf) | y.eq(math.inf), math.inf, length), longer)


@hypot.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    """Zero at the origin."""
    length = where(out.eq(0), 1, as_float(out))
    return [sum_to(grad * (side / length), side.shape) for side in (a, b)]


def _times_power_of_two(x: Node, exponent: Node) -> Node:
    """In two steps, since the power itself may be out of range."""
    half = ops.FLOOR(exponent / 2)
    return x * 2.0**half * 2.0 ** (exponent - half)


def _binary_exponent(x: Node) -> Node:
    """The float64 `e` with `2 ** (e - 1) <= abs(x) < 2 ** e`; 0 if there is none."""
    size = abs(detach(x).cast(FLOAT64))
    size = where((size > 0) & (size < math.inf), size, 0.5)
    nearest = ops.RINT(ops.LOG(size) / _LN2)
    return where(_times_power_of_two(size, -nearest) < 1, nearest, nearest + 1)


@composite
def frexp(x: Node) -> tuple[Node, Node]:
    """The mantissa, of a size from 0.5 up to 1, and the power of two that scales it to `x`."""
    exponent = _binary_exponent(x)
    return _times_power_of_two(x.cast(FLOAT64), -exponent).cast(x.dtype), exponent.cast(INT32)


@composite
def nextafter(a: Node, b: Node) -> Node:
    import ml_dtypes  # noqa: PLC0415 - a third of NumPy's own import time

    dtype = common_dtype([a, b])
    limits: Any = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    x, target = a.cast(dtype).cast(FLOAT64), b.cast(dtype).cast(FLOAT64)
    size, exponent, grows = abs(x), _binary_exponent(x), (x < target).eq(x > 0) | x.eq(0)
    # Just below a power of two, the floats lie twice as close.
    is_closer = _times_power_of_two(size, -exponent).eq(0.5) & ~grows
    exponent = where(x.eq(0), -math.inf, exponent - is_closer.cast(FLOAT64))
    last_place = ops.MAXIMUM(exponent - 1, int(limits.minexp)) - int(limits.nmant)
    moved = size + _times_power_of_two(where(grows, 1, -1).cast(FLOAT64), last_place)
    moved = where(size.eq(math.inf), float(limits.max), moved)
    moved = where(where(x.eq(0), target, x) < 0, -moved, moved)
    return where(x.eq(target) | target.ne(target), target, moved).cast(dtype)


@nextafter.gradient
def _(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [sum_to(where(a.ne(b), grad, 0), a.shape), ops.full_like(b, 0)]


@composite
def gcd(a: Node, b: Node) -> Node:
    """Euclid's algorithm, for as many steps as its worst case, two Fibonacci numbers, takes."""
    dtype = common_dtype([a, b])
    a, b = abs(a.cast(dtype)), abs(b.cast(dtype))
    for _ in range(math.ceil(math.log(dtype.limits[1], (1 + math.sqrt(5)) / 2)) + 1):
        a, b = where(b.eq(0), a, b), a % where(b.eq(0), 1, b)
    return abs(a)


@composite
def lcm(a: Node, b: Node) -> Node:
    return abs(a // ops.MAXIMUM(gcd(a, b), 1) * b)
