"""Argument checks that several families share, and the settings that layers take."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jitloom._engine.errors import AxisError, DTypeError, ShapeError
from jitloom._engine.ir.checks import require
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.purity import pure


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


@pure
def check_shape(who: str, shape: Sequence[int]) -> None:
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"{who} got shape {list(shape)}, but an extent cannot be negative.")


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


PerAxis: TypeAlias = int | Sequence[int]


@pure
def per_axis(who: str, name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * rank
    if type(value) is tuple and len(value) == rank and all(type(n) is int for n in value):
        return value  # as layers keep it, and pass it on each call
    given: Any = value.tolist() if hasattr(value, "tolist") else value
    try:
        values = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise TypeError(f"{who}'s {name} expects integers, but got {value!r}.") from None
    if len(values) not in (1, rank):
        raise ShapeError(f"{who} needs one {name} or {rank}, but got {list(values)}.")
    return values * (rank // len(values))


def as_int(who: str, name: str, value: Any) -> int:
    """A count, which Jittor programs often compute as a float."""
    count = int(value)
    if count != value:
        raise ValueError(f"{who} needs a whole number as {name}, but got {value!r}.")
    return count


def check_choice(who: str, name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{who} got {name}={value!r}; use one of {', '.join(map(repr, choices))}.")


def check_probability(who: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{who} needs a probability from 0 to 1, but got {p}.")
