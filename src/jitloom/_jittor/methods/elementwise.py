"""Element-wise functions, operators and casts.

A decorator gives most of them their body. The `def` holds the signature and the docstring, where
editors can read them, and a call still goes straight to the engine.
"""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return, empty-body"

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import activations, elementwise, products, special
from jitloom._engine.ops.elementwise import BINARY, UNARY
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._jittor.arguments import DTypeLike, check_fits, engine_dtype, is_dtype_name
from jitloom._jittor.flags import automatic_float
from jitloom._jittor.methods.base import VarBase, VarLike, as_var, record, record_product

V = TypeVar("V", bound="Elementwise[Any]")
F = TypeVar("F", bound=Callable[..., Any])
Operator: TypeAlias = Callable[[Any, Any], V]
_NEED_NO_CHECK = (TensorBase, float)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NOT_IN_THE_DTYPE = ("divide", "atan2", "logical_and", "logical_or", "logical_xor")


def unary_op(op: Composite[..., Any], **attributes: Any) -> Callable[[F], F]:
    fixed = tuple(attributes.items())

    def define(declared: F) -> F:
        def body(x: VarLike[V]) -> Any:
            return apply(VarBase._Var, op, (x if isinstance(x, TensorBase) else as_var(x),), fixed)

        return _named_like(declared, body)

    return define


def binary_op(op: Composite[..., Any], *, swap: bool = False) -> Callable[[F], F]:
    def define(declared: F) -> F:
        name = declared.__name__.lstrip("_")

        def body(x: VarLike[V], y: VarLike[V]) -> Any:
            if not isinstance(x, TensorBase):
                y, x = check_scalar(name, y, x) if isinstance(y, TensorBase) else (y, as_var(x))
            elif not isinstance(y, _NEED_NO_CHECK) and not (type(y) is int and 0 <= y < 128):
                x, y = check_scalar(name, x, y)
            return apply(VarBase._Var, op, (y, x) if swap else (x, y))

        return _named_like(declared, body)

    return define


