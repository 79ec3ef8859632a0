"""Reading the settings of layers, which both front ends spell alike."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.windows import Sliding

PerAxis: TypeAlias = int | Sequence[int]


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


def whole(who: str, name: str, value: Any) -> int:
    """A count, which Jittor programs often compute as a float."""
    count = int(value)
    if count != value:
        raise ValueError(f"{who} needs a whole number as {name}, but got {value!r}.")
    return count


def sliding(who: str, rank: int, stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> Sliding:
    return Sliding(
        per_axis(who, "stride", stride, rank),
        per_axis(who, "padding", padding, rank),
        per_axis(who, "dilation", dilation, rank),
    )


def check_choice(who: str, name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{who} got {name}={value!r}; use one of {', '.join(map(repr, choices))}.")


def check_probability(who: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{who} needs a probability from 0 to 1, but got {p}.")
