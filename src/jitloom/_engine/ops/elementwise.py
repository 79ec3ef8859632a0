"""The element-wise primitives as composites, and the few ops made directly of them."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.ir import elementwise as ops
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import BOOL, DType
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ops.autocast import full_precision
from jitloom._engine.ops.shapes import sum_to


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


@composite
def cast(x: Node, *, dtype: DType) -> Node:
    return x.cast(dtype)


@full_precision
@composite
def small_power(x: Node, *, exponent: int) -> Node:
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
def clamp_value_only(x: Node, low: Node | None, high: Node | None) -> Node:
    """`clamp`, but the whole gradient passes as if nothing had been limited."""
    return clamp(x, low, high)


@clamp_value_only.gradient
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