def _named_like(declared: F, body: Any) -> F:
    """Not by `functools.wraps`, whose `__wrapped__` would lead to a function with no body."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        setattr(body, name, getattr(declared, name))
    function: F = body
    return function


def check_scalar(who: str, x: Any, other: Any) -> tuple[Any, Any]:
    """An integer that `x` cannot hold raises, unless the result need not hold it either."""
    dtype = x._stored.type.dtype
    if isinstance(other, TensorBase) or not (
        dtype.is_integer and isinstance(other, int | np.integer)
    ):
        return x, other
    number = other if isinstance(other, bool) else int(other)
    if who in _COMPARISONS and not dtype.limits[0] <= number <= dtype.limits[1]:
        return x.cast("float64" if dtype.itemsize == 8 else "int64"), number
    if who not in _NOT_IN_THE_DTYPE:
        check_fits(who, number, number, dtype)
    return x, number


def _reflected_and_inplace(operator: Callable[[Any, Any], V]) -> tuple[Operator[V], Operator[V]]:
    def inplace(x: V, y: Any) -> V:
        with LOCK:
            return x.assign(operator(x, y))

    return lambda x, y: operator(y, x), inplace


def _bounded(op: Composite[..., Any], x: V, low: Any, high: Any) -> V:
    """An integer bound that the dtype cannot reach limits nothing, and must not wrap around."""
    dtype = x._stored.type.dtype
    if dtype.is_integer and isinstance(low, int | np.integer):
        low = max(int(low), dtype.limits[0])
        check_fits("clamp", low, low, dtype)
    if dtype.is_integer and isinstance(high, int | np.integer):
        high = min(int(high), dtype.limits[1])
        check_fits("clamp", high, high, dtype)
    return record(op, x, low, high)


def _op_named(who: str, name: str, arity: int) -> Callable[..., Any]:
    function: Any = vars(Elementwise).get(name)
    is_ours = callable(function) and not name.startswith("_")
    if not is_ours or function.__code__.co_argcount != arity or name in ("cast", "astype", "unary"):
        raise ValueError(f"{who} got {name!r}, which is no element-wise op of {arity} operands.")
    return function


class Elementwise(VarBase[V]):
    @unary_op(UNARY["neg"])
    def negative(x: VarLike[V]) -> V:
        """-x."""

    @unary_op(UNARY["abs"])
    def abs(x: VarLike[V]) -> V:
        """The absolute value."""

    @unary_op(UNARY["sign"])
    def sign(x: VarLike[V]) -> V:
        """-1, 0 or 1."""

    @unary_op(UNARY["sqrt"])
    def sqrt(x: VarLike[V]) -> V:
        """The square root."""

    @unary_op(UNARY["exp"])
    def exp(x: VarLike[V]) -> V:
        """e to the power x."""

    @unary_op(UNARY["log"])
    def log(x: VarLike[V]) -> V:
        """The natural logarithm."""

    @unary_op(UNARY["sin"])
    def sin(x: VarLike[V]) -> V:
        """The sine."""

    @unary_op(UNARY["cos"])
    def cos(x: VarLike[V]) -> V:
        """The cosine."""

    @unary_op(UNARY["tan"])
    def tan(x: VarLike[V]) -> V:
        """The tangent."""

    @unary_op(UNARY["asin"])
    def asin(x: VarLike[V]) -> V:
        """The inverse sine."""

    @unary_op(UNARY["acos"])
    def acos(x: VarLike[V]) -> V:
        """The inverse cosine."""

    @unary_op(UNARY["atan"])
    def atan(x: VarLike[V]) -> V:
        """The inverse tangent."""

    @unary_op(UNARY["sinh"])
    def sinh(x: VarLike[V]) -> V:
        """The hyperbolic sine."""

    @unary_op(UNARY["cosh"])
    def cosh(x: VarLike[V]) -> V:
        """The hyperbolic cosine."""

    @unary_op(UNARY["tanh"])
    def tanh(x: VarLike[V]) -> V:
        """The hyperbolic tangent."""

    @unary_op(UNARY["asinh"])
    def asinh(x: VarLike[V]) -> V:
        """The inverse hyperbolic sine."""

    @unary_op(UNARY["acosh"])
    def acosh(x: VarLike[V]) -> V:
        """The inverse hyperbolic cosine."""

    @unary_op(UNARY["atanh"])
    def atanh(x: VarLike[V]) -> V:
        """The inverse hyperbolic tangent."""

    @unary_op(UNARY["erf"])
    def erf(x: VarLike[V]) -> V:
        """The error function."""

    @unary_op(UNARY["floor"])
    def floor(x: VarLike[V]) -> V:
        """Round down, keeping the dtype."""

    @unary_op(UNARY["ceil"])
    def ceil(x: VarLike[V]) -> V:
        """Round up, keeping the dtype."""

    @unary_op(UNARY["invert"])
    def bitwise_not(x: VarLike[V]) -> V:
        """~x."""

    @unary_op(UNARY["logical_not"])
    def logical_not(x: VarLike[V]) -> V:
        """Whether x is zero."""

    @unary_op(UNARY["expm1"])
    def expm1(x: VarLike[V]) -> V:
        """exp(x) - 1, accurate near zero."""

    @unary_op(UNARY["log1p"])
    def log1p(x: VarLike[V]) -> V:
        """log(1 + x), accurate near zero."""

    @unary_op(elementwise.log2)
    def log2(x: VarLike[V]) -> V:
        """The logarithm to base 2."""

    @unary_op(elementwise.rsqrt)
    def rsqrt(x: VarLike[V]) -> V:
        """1 / sqrt(x)."""

    @unary_op(special.erfinv)
    def erfinv(x: VarLike[V]) -> V:
        """The inverse error function."""

    @unary_op(activations.sigmoid)
    def sigmoid(x: VarLike[V]) -> V:
        """1 / (1 + exp(-x))."""

    @unary_op(elementwise.round_half_away)
    def round(x: VarLike[V]) -> V:
        """Round halves away from zero."""

    @unary_op(elementwise.classify, kind="nan")
    def isnan(x: VarLike[V]) -> V:
        """Whether x is NaN."""

    @unary_op(elementwise.classify, kind="inf")
    def isinf(x: VarLike[V]) -> V:
        """Whether x is infinite."""

    @unary_op(elementwise.classify, kind="posinf")
    def isposinf(x: VarLike[V]) -> V:
        """Whether x is +inf."""

    @unary_op(elementwise.classify, kind="neginf")
    def isneginf(x: VarLike[V]) -> V:
        """Whether x is -inf."""

    @unary_op(elementwise.classify, kind="finite")
    def isfinite(x: VarLike[V]) -> V:
        """Whether x is finite."""

    @binary_op(BINARY["add"])
    def add(x: VarLike[V], y: VarLike[V]) -> V:
        """x + y."""

    @binary_op(BINARY["sub"])
    def subtract(x: VarLike[V], y: VarLike[V]) -> V:
        """x - y."""

    @binary_op(BINARY["mul"])
    def multiply(x: VarLike[V], y: VarLike[V]) -> V:
        """x * y."""

    @binary_op(BINARY["div"])
    def divide(x: VarLike[V], y: VarLike[V]) -> V:
        """x / y, as floats."""

    @binary_op(BINARY["floordiv"])
    def floor_divide(x: VarLike[V], y: VarLike[V]) -> V:
        """x // y, rounded down."""

    @binary_op(BINARY["mod"])
    def mod(x: VarLike[V], y: VarLike[V]) -> V:
        """x % y, with the sign of y."""

    def atan2(y: VarLike[V], x: VarLike[V]) -> V:
        """The angle of the point (x, y)."""
        return Elementwise._atan2(y, x)

    @binary_op(BINARY["atan2"])
    def _atan2(x: VarLike[V], y: VarLike[V]) -> V:
        """Takes the ordinate first."""

    @binary_op(BINARY["maximum"])
    def maximum(x: VarLike[V], y: VarLike[V]) -> V:
        """The greater of x and y, or NaN. At a tie, y gets the gradient."""

    @binary_op(BINARY["minimum"])
    def minimum(x: VarLike[V], y: VarLike[V]) -> V:
        """The lesser of x and y, or NaN. At a tie, y gets the gradient."""

    @binary_op(BINARY["and"])
    def bitwise_and(x: VarLike[V], y: VarLike[V]) -> V:
        """x & y."""

    @binary_op(BINARY["or"])
    def bitwise_or(x: VarLike[V], y: VarLike[V]) -> V:
        """x | y."""

    @binary_op(BINARY["xor"])
    def bitwise_xor(x: VarLike[V], y: VarLike[V]) -> V:
        """x ^ y."""

    @binary_op(BINARY["shl"])
    def left_shift(x: VarLike[V], y: VarLike[V]) -> V:
        """x << y."""

    @binary_op(BINARY["shr"])
    def right_shift(x: VarLike[V], y: VarLike[V]) -> V:
        """x >> y."""

    @binary_op(BINARY["logical_and"])
    def logical_and(x: VarLike[V], y: VarLike[V]) -> V:
        """Whether neither is zero."""

    @binary_op(BINARY["logical_or"])
    def logical_or(x: VarLike[V], y: VarLike[V]) -> V:
        """Whether either is not zero."""

    @binary_op(BINARY["logical_xor"])
    def logical_xor(x: VarLike[V], y: VarLike[V]) -> V:
        """Whether exactly one is zero."""

    @binary_op(BINARY["lt"])
    def less(x: VarLike[V], y: VarLike[V]) -> V:
        """x < y."""

    @binary_op(BINARY["le"])
    def less_equal(x: VarLike[V], y: VarLike[V]) -> V:
        """x <= y."""

    @binary_op(BINARY["lt"], swap=True)
    def greater(x: VarLike[V], y: VarLike[V]) -> V:
        """x > y."""

    @binary_op(BINARY["le"], swap=True)
    def greater_equal(x: VarLike[V], y: VarLike[V]) -> V:
        """x >= y."""

    @binary_op(BINARY["eq"])
    def equal(x: VarLike[V], y: Any) -> V:
        """x == y, element by element."""

    @binary_op(BINARY["ne"])
    def not_equal(x: VarLike[V], y: Any) -> V:
        """x != y, element by element."""

    arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh
    sub, mul, div, ne, arctan2 = subtract, multiply, divide, not_equal, atan2

    @binary_op(BINARY["pow"])
    def _power(x: VarLike[V], y: VarLike[V]) -> V:
        """x ** y, for any exponent."""

    def pow(x: VarLike[V], y: VarLike[V]) -> V:
        """x ** y."""
        if isinstance(x, TensorBase) and type(y) in (int, float) and x._stored.type.dtype.is_float:
            if y in (1, 2, 3, 4, -1, -2):
                return record(elementwise.integer_power, x, exponent=int(y))  # type: ignore[arg-type]
            if y == 0.5:
                return Elementwise.sqrt(x)
        return Elementwise._power(x, y)

    def sqr(x: VarLike[V]) -> V:
        """x * x."""
        x = as_var(x)
        return Elementwise.multiply(x, x)

    def hypot(a: VarLike[V], b: VarLike[V]) -> V:
        """sqrt(a * a + b * b), without overflow."""
        return record(elementwise.hypot, as_var(a), b)

    def deg2rad(x: VarLike[V]) -> V:
        """Degrees as radians."""
        return record(elementwise.deg2rad, as_var(x))

    def rad2deg(x: VarLike[V]) -> V:
        """Radians as degrees."""
        return record(elementwise.rad2deg, as_var(x))

    def floor_int(x: VarLike[V]) -> V:
        """`floor`, as int32."""
        return Elementwise.cast(Elementwise.floor(x), "int32")

    def ceil_int(x: VarLike[V]) -> V:
        """`ceil`, as int32."""
        return Elementwise.cast(Elementwise.ceil(x), "int32")

    def round_int(x: VarLike[V]) -> V:
        """`round`, as int32."""
        return Elementwise.cast(Elementwise.round(x), "int32")

    def clamp(x: VarLike[V], min_v: VarLike[V] | None = None, max_v: VarLike[V] | None = None) -> V:
        """Limit `x` to the bounds that are given."""
        return _bounded(elementwise.clamp, as_var(x), min_v, max_v)

    def safe_clip(x: VarLike[V], left: float | None = None, right: float | None = None) -> V:
        """`clamp`, but the gradient also reaches the elements that were limited."""
        return _bounded(elementwise.clamp_straight_through, as_var(x), left, right)

    def safe_log(x: VarLike[V]) -> V:
        """The logarithm of `x` limited to [1e-30, 1e30], so never infinite."""
        x = as_var(x)
        if x.dtype == "float16":  # which cannot hold the bounds
            return Elementwise.cast(Elementwise.safe_log(Elementwise.cast(x, "float32")), x.dtype)
        return Elementwise.log(Elementwise.safe_clip(x, 1e-30, 1e30))

    def ternary(cond: VarLike[V], x: VarLike[V], y: VarLike[V]) -> V:
        """`x` where `cond` is not zero, else `y`."""
        if isinstance(x, TensorBase):
            check_scalar("where", x, y)
        elif isinstance(y, TensorBase):
            check_scalar("where", y, x)
        return record(elementwise.where, as_var(cond), x, y)

    def cast(x: VarLike[V], op: DTypeLike) -> V:
        """`x` as the dtype `op`."""
        return record(elementwise.cast, as_var(x), dtype=engine_dtype(op))

    def matmul(a: VarLike[V], b: VarLike[V]) -> V:
        """The matrix product. Leading axes broadcast, and a vector is a row or a column."""
        return record_product(products.matmul, a, b)

    def type_as(a: VarLike[V], b: VarLike[V]) -> V:
        """`a` in the dtype of `b`."""
        return Elementwise.cast(a, as_var(b).dtype)

    def unary(x: VarLike[V], op: Any) -> V:
        """Apply the element-wise function of that name, or cast to the dtype of that name."""
        if not isinstance(op, str) or is_dtype_name(op):
            return Elementwise.cast(x, op)
        return _op_named("unary", op, 1)(x)

    def binary(x: VarLike[V], y: VarLike[V], p: str) -> V:
        """Apply the element-wise function of that name."""
        return _op_named("binary", p, 2)(x, y)

    def log_sigmoid(x: VarLike[V]) -> V:
        """`log(sigmoid(x))`, without overflow."""
        return record(activations.log_sigmoid, as_var(x))

    astype = cast
    __neg__, __abs__, __invert__ = negative, abs, bitwise_not
    __lt__, __le__, __gt__, __ge__ = less, less_equal, greater, greater_equal
    __add__, __sub__, __mul__, __truediv__ = add, subtract, multiply, divide
    __floordiv__, __mod__, __pow__, __matmul__ = floor_divide, mod, pow, matmul
    __and__, __or__, __xor__ = bitwise_and, bitwise_or, bitwise_xor
    __lshift__, __rshift__ = left_shift, right_shift
    __radd__, __iadd__ = _reflected_and_inplace(add)
    __rsub__, __isub__ = _reflected_and_inplace(subtract)
    __rmul__, __imul__ = _reflected_and_inplace(multiply)
    __rtruediv__, __itruediv__ = _reflected_and_inplace(divide)
    __rfloordiv__, __ifloordiv__ = _reflected_and_inplace(floor_divide)
    __rmod__, __imod__ = _reflected_and_inplace(mod)
    __rpow__, __ipow__ = _reflected_and_inplace(pow)
    __rmatmul__, __imatmul__ = _reflected_and_inplace(matmul)
    __rand__, __iand__ = _reflected_and_inplace(bitwise_and)
    __ror__, __ior__ = _reflected_and_inplace(bitwise_or)
    __rxor__, __ixor__ = _reflected_and_inplace(bitwise_xor)
    __rlshift__, __ilshift__ = _reflected_and_inplace(left_shift)
    __rrshift__, __irshift__ = _reflected_and_inplace(right_shift)


