"""Element-wise functions and operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.handles.handle import Handle, apply
from jitloom._engine.ir.composite import Composite
from jitloom._engine.maths import activations, elementwise, products, transcendental
from jitloom._var import tensor
from jitloom._var.creation import check_fits
from jitloom._var.dtypes import DTypeLike, engine_dtype, is_dtype_name
from jitloom._var.recording import VarLike, as_var, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

__all__ = [
    "abs", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "binary", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "cast", "ceil", "ceil_int", "clamp", "cos", "cosh", "deg2rad",
    "div", "divide", "equal", "erf", "erfinv", "exp", "expm1", "floor", "floor_divide", "floor_int",
    "greater", "greater_equal", "hypot", "isfinite", "isinf", "isnan", "isneginf", "isposinf",
    "left_shift", "less", "less_equal", "log", "log1p", "log2", "logical_and", "logical_not",
    "logical_or", "logical_xor", "matmul", "maximum", "minimum", "mod", "mul", "multiply", "ne",
    "negative", "not_equal", "pow", "rad2deg", "right_shift", "round", "round_int", "rsqrt",
    "safe_clip", "safe_log", "sigmoid", "sign", "sin", "sinh", "sqr", "sqrt", "sub", "subtract",
    "tan", "tanh", "ternary", "type_as", "unary",
]  # fmt: skip

Unary = Callable[[Any], "Var"]
Binary = Callable[[Any, Any], "Var"]

_NEED_NO_CHECK = (Handle, float)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NOT_IN_THE_DTYPE = ("divide", "atan2", "logical_and", "logical_or", "logical_xor")


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, doc: str, op_name: str | None = None) -> Unary:
    return _applying(elementwise.UNARY[op_name or name], name, doc)


def _applying(op: Composite[..., Any], name: str, doc: str, **attributes: Any) -> Unary:
    fixed = tuple(attributes.items())

    def function(x: VarLike) -> Var:
        result: Var = apply(tensor.Var, op, (x if isinstance(x, Handle) else as_var(x),), fixed)
        return result

    return _named(function, name, doc)  # type: ignore[no-any-return]


def _binary(name: str, doc: str, op_name: str | None = None, *, swap: bool = False) -> Binary:
    op = elementwise.BINARY[op_name or name]

    def function(x: VarLike, y: VarLike) -> Var:
        if not isinstance(x, Handle):
            y, x = _with_number(name, y, x) if isinstance(y, Handle) else (y, as_var(x))
        elif not isinstance(y, _NEED_NO_CHECK) and not (type(y) is int and 0 <= y < 128):
            x, y = _with_number(name, x, y)
        result: Var = apply(tensor.Var, op, (y, x) if swap else (x, y))
        return result

    return _named(function, name, doc)  # type: ignore[no-any-return]


def _with_number(name: str, x: Any, other: Any) -> tuple[Any, Any]:
    """An integer that `x` cannot hold raises, unless the result need not hold it either."""
    dtype = x._stored.type.dtype
    if isinstance(other, Handle) or not (dtype.is_integer and isinstance(other, int | np.integer)):
        return x, other
    number = other if isinstance(other, bool) else int(other)
    if name in _COMPARISONS and not dtype.limits[0] <= number <= dtype.limits[1]:
        return cast(x, "float64" if dtype.itemsize == 8 else "int64"), number
    if name not in _NOT_IN_THE_DTYPE:
        check_fits(name, number, number, dtype)
    return x, number


def reflected(function: Binary) -> Binary:
    return lambda x, y: function(y, x)


negative: Unary = _unary("negative", "-x.", "neg")
abs: Unary = _unary("abs", "The absolute value.")
sign: Unary = _unary("sign", "-1, 0 or 1.")
sqrt: Unary = _unary("sqrt", "The square root.")
exp: Unary = _unary("exp", "e to the power x.")
log: Unary = _unary("log", "The natural logarithm.")
sin: Unary = _unary("sin", "The sine.")
cos: Unary = _unary("cos", "The cosine.")
tan: Unary = _unary("tan", "The tangent.")
asin: Unary = _unary("asin", "The inverse sine.")
acos: Unary = _unary("acos", "The inverse cosine.")
atan: Unary = _unary("atan", "The inverse tangent.")
sinh: Unary = _unary("sinh", "The hyperbolic sine.")
cosh: Unary = _unary("cosh", "The hyperbolic cosine.")
tanh: Unary = _unary("tanh", "The hyperbolic tangent.")
asinh: Unary = _unary("asinh", "The inverse hyperbolic sine.")
acosh: Unary = _unary("acosh", "The inverse hyperbolic cosine.")
atanh: Unary = _unary("atanh", "The inverse hyperbolic tangent.")
erf: Unary = _unary("erf", "The error function.")
floor: Unary = _unary("floor", "Round down, keeping the dtype.")
ceil: Unary = _unary("ceil", "Round up, keeping the dtype.")
bitwise_not: Unary = _unary("bitwise_not", "~x.", "invert")
logical_not: Unary = _unary("logical_not", "Whether x is zero.")
expm1: Unary = _unary("expm1", "exp(x) - 1, accurate near zero.")
log1p: Unary = _unary("log1p", "log(1 + x), accurate near zero.")
log2: Unary = _applying(transcendental.log2, "log2", "The logarithm to base 2.")
rsqrt: Unary = _applying(transcendental.rsqrt, "rsqrt", "1 / sqrt(x).")
erfinv: Unary = _applying(transcendental.erfinv, "erfinv", "The inverse error function.")
sigmoid: Unary = _applying(activations.sigmoid, "sigmoid", "1 / (1 + exp(-x)).")
round: Unary = _applying(elementwise.round_half_away, "round", "Round halves away from zero.")
isnan: Unary = _applying(elementwise.classify, "isnan", "Whether x is NaN.", kind="nan")
isinf: Unary = _applying(elementwise.classify, "isinf", "Whether x is infinite.", kind="inf")
isposinf: Unary = _applying(elementwise.classify, "isposinf", "Whether x is +inf.", kind="posinf")
isneginf: Unary = _applying(elementwise.classify, "isneginf", "Whether x is -inf.", kind="neginf")
isfinite: Unary = _applying(elementwise.classify, "isfinite", "Whether x is finite.", kind="finite")
arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh

add: Binary = _binary("add", "x + y.")
subtract: Binary = _binary("subtract", "x - y.", "sub")
multiply: Binary = _binary("multiply", "x * y.", "mul")
divide: Binary = _binary("divide", "x / y, as floats.", "div")
floor_divide: Binary = _binary("floor_divide", "x // y, rounded down.", "floordiv")
mod: Binary = _binary("mod", "x % y, with the sign of y.")
atan2: Binary = _binary("atan2", "The angle of the point whose ordinate comes first.")
maximum: Binary = _binary(
    "maximum", "The greater of x and y, or NaN. At a tie, y gets the gradient."
)
minimum: Binary = _binary(
    "minimum", "The lesser of x and y, or NaN. At a tie, y gets the gradient."
)
bitwise_and: Binary = _binary("bitwise_and", "x & y.", "and")
bitwise_or: Binary = _binary("bitwise_or", "x | y.", "or")
bitwise_xor: Binary = _binary("bitwise_xor", "x ^ y.", "xor")
left_shift: Binary = _binary("left_shift", "x << y.", "shl")
right_shift: Binary = _binary("right_shift", "x >> y.", "shr")
logical_and: Binary = _binary("logical_and", "Whether neither is zero.")
logical_or: Binary = _binary("logical_or", "Whether either is not zero.")
logical_xor: Binary = _binary("logical_xor", "Whether exactly one is zero.")
less: Binary = _binary("less", "x < y.", "lt")
less_equal: Binary = _binary("less_equal", "x <= y.", "le")
greater: Binary = _binary("greater", "x > y.", "lt", swap=True)
greater_equal: Binary = _binary("greater_equal", "x >= y.", "le", swap=True)
equal: Binary = _binary("equal", "x == y, element by element.", "eq")
not_equal: Binary = _binary("not_equal", "x != y, element by element.", "ne")
_power: Binary = _binary("pow", "x ** y.")
sub, mul, div, ne, arctan2 = subtract, multiply, divide, not_equal, atan2


def pow(x: VarLike, y: VarLike) -> Var:
    """x ** y."""
    if isinstance(x, Handle) and type(y) in (int, float) and x._stored.type.dtype.is_float:
        if y in (1, 2, 3, 4, -1, -2):
            return record(elementwise.small_power, x, exponent=int(y))  # type: ignore[arg-type]
        if y == 0.5:
            return sqrt(x)
    return _power(x, y)


def sqr(x: VarLike) -> Var:
    """x * x."""
    x = as_var(x)
    return multiply(x, x)


def hypot(a: VarLike, b: VarLike) -> Var:
    """sqrt(a * a + b * b), without overflow."""
    return record(transcendental.hypot, as_var(a), b)


def deg2rad(x: VarLike) -> Var:
    """Degrees as radians."""
    return multiply(x, math.pi / 180)


def rad2deg(x: VarLike) -> Var:
    """Radians as degrees."""
    return multiply(x, 180 / math.pi)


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
    return _bounded(elementwise.clamp_value_only, as_var(x), left, right)


def safe_log(x: VarLike) -> Var:
    """The logarithm of `x` limited to [1e-30, 1e30], so never infinite."""
    x = as_var(x)
    if x.dtype == "float16":  # which cannot hold the bounds
        return cast(safe_log(cast(x, "float32")), x.dtype)
    return log(safe_clip(x, 1e-30, 1e30))


def ternary(cond: VarLike, x: VarLike, y: VarLike) -> Var:
    """`x` where `cond` is not zero, else `y`."""
    if isinstance(x, Handle):
        _with_number("where", x, y)
    elif isinstance(y, Handle):
        _with_number("where", y, x)
    return record(elementwise.where, as_var(cond), x, y)


def cast(x: VarLike, op: DTypeLike) -> Var:
    """`x` as the dtype `op`."""
    return record(elementwise.cast, as_var(x), dtype=engine_dtype(op))


def caster(dtype: str) -> Unary:
    return _named(lambda x: cast(x, dtype), dtype, f"Cast to {dtype}.")  # type: ignore[no-any-return]


def matmul(a: VarLike, b: VarLike) -> Var:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column."""
    return record(products.matmul, as_var(a), as_var(b))


def type_as(a: VarLike, b: VarLike) -> Var:
    """`a` in the dtype of `b`."""
    return cast(a, as_var(b).dtype)


def _op_named(who: str, name: str, arity: int) -> Callable[..., Var]:
    function: Any = globals()[name] if name in __all__ else None
    if function is None or function.__code__.co_argcount != arity or name == "cast":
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
