"""Element-wise functions and operators."""

# A decorator gives the functions without a body theirs.
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import activations, elementwise, products, special
from jitloom._engine.ops.elementwise import BINARY, UNARY
from jitloom._engine.tensor.handle import TensorBase
from jitloom._var.creation import check_fits
from jitloom._var.declaring import binary_op, unary_op, with_number
from jitloom._var.dtypes import DTypeLike, engine_dtype, is_dtype_name
from jitloom._var.recording import VarLike, as_var, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


@unary_op(UNARY["neg"])
def negative(x: VarLike) -> Var:
    """-x."""


@unary_op(UNARY["abs"])
def abs(x: VarLike) -> Var:
    """The absolute value."""


@unary_op(UNARY["sign"])
def sign(x: VarLike) -> Var:
    """-1, 0 or 1."""


@unary_op(UNARY["sqrt"])
def sqrt(x: VarLike) -> Var:
    """The square root."""


@unary_op(UNARY["exp"])
def exp(x: VarLike) -> Var:
    """e to the power x."""


@unary_op(UNARY["log"])
def log(x: VarLike) -> Var:
    """The natural logarithm."""


@unary_op(UNARY["sin"])
def sin(x: VarLike) -> Var:
    """The sine."""


@unary_op(UNARY["cos"])
def cos(x: VarLike) -> Var:
    """The cosine."""


@unary_op(UNARY["tan"])
def tan(x: VarLike) -> Var:
    """The tangent."""


@unary_op(UNARY["asin"])
def asin(x: VarLike) -> Var:
    """The inverse sine."""


@unary_op(UNARY["acos"])
def acos(x: VarLike) -> Var:
    """The inverse cosine."""


@unary_op(UNARY["atan"])
def atan(x: VarLike) -> Var:
    """The inverse tangent."""


@unary_op(UNARY["sinh"])
def sinh(x: VarLike) -> Var:
    """The hyperbolic sine."""


@unary_op(UNARY["cosh"])
def cosh(x: VarLike) -> Var:
    """The hyperbolic cosine."""


@unary_op(UNARY["tanh"])
def tanh(x: VarLike) -> Var:
    """The hyperbolic tangent."""


@unary_op(UNARY["asinh"])
def asinh(x: VarLike) -> Var:
    """The inverse hyperbolic sine."""


@unary_op(UNARY["acosh"])
def acosh(x: VarLike) -> Var:
    """The inverse hyperbolic cosine."""


@unary_op(UNARY["atanh"])
def atanh(x: VarLike) -> Var:
    """The inverse hyperbolic tangent."""


@unary_op(UNARY["erf"])
def erf(x: VarLike) -> Var:
    """The error function."""


@unary_op(UNARY["floor"])
def floor(x: VarLike) -> Var:
    """Round down, keeping the dtype."""


@unary_op(UNARY["ceil"])
def ceil(x: VarLike) -> Var:
    """Round up, keeping the dtype."""


@unary_op(UNARY["invert"])
def bitwise_not(x: VarLike) -> Var:
    """~x."""


@unary_op(UNARY["logical_not"])
def logical_not(x: VarLike) -> Var:
    """Whether x is zero."""


@unary_op(UNARY["expm1"])
def expm1(x: VarLike) -> Var:
    """exp(x) - 1, accurate near zero."""


@unary_op(UNARY["log1p"])
def log1p(x: VarLike) -> Var:
    """log(1 + x), accurate near zero."""


@unary_op(elementwise.log2)
def log2(x: VarLike) -> Var:
    """The logarithm to base 2."""


@unary_op(elementwise.rsqrt)
def rsqrt(x: VarLike) -> Var:
    """1 / sqrt(x)."""


@unary_op(special.erfinv)
def erfinv(x: VarLike) -> Var:
    """The inverse error function."""


@unary_op(activations.sigmoid)
def sigmoid(x: VarLike) -> Var:
    """1 / (1 + exp(-x))."""


@unary_op(elementwise.round_half_away)
def round(x: VarLike) -> Var:
    """Round halves away from zero."""


@unary_op(elementwise.classify, kind="nan")
def isnan(x: VarLike) -> Var:
    """Whether x is NaN."""


