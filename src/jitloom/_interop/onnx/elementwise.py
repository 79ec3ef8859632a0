"""The element-wise primitives in ONNX's ops, with NumPy's meaning where ONNX's differs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, UINT64, DType, Scalar
from jitloom._interop.onnx.graph import Graph, Value

_SAME_NAME = (
    "neg abs add sub mul div pow floor ceil sqrt exp log erf "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_DIRECT = {name: name.title() for name in _SAME_NAME.split()} | {"rint": "Round"}
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "invert": "Not"}
_EXTREMES = {"maximum": "Max", "minimum": "Min"}
_SEES_SIGN = "lt", "le", "shr", "floordiv", "mod", "maximum", "minimum", "abs", "pow"


def computing_dtype(dtype: DType) -> DType:
    """Runtimes have kernels for few types. Wider integers wrap alike when they are cast back."""
    if dtype.is_float:
        return dtype.working
    return INT32 if dtype is INT32 or dtype.itemsize < 4 else INT64


def apply(g: Graph, name: str, *operands: Value | Scalar) -> Value:
    """The operands broadcast. Python numbers take the dtype of the others."""
    dtype = next(each.dtype for each in operands if isinstance(each, Value))
    if dtype is BOOL and name in _LOGICAL:
        return g.op(_LOGICAL[name], *[g.operand(each, BOOL) for each in operands])
    working = dtype if dtype is UINT64 and name in _SEES_SIGN else computing_dtype(dtype)
    args = [g.operand(each, working) for each in operands]
    if name == "le" and g.opset < 12:
        return apply(g, "or", apply(g, "lt", *args), apply(g, "eq", *args))
    if name in _COMPARISONS:
        return g.op(_COMPARISONS[name], *args, dtype=BOOL)
    if name == "ne":
        return g.negated(apply(g, "eq", *args))
    if name in _EXTREMES and g.opset < 12 and dtype.is_integer:
        result = where(g, apply(g, "lt", *args), *(args[::-1] if name == "maximum" else args))
    elif name in _DECOMPOSED:
        result = _DECOMPOSED[name](g, *args)
    else:
        result = g.op((_DIRECT | _EXTREMES).get(name) or f"Bitwise{_LOGICAL[name]}", *args)
    return g.cast(result, dtype)


def where(g: Graph, condition: Value, a: Value | Scalar, b: Value | Scalar) -> Value:
    dtype = next(each.dtype for each in (a, b) if isinstance(each, Value))
    working = computing_dtype(dtype)
    chosen = g.op("Where", condition, g.operand(a, working), g.operand(b, working), dtype=working)
    return g.cast(chosen, dtype)


def _trunc(g: Graph, x: Value) -> Value:
    return where(g, apply(g, "lt", x, 0), g.op("Ceil", x), g.op("Floor", x))


def _expm1(g: Graph, x: Value) -> Value:
    """Near zero, the logarithm cancels the rounding of the exponential."""
    f = partial(apply, g)
    less = f("sub", grown := f("exp", x), 1)
    near = where(g, f("eq", grown, 1), x, f("mul", less, f("div", x, f("log", grown))))
    return where(g, f("lt", f("abs", x), 1), near, less)


def _log1p(g: Graph, x: Value) -> Value:
    f = partial(apply, g)
    log = f("log", rounded := f("add", x, 1))
    near = where(g, f("eq", rounded, 1), x, f("mul", log, f("div", x, f("sub", rounded, 1))))
    return where(g, f("lt", x, 1), near, log)


def _atan2(g: Graph, y: Value, x: Value) -> Value:
    f = partial(apply, g)
    below, behind = (f("or", f("lt", each, 0), f("lt", f("div", 1, each), 0)) for each in (y, x))
    diagonal = where(g, f("xor", below, behind), g.constant(-1, x.dtype), 1)
    is_diagonal = f("eq", f("abs", x), f("abs", y))  # two zeros or two infinities have no quotient
    slope = where(g, is_diagonal, where(g, f("eq", x, 0), y, diagonal), f("div", y, x))
    turn = where(g, below, g.constant(-math.pi, x.dtype), math.pi)
    return where(g, behind, f("add", f("atan", slope), turn), f("atan", slope))


def _divisor(g: Graph, b: Value) -> Value:
    """An integer division by zero would end the process."""
    is_safe = b.array is not None and b.array.all()
    return b if is_safe else where(g, apply(g, "eq", b, 0), 1, b)


def _mod(g: Graph, a: Value, b: Value) -> Value:
    if a.dtype.is_integer:
        return g.op("Mod", a, _divisor(g, b))
    f, rest = partial(apply, g), g.op("Mod", a, b, fmod=1)
    has_wrong_sign = f("and", f("ne", rest, 0), f("xor", f("lt", rest, 0), f("lt", b, 0)))
    return where(g, has_wrong_sign, f("add", rest, b), rest)


def _floordiv(g: Graph, a: Value, b: Value) -> Value:
    f = partial(apply, g)
    if a.dtype.is_float:
        rest = g.op("Mod", a, b, fmod=1)
        lowered = g.cast(
            f("and", f("ne", rest, 0), f("xor", f("lt", rest, 0), f("lt", b, 0))), a.dtype
        )
        whole = f("sub", f("rint", f("div", f("sub", a, rest), b)), lowered)
        return where(g, f("eq", b, 0), f("div", a, b), whole)
    quotient = g.op("Div", g.op("Sub", a, _mod(g, a, b)), divisor := _divisor(g, b))
    return quotient if divisor is b else where(g, f("eq", b, 0), 0, quotient)


def _shifted(g: Graph, x: Value, count: Value, direction: str) -> Value:
    wide = [g.cast(each, UINT64) for each in (x, count)]
    shifted = g.cast(g.op("BitShift", *wide, direction=direction), x.dtype)
    if count.array is not None and (wide[1].array is not None and (wide[1].array < 64).all()):
        return shifted
    count = g.cast(count, INT64)
    return where(g, apply(g, "or", apply(g, "lt", count, 0), apply(g, "lt", 63, count)), 0, shifted)


def _shr(g: Graph, x: Value, count: Value) -> Value:
    """ONNX shifts only unsigned integers, so a negative one is inverted before and after."""
    if x.dtype is UINT64:
        return _shifted(g, x, count, "RIGHT")
    inverted = apply(g, "sub", -1, _shifted(g, apply(g, "sub", -1, x), count, "RIGHT"))
    return where(g, apply(g, "lt", x, 0), inverted, _shifted(g, x, count, "RIGHT"))


_DECOMPOSED: dict[str, Callable[..., Any]] = {
    "trunc": _trunc,
    "expm1": _expm1,
    "log1p": _log1p,
    "atan2": _atan2,
    "mod": _mod,
    "floordiv": _floordiv,
    "shl": partial(_shifted, direction="LEFT"),
    "shr": _shr,
}