class Casts(Elementwise[V]):
    """A class of their own, since their names hide the builtins in annotations."""

    def bool(x: V) -> V:
        """Cast to bool."""
        return Elementwise.cast(x, "bool")

    def int8(x: V) -> V:
        """Cast to int8."""
        return Elementwise.cast(x, "int8")

    def int16(x: V) -> V:
        """Cast to int16."""
        return Elementwise.cast(x, "int16")

    def int32(x: V) -> V:
        """Cast to int32."""
        return Elementwise.cast(x, "int32")

    def int64(x: V) -> V:
        """Cast to int64."""
        return Elementwise.cast(x, "int64")

    def uint8(x: V) -> V:
        """Cast to uint8."""
        return Elementwise.cast(x, "uint8")

    def uint16(x: V) -> V:
        """Cast to uint16."""
        return Elementwise.cast(x, "uint16")

    def uint32(x: V) -> V:
        """Cast to uint32."""
        return Elementwise.cast(x, "uint32")

    def uint64(x: V) -> V:
        """Cast to uint64."""
        return Elementwise.cast(x, "uint64")

    def float16(x: V) -> V:
        """Cast to float16."""
        return Elementwise.cast(x, "float16")

    def bfloat16(x: V) -> V:
        """Cast to bfloat16."""
        return Elementwise.cast(x, "bfloat16")

    def float32(x: V) -> V:
        """Cast to float32."""
        return Elementwise.cast(x, "float32")

    def float64(x: V) -> V:
        """Cast to float64."""
        return Elementwise.cast(x, "float64")

    def float_auto(x: VarLike[V]) -> V:
        """Cast to `flags.amp_dtype` if mixed precision is on, and otherwise to float32."""
        return as_var(x).cast(automatic_float())

    int = long = int32
    half, float, double = float16, float32, float64
