"""Powers and exponentials of real and of complex matrices, made of products."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, INT32
from jitloom._engine.ir.elementwise import CEIL, LOG, constant, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index, reduce
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.planar import Planar

_TERMS = 18
"""Of the exponential series. With a norm of at most 1, the rest is below float64's rounding."""


def _check_square(who: str, x: Node) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"{who} needs square matrices, but got shape {list(x.shape)}.")


def _identity_like(x: Node) -> Planar:
    row, column = space = axes_over(*x.shape[-2:])
    is_diagonal = index(space, row - column, INT32).eq(0)
    return Planar(broadcast_to(is_diagonal.cast(x.dtype), x.shape))


def _power(x: Planar, exponent: int) -> Planar:
    if exponent < 2:
        return x if exponent else _identity_like(x.real)
    half = _power(x, exponent // 2)
    return half @ half @ x if exponent % 2 else half @ half


@composite
def power(real: Node, imag: Node | None, *, exponent: int) -> tuple[Node, Node | None]:
    """By repeated squaring. `exponent` is at least 0."""
    _check_square("matrix_power", real)
    result = _power(Planar(real, imag), exponent)
    return (result.real, None) if imag is None else result.parts


def _halvings(x: Planar) -> Node:
    """For each matrix, how often to halve it for a norm of at most 1; 0 if that cannot help."""
    sizes = abs(x.real) if x.imag is None else abs(x.real) + abs(x.imag)
    columns = reduce("add", detach(sizes).cast(FLOAT64), [sizes.ndim - 2], keepdims=True)
    norm = reduce("maximum", columns, [sizes.ndim - 1], keepdims=True)
    return where((norm > 1) & (norm < math.inf), CEIL(LOG(norm) / math.log(2)), 0)


@composite
def most_halvings(real: Node, imag: Node | None) -> Node:
    """The `squarings` of `exponential`."""
    _check_square("matrix_exp", real)
    check_float("matrix_exp", real)
    if real.size == 0:
        return constant(0, INT32)
    return reduce("maximum", _halvings(Planar(real, imag)), range(real.ndim)).cast(INT32)


@composite
def exponential(real: Node, imag: Node | None, *, squarings: int) -> tuple[Node, Node | None]:
    """The series of each matrix scaled down, squared as often as that one was halved."""
    x = Planar(real, imag).map(lambda part: part.cast(FLOAT64))
    halvings, unit = _halvings(x), _identity_like(x.real)
    small, result = x * 0.5**halvings, unit
    for term in range(_TERMS, 0, -1):
        result = unit + small @ result * (1 / term)
    for done in range(squarings):
        is_due = (halvings > done).cast(FLOAT64)
        result = result @ (result * is_due + unit * (1 - is_due))
    result = result.map(lambda part: part.cast(real.dtype))
    return result.real, result.imag