@unary_op(elementwise.classify, kind="inf")
def isinf(x: VarLike) -> Var:
    """Whether x is infinite."""


@unary_op(elementwise.classify, kind="posinf")
def isposinf(x: VarLike) -> Var:
    """Whether x is +inf."""


@unary_op(elementwise.classify, kind="neginf")
def isneginf(x: VarLike) -> Var:
    """Whether x is -inf."""


@unary_op(elementwise.classify, kind="finite")
def isfinite(x: VarLike) -> Var:
    """Whether x is finite."""


@binary_op(BINARY["add"])
def add(x: VarLike, y: VarLike) -> Var:
    """x + y."""


@binary_op(BINARY["sub"])
def subtract(x: VarLike, y: VarLike) -> Var:
    """x - y."""


@binary_op(BINARY["mul"])
def multiply(x: VarLike, y: VarLike) -> Var:
    """x * y."""


@binary_op(BINARY["div"])
def divide(x: VarLike, y: VarLike) -> Var:
    """x / y, as floats."""


@binary_op(BINARY["floordiv"])
def floor_divide(x: VarLike, y: VarLike) -> Var:
    """x // y, rounded down."""


@binary_op(BINARY["mod"])
def mod(x: VarLike, y: VarLike) -> Var:
    """x % y, with the sign of y."""


@binary_op(BINARY["atan2"])
def atan2(x: VarLike, y: VarLike) -> Var:
    """The angle of the point whose ordinate is `x` and whose abscissa is `y`."""


@binary_op(BINARY["maximum"])
def maximum(x: VarLike, y: VarLike) -> Var:
    """The greater of x and y, or NaN. At a tie, y gets the gradient."""


@binary_op(BINARY["minimum"])
def minimum(x: VarLike, y: VarLike) -> Var:
    """The lesser of x and y, or NaN. At a tie, y gets the gradient."""


@binary_op(BINARY["and"])
def bitwise_and(x: VarLike, y: VarLike) -> Var:
    """x & y."""


@binary_op(BINARY["or"])
def bitwise_or(x: VarLike, y: VarLike) -> Var:
    """x | y."""


@binary_op(BINARY["xor"])
def bitwise_xor(x: VarLike, y: VarLike) -> Var:
    """x ^ y."""


@binary_op(BINARY["shl"])
def left_shift(x: VarLike, y: VarLike) -> Var:
    """x << y."""


@binary_op(BINARY["shr"])
def right_shift(x: VarLike, y: VarLike) -> Var:
    """x >> y."""


@binary_op(BINARY["logical_and"])
def logical_and(x: VarLike, y: VarLike) -> Var:
    """Whether neither is zero."""


@binary_op(BINARY["logical_or"])
def logical_or(x: VarLike, y: VarLike) -> Var:
    """Whether either is not zero."""


@binary_op(BINARY["logical_xor"])
def logical_xor(x: VarLike, y: VarLike) -> Var:
    """Whether exactly one is zero."""


@binary_op(BINARY["lt"])
def less(x: VarLike, y: VarLike) -> Var:
    """x < y."""


@binary_op(BINARY["le"])
def less_equal(x: VarLike, y: VarLike) -> Var:
    """x <= y."""


@binary_op(BINARY["lt"], swap=True)
def greater(x: VarLike, y: VarLike) -> Var:
    """x > y."""


@binary_op(BINARY["le"], swap=True)
def greater_equal(x: VarLike, y: VarLike) -> Var:
    """x >= y."""


@binary_op(BINARY["eq"])
def equal(x: VarLike, y: Any) -> Var:
    """x == y, element by element."""


@binary_op(BINARY["ne"])
def not_equal(x: VarLike, y: Any) -> Var:
    """x != y, element by element."""


arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh
sub, mul, div, ne, arctan2 = subtract, multiply, divide, not_equal, atan2


@binary_op(BINARY["pow"])
def _power(x: VarLike, y: VarLike) -> Var:
    """x ** y, for any exponent."""


