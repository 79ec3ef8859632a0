"""Element-wise functions and operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitloom._engine.handles.handle import Handle, apply
from jitloom._engine.maths import activations, elementwise, products
from jitloom._var import tensor
from jitloom._var.creation import check_fits
from jitloom._var.dtypes import DTypeLike, engine_dtype
from jitloom._var.recording import VarLike, as_var, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

Unary = Callable[[Any], "Var"]
Binary = Callable[[Any, Any], "Var"]


def _named(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, doc: str, op_name: str | None = None) -> Unary:
    op = elementwise.UNARY[op_name or name]

    def function(x: VarLike) -> Var:
        result: Var = apply(tensor.Var, op, (x if isinstance(x, Handle) else as_var(x),))
        return result

    return _named(function, name, doc)  # type: ignore[no-any-return]


def _binary(name: str, doc: str, op_name: str | None = None, *, swap: bool = False) -> Binary:
    op = elementwise.BINARY[op_name or name]

    def function(x: VarLike, y: VarLike) -> Var:
        if not isinstance(x, Handle):
            if type(x) is int and isinstance(y, Handle):
                check_fits(name, x, x, y._stored.type.dtype)
            elif not isinstance(y, Handle):
                x = as_var(x)
        elif type(y) is int and not 0 <= y < 128 and name != "divide":
            check_fits(name, y, y, x._stored.type.dtype)
        result: Var = apply(tensor.Var, op, (y, x) if swap else (x, y))
        return result

    return _named(function, name, doc)  # type: ignore[no-any-return]


def reflected(function: Binary) -> Binary:
    return lambda x, y: function(y, x)


def in_place(function: Binary) -> Binary:
    return lambda x, y: x.assign(function(x, y))


negative = _unary("negative", "-x.", "neg")
abs = _unary("abs", "The absolute value.")
sign = _unary("sign", "-1, 0 or 1.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
erf = _unary("erf", "The error function.")
floor = _unary("floor", "Round down, keeping the dtype.")
ceil = _unary("ceil", "Round up, keeping the dtype.")
bitwise_not = _unary("bitwise_not", "~x.", "invert")
logical_not = _unary("logical_not", "Whether x is zero.")

add = _binary("add", "x + y.")
subtract = _binary("subtract", "x - y.", "sub")
multiply = _binary("multiply", "x * y.", "mul")
divide = _binary("divide", "x / y, as floats.", "div")
floor_divide = _binary("floor_divide", "x // y, rounded down.", "floordiv")
mod = _binary("mod", "x % y, with the sign of y.")
atan2 = _binary("atan2", "The angle of the point whose ordinate comes first.")
maximum = _binary("maximum", "The greater of x and y, or NaN. At a tie, y gets the gradient.")
minimum = _binary("minimum", "The lesser of x and y, or NaN. At a tie, y gets the gradient.")
bitwise_and = _binary("bitwise_and", "x & y.", "and")
bitwise_or = _binary("bitwise_or", "x | y.", "or")
bitwise_xor = _binary("bitwise_xor", "x ^ y.", "xor")
left_shift = _binary("left_shift", "x << y.", "shl")
right_shift = _binary("right_shift", "x >> y.", "shr")
logical_and = _binary("logical_and", "Whether neither is zero.")
logical_or = _binary("logical_or", "Whether either is not zero.")
logical_xor = _binary("logical_xor", "Whether exactly one is zero.")
less = _binary("less", "x < y.", "lt")
less_equal = _binary("less_equal", "x <= y.", "le")
greater = _binary("greater", "x > y.", "lt", swap=True)
greater_equal = _binary("greater_equal", "x >= y.", "le", swap=True)
equal = _binary("equal", "x == y, element by element.", "eq")
not_equal = _binary("not_equal", "x != y, element by element.", "ne")
_power = _binary("pow", "x ** y.")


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


def sigmoid(x: VarLike) -> Var:
    """1 / (1 + exp(-x))."""
    return record(activations.sigmoid, as_var(x))


def clamp(x: VarLike, min_v: VarLike | None = None, max_v: VarLike | None = None) -> Var:
    """Limit `x` to the bounds that are given."""
    return record(elementwise.clamp, as_var(x), min_v, max_v)


def ternary(cond: VarLike, x: VarLike, y: VarLike) -> Var:
    """`x` where `cond` is not zero, else `y`."""
    return record(elementwise.where, as_var(cond), x, y)


def cast(x: VarLike, op: DTypeLike) -> Var:
    """`x` as the dtype `op`."""
    return record(elementwise.cast, as_var(x), dtype=engine_dtype(op))


def caster(dtype: str) -> Unary:
    return _named(lambda x: cast(x, dtype), dtype, f"Cast to {dtype}.")  # type: ignore[no-any-return]


def matmul(a: VarLike, b: VarLike) -> Var:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column."""
    return record(products.matmul, as_var(a), as_var(b))
