"""Argument checks that several families share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from jitloom._engine.errors import AxisError, DTypeError, ShapeError
from jitloom._engine.ir.checks import require
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import DType, promote
from jitloom._engine.ir.node import Node


def axis_of(who: str, x: Node, axis: int, *, extra: int = 0) -> int:
    """`axis` counted from the front, in `x` with `extra` more axes."""
    rank = x.ndim + extra
    if not -rank <= axis < rank:
        raise AxisError(f"{who} got axis {axis}, but the input has shape {list(x.shape)}.")
    return axis % rank


def axes_of(who: str, x: Node, axes: Iterable[int] | None, *, extra: int = 0) -> tuple[int, ...]:
    """Distinct axes counted from the front; None means all."""
    if axes is None:
        return tuple(range(x.ndim))
    found = tuple(axis_of(who, x, axis, extra=extra) for axis in axes)
    if len(set(found)) < len(found):
        raise AxisError(f"{who} got an axis twice in {list(axes)}, for shape {list(x.shape)}.")
    return found


def check_shape(who: str, shape: Sequence[int]) -> None:
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"{who} got shape {list(shape)}, but an extent cannot be negative.")


def check_rank(who: str, x: Node, rank: int, layout: str) -> None:
    if x.ndim != rank:
        raise ShapeError(f"{who} expects {layout}, but the input has shape {list(x.shape)}.")


def check_channels(who: str, x: Node, expected: int) -> None:
    if x.ndim < 2 or x.shape[1] != expected:
        raise ShapeError(
            f"{who} expects {expected} channels on axis 1, but the input has shape {list(x.shape)}."
        )


def check_parameter(who: str, name: str, parameter: Node | None, shape: Sequence[int]) -> None:
    if parameter is not None and parameter.shape != tuple(shape):
        raise ShapeError(
            f"{who} expects a {name} of shape {list(shape)}, but got {list(parameter.shape)}."
        )


def check_float(who: str, x: Node) -> None:
    if not x.dtype.is_float:
        raise DTypeError(f"{who} takes floats, but got {x.type}.", hint="Cast it first.")


_DOMAINS: dict[str, Callable[[Node], Node]] = {
    "from 0 to 1": lambda x: (x >= 0) & (x <= 1),
    "at least 0": lambda x: x >= 0,
    "other than 0": lambda x: x.ne(0),
    "finite": lambda x: (x > -math.inf) & (x < math.inf),
}


@composite
def checked(x: Node, *, what: str, domain: str) -> Node:
    """`x`, whose elements are `what` an op needs to lie in one of the `_DOMAINS`."""
    return require(x, _DOMAINS[domain](x), f"{what} must be {domain}")


def in_working_precision(a: Node, b: Node) -> tuple[Node, Node, DType]:
    """Two factors in the dtype that their products are summed in, and the result's dtype."""
    dtype = promote(a.dtype, b.dtype)
    return a.cast(dtype).cast(dtype.working), b.cast(dtype).cast(dtype.working), dtype
