"""A program's Python numbers: each is a constant, or a 0-d bool, int64 or float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._engine.ir.dtypes import BOOL, FLOAT64, INT64, DType, Scalar
from jitloom._interop.onnx.elementwise import apply, where
from jitloom._interop.onnx.graph import Graph, UnsupportedError, Value

Number: TypeAlias = Value | Scalar

_RENAMED = {"lshift": "shl", "rshift": "shr", "min": "minimum", "max": "maximum", "same": "eq"}
_OF_FLOATS = {"truediv": "div", "fabs": "abs"} | {
    name: name for name in ("sqrt", "exp", "log", "log1p", "sin", "cos", "tan", "tanh")
}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "int": "trunc", "round": "rint"}
_NEUTRAL = {"add": 0, "mul": 1, "both": True}


def dtype_of(*numbers: Number) -> DType:
    """That of the widest."""
    kinds = {bool: BOOL, int: INT64, float: FLOAT64}
    dtypes = [each.dtype if isinstance(each, Value) else kinds[type(each)] for each in numbers]
    return max(dtypes, key=lambda dtype: dtype.category)


def calculate(g: Graph, name: str, *operands: Any) -> Any:
    """One of `FUNCTIONS`."""
    values = [each for each in operands if isinstance(each, Value)]
    if not values:
        return FUNCTIONS[name](*operands)
    if name in _NEUTRAL and values[0].dtype is (BOOL if name == "both" else INT64):
        constant = [each for each in operands if not isinstance(each, Value)]
        if list(map(repr, constant)) == [repr(_NEUTRAL[name])]:
            return values[0]
    if name in _COMPOSED:
        return _COMPOSED[name](partial(calculate, g), g, *operands)
    if name in _ROUNDINGS and len(operands) == 1:
        (x,) = values
        return g.cast(apply(g, _ROUNDINGS[name], x) if x.dtype.is_float else x, INT64)
    if name == "round":
        raise UnsupportedError("ONNX cannot round a number to decimal places")
    dtype = FLOAT64 if name in _OF_FLOATS else dtype_of(*operands)
    dtype = INT64 if dtype is BOOL and name not in ("and", "or", "xor", "min", "max") else dtype
    args, op = (
        [g.operand(x, dtype) for x in operands],
        _OF_FLOATS.get(name) or _RENAMED.get(name, name),
    )
    return apply(g, op, *args) if len(args) < 3 else reduce(partial(apply, g, op), args)


def choose(g: Graph, test: Number, a: Number, b: Number) -> Number:
    if not isinstance(test, Value):
        return a if test else b
    if not isinstance(a, Value) and repr(a) == repr(b):
        return a
    return where(g, g.cast(test, BOOL), g.operand(a, dtype := dtype_of(a, b)), g.operand(b, dtype))


def all_of(g: Graph, tests: Sequence[Number]) -> Number:
    return reduce(partial(calculate, g, "both"), tests, True)


def any_of(g: Graph, tests: Sequence[Number]) -> Number:
    open_ones = [each for each in tests if isinstance(each, Value)]
    if any(each for each in tests if not isinstance(each, Value)):
        return True
    return reduce(partial(calculate, g, "or"), open_ones) if open_ones else False


def _both(f: Any, g: Graph, a: Number, b: Number) -> Number:
    if any(not isinstance(each, Value) and not each for each in (a, b)):
        return False
    return apply(g, "and", g.operand(a, BOOL), g.operand(b, BOOL))


def _table(f: Any, g: Graph, position: Value, *table: int) -> Value:
    return g.op("Gather", g.constant(table), g.cast(position, INT64))


def _slice_bound(is_stop: bool, f: Any, g: Graph, extent: Number, *bounds: Any) -> Any:
    """As `slice.indices` gives it. The step is a constant."""
    bound, is_forward = bounds[is_stop], (bounds[2] or 1) > 0
    low, high = (0, extent) if is_forward else (-1, f("sub", extent, 1))
    if bound is None:
        return high if is_stop == is_forward else low
    from_front = choose(g, f("lt", bound, 0), f("max", f("add", bound, extent), low), bound)
    return f("min", from_front, high)


def _range_length(f: Any, g: Graph, *bounds: Number) -> Any:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return f("max", f("neg", f("floordiv", f("sub", start, stop), step)), 0)


def _log(f: Any, g: Graph, x: Number, base: Number | None = None) -> Any:
    if base is None:
        return apply(g, "log", g.operand(x, FLOAT64))
    return f("truediv", f("log", x), f("log", base))


_COMPOSED: dict[str, Callable[..., Any]] = {
    "bool": lambda f, g, x: g.cast(x, BOOL),
    "float": lambda f, g, x: g.cast(x, FLOAT64),
    "not": lambda f, g, x: g.negated(g.cast(x, BOOL)),
    "invert": lambda f, g, x: f("sub", -1, x),
    "gt": lambda f, g, a, b: f("lt", b, a),
    "ge": lambda f, g, a, b: f("le", b, a),
    "isnan": lambda f, g, x: f("ne", x, x),
    "isinf": lambda f, g, x: f("eq", f("fabs", x), math.inf),
    "isfinite": lambda f, g, x: f("lt", f("fabs", x), math.inf),
    "log": _log,
    "log2": partial(_log, base=2),
    "log10": partial(_log, base=10),
    "both": _both,
    "choose": _table,
    "range_length": _range_length,
    "slice_start": partial(_slice_bound, False),
    "slice_stop": partial(_slice_bound, True),
}
