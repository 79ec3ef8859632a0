"""Sums, extremes and moments over axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.algebra import ravel
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, INT32, INT64, DType
from jitloom._engine.ir.elementwise import SQRT, common_dtype, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.autocast import full_precision
from jitloom._engine.ops.checks import axes_of

Axes = tuple[int, ...] | None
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


def count_of(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def check_not_empty(who: str, x: Node, axes: Sequence[int]) -> None:
    if count_of(x, axes) == 0:
        raise ShapeError(f"{who} over axes {list(axes)} of shape {list(x.shape)} has no elements.")


@full_precision
@composite
def reduce(x: Node, *, op: str, axes: Axes, keepdims: bool, dtype: DType | None = None) -> Node:
    """`x` is cast to `dtype` first."""
    chosen = axes_of({"add": "sum", "mul": "prod"}.get(op, op), x, axes)
    if op in ("maximum", "minimum"):
        check_not_empty(op, x, chosen)
    return meta.reduce(op, x if dtype is None else x.cast(dtype), chosen, keepdims=keepdims)


@full_precision
@composite
def shared_extreme(x: Node, *, op: str, axes: Axes, keepdims: bool) -> Node:
    """`op` is "maximum" or "minimum". The elements that tie divide its gradient among them."""
    return reduce(x, op=op, axes=axes, keepdims=keepdims)


@shared_extreme.gradient
def _(grad: Node, out: Node, x: Node, *, axes: Axes, **_: object) -> list[Node]:
    chosen = axes_of("max", x, axes)
    kept = [1 if axis in chosen else extent for axis, extent in enumerate(x.shape)]
    wins = x.eq(meta.reshape(out, kept)) | x.ne(x)
    winners = meta.reduce("add", wins.cast(INT32), chosen, keepdims=True)
    return [where(wins, meta.reshape(grad, kept) / winners, 0)]


@full_precision
@composite
def mean(x: Node, *, axes: Axes, keepdims: bool) -> Node:
    chosen = axes_of("mean", x, axes)
    total = meta.reduce("add", as_float(x), chosen, keepdims=keepdims)
    return like(total / count_of(x, chosen), x)


@full_precision
@composite
def variance(x: Node, *, axes: Axes, keepdims: bool, correction: int) -> Node:
    """In two passes, so that a large mean does not cancel it away."""
    chosen, working = axes_of("variance", x, axes), as_float(x)
    deviation = working - mean(working, axes=chosen, keepdims=True)
    squares = meta.reduce("add", deviation * deviation, chosen, keepdims=keepdims)
    return like(squares / max(count_of(x, chosen) - correction, 0), x)


def safe_sqrt(x: Node) -> Node:
    """The square root, with a gradient of zero at zero."""
    is_zero = x.eq(0)
    return where(is_zero, 0, SQRT(where(is_zero, 1, x)))


@full_precision
@composite
def standard_deviation(x: Node, *, axes: Axes, keepdims: bool, correction: int) -> Node:
    spread = variance(as_float(x), axes=axes, keepdims=keepdims, correction=correction)
    return like(safe_sqrt(spread), x)


def position_over(x: Node, axes: Sequence[int]) -> Node:
    """Each element's own position, counted row-major over `axes`."""
    space = meta.axes_over(*x.shape)
    flat = ravel([space[axis] for axis in axes], [x.shape[axis] for axis in axes])
    return meta.index(space, flat, INT32 if count_of(x, axes) < 1 << 31 else INT64)


def first_position(x: Node, extreme: Node, axes: Sequence[int]) -> Node:
    """The least `position_over` at which `x` equals `extreme`, or is NaN."""
    position, count = position_over(x, axes), count_of(x, axes)
    wins = x.eq(extreme) | x.ne(x)
    return meta.reduce("minimum", where(wins, position, count - 1), axes, keepdims=True)


@full_precision
@composite
def arg_reduce(x: Node, *, op: str, axes: Axes, keepdims: bool, dtype: DType) -> tuple[Node, Node]:
    """The extreme and its first position, which alone gets the gradient."""
    chosen = axes_of(f"arg{op[:3]}", x, axes)
    check_not_empty(f"arg{op[:3]}", x, chosen)
    extreme = meta.reduce(op, x, chosen, keepdims=True)
    position = first_position(x, extreme, chosen).cast(dtype)
    shape = [n for axis, n in enumerate(extreme.shape) if keepdims or axis not in chosen]
    return meta.reshape(extreme, shape), meta.reshape(position, shape)


@arg_reduce.gradient
def _(grad: Node, out: Node, x: Node, position: Node, *, axes: Axes, **_: object) -> list[Node]:
    chosen, space = axes_of("arg_reduce", x, axes), meta.axes_over(*x.shape)
    kept = [1 if axis in chosen else extent for axis, extent in enumerate(x.shape)]
    flat = ravel([space[axis] for axis in chosen], [x.shape[axis] for axis in chosen])
    is_winner = meta.index(space, flat, position.dtype).eq(meta.reshape(position, kept))
    return [where(is_winner, meta.reshape(grad, kept), 0)]