def pow(x: VarLike, y: VarLike) -> Var:
    """x ** y."""
    if isinstance(x, TensorBase) and type(y) in (int, float) and x._stored.type.dtype.is_float:
        if y in (1, 2, 3, 4, -1, -2):
            return record(elementwise.integer_power, x, exponent=int(y))  # type: ignore[arg-type]
        if y == 0.5:
            return sqrt(x)
    return _power(x, y)


def sqr(x: VarLike) -> Var:
    """x * x."""
    x = as_var(x)
    return multiply(x, x)


def hypot(a: VarLike, b: VarLike) -> Var:
    """sqrt(a * a + b * b), without overflow."""
    return record(elementwise.hypot, as_var(a), b)


def deg2rad(x: VarLike) -> Var:
    """Degrees as radians."""
    return record(elementwise.deg2rad, as_var(x))


def rad2deg(x: VarLike) -> Var:
    """Radians as degrees."""
    return record(elementwise.rad2deg, as_var(x))


def floor_int(x: VarLike) -> Var:
    """`floor`, as int32."""
    return cast(floor(x), "int32")


def ceil_int(x: VarLike) -> Var:
    """`ceil`, as int32."""
    return cast(ceil(x), "int32")


def round_int(x: VarLike) -> Var:
    """`round`, as int32."""
    return cast(round(x), "int32")


def _bounded(op: Composite[..., Any], x: Var, low: Any, high: Any) -> Var:
    """An integer bound that the dtype cannot reach limits nothing, and must not wrap around."""
    dtype = x._stored.type.dtype
    if dtype.is_integer and isinstance(low, int | np.integer):
        low = max(int(low), dtype.limits[0])
        check_fits("clamp", low, low, dtype)
    if dtype.is_integer and isinstance(high, int | np.integer):
        high = min(int(high), dtype.limits[1])
        check_fits("clamp", high, high, dtype)
    return record(op, x, low, high)


def clamp(x: VarLike, min_v: VarLike | None = None, max_v: VarLike | None = None) -> Var:
    """Limit `x` to the bounds that are given."""
    return _bounded(elementwise.clamp, as_var(x), min_v, max_v)


def safe_clip(x: VarLike, left: float, right: float) -> Var:
    """`clamp`, but the gradient also reaches the elements that were limited."""
    return _bounded(elementwise.clamp_straight_through, as_var(x), left, right)


def safe_log(x: VarLike) -> Var:
    """The logarithm of `x` limited to [1e-30, 1e30], so never infinite."""
    x = as_var(x)
    if x.dtype == "float16":  # which cannot hold the bounds
        return cast(safe_log(cast(x, "float32")), x.dtype)
    return log(safe_clip(x, 1e-30, 1e30))


def ternary(cond: VarLike, x: VarLike, y: VarLike) -> Var:
    """`x` where `cond` is not zero, else `y`."""
    if isinstance(x, TensorBase):
        with_number("where", x, y)
    elif isinstance(y, TensorBase):
        with_number("where", y, x)
    return record(elementwise.where, as_var(cond), x, y)


def cast(x: VarLike, op: DTypeLike) -> Var:
    """`x` as the dtype `op`."""
    return record(elementwise.cast, as_var(x), dtype=engine_dtype(op))


def matmul(a: VarLike, b: VarLike) -> Var:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column."""
    return record(products.matmul, as_var(a), as_var(b))


def type_as(a: VarLike, b: VarLike) -> Var:
    """`a` in the dtype of `b`."""
    return cast(a, as_var(b).dtype)


def _op_named(who: str, name: str, arity: int) -> Callable[..., Var]:
    function: Any = globals().get(name)
    is_ours = getattr(function, "__module__", None) == __name__ and not name.startswith("_")
    if not is_ours or function.__code__.co_argcount != arity or name in ("cast", "unary"):
        raise ValueError(f"{who} got {name!r}, which is no element-wise op of {arity} operands.")
    return function  # type: ignore[no-any-return]


def unary(x: VarLike, op: Any) -> Var:
    """Apply the element-wise function of that name, or cast to the dtype of that name."""
    if not isinstance(op, str) or is_dtype_name(op):
        return cast(x, op)
    return _op_named("unary", op, 1)(x)


def binary(x: VarLike, y: VarLike, p: str) -> Var:
    """Apply the element-wise function of that name."""
    return _op_named("binary", p, 2)(x, y)
