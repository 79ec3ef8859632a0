"""The lengths of vectors, and vectors brought to a length."""

from __future__ import annotations

import math

from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import MAXIMUM, common_dtype, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.autocast import full_precision
from jitloom._engine.ops.checks import axes_of
from jitloom._engine.ops.reductions import (
    Axes,
    as_float,
    check_not_empty,
    like,
    safe_sqrt,
    shared_extreme,
)
from jitloom._engine.ops.transcendental import hypot

_NORM_OPS = {"inf": "maximum", "-inf": "minimum"}


def order_of(power: float) -> tuple[str, float | None]:
    """The `order` and the `power` that stand for a p-norm below."""
    if math.isinf(power):
        return str(float(power)), None
    return (str(int(power)), None) if power in (0, 1, 2) else ("any", float(power))


@full_precision
@composite
def norm(
    x: Node, power: Node | None, floor: Node | None, *, order: str, axes: Axes, keepdims: bool
) -> Node:
    """`order` is "0", "1", "2", "inf", "-inf", or "any" for `power`.

    `floor` is the least that the sum of powers may be. At zero, the gradient is zero.
    """
    chosen, working = axes_of("norm", x, axes), as_float(x)
    op, terms = _NORM_OPS.get(order, "add"), working * working if order == "2" else abs(working)
    if op != "add":
        check_not_empty("norm", x, chosen)
    if power is not None:
        terms = _safe_power(terms, power)
    elif order == "0":
        terms = working.ne(0).cast(working.dtype)
    total = meta.reduce(op, terms, chosen, keepdims=keepdims)
    total = total if floor is None else MAXIMUM(floor, total)
    if power is not None:
        return like(_safe_power(total, 1 / power), x)
    return like(safe_sqrt(total) if order == "2" else total, x)


def _safe_power(x: Node, power: Node) -> Node:
    is_zero = x.eq(0)
    return where(is_zero, where(power > 0, 0.0, math.inf), where(is_zero, 1, x) ** power)


@full_precision
@composite
def normalize(x: Node, power: Node | None, floor: Node | None, *, order: str, axes: Axes) -> Node:
    working = as_float(x)
    return like(working / norm(working, power, floor, order=order, axes=axes, keepdims=True), x)


@full_precision
@composite
def limit_norm(x: Node, power: Node | None, limit: Node, *, order: str, axes: Axes) -> Node:
    """`x`, scaled down wherever its `norm` over `axes` is above `limit`."""
    working = as_float(x)
    length = norm(working, power, None, order=order, axes=axes, keepdims=True)
    return like(where(length > limit, working * limit / (length + 1e-7), working), x)


def _length(real: Node, imag: Node | None, power: Node | None, order: str, axes: Axes) -> Node:
    """Of real or complex vectors. Elements that tie for an infinite order share its gradient."""
    sizes = as_float(real) if imag is None else hypot(real, imag)
    if order in _NORM_OPS:
        return shared_extreme(abs(sizes), op=_NORM_OPS[order], axes=axes, keepdims=True)
    return norm(sizes, power, None, order=order, axes=axes, keepdims=True)


@full_precision
@composite
def unit_vectors(
    real: Node, imag: Node | None, power: Node | None, least: Node, *, order: str, axes: Axes
) -> tuple[Node, Node | None]:
    """As `normalize`, but with a floor for the length itself."""
    length = _length(real, imag, power, order, axes)
    length = where(length < least, least, length)
    return like(as_float(real) / length, real), None if imag is None else imag / length


@full_precision
@composite
def with_length(
    real: Node, imag: Node | None, length: Node, *, axes: Axes
) -> tuple[Node, Node | None]:
    """The direction of each vector along `axes`, with the 2-norm `length`."""
    factor = length / _length(real, imag, None, "2", axes)
    result = (real * factor).cast(common_dtype([real, length]))
    return result, None if imag is None else imag * factor
