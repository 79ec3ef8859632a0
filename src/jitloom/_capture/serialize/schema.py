"""Checks on what a file says, before any of it is used."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from jitloom._engine.errors import JitloomError
from jitloom.checkpoint._errors import CheckpointError, brief, damaged

T = TypeVar("T")


@contextmanager
def blaming_the_file(what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        JitloomError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(f"{what} is malformed ({type(error).__name__}: {brief(error)})") from None


def of_type(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {type(value).__name__}")
    return value


def whole(value: Any) -> int:
    if not -(1 << 63) <= of_type(int, value) < 1 << 64:
        raise ValueError("an integer has more than 64 bits")
    return int(value)


def position(value: Any, count: int) -> int:
    if not 0 <= of_type(int, value) < count:
        raise IndexError(f"it refers to number {value} of {count}")
    return int(value)


def one_of(names: Collection[str], value: Any) -> str:
    """Our own copy of the name, so that no text of the file goes further."""
    for name in names:
        if name == value:
            return name
    raise ValueError(f"{value!r} is not known")


def scalar(value: Any) -> Any:
    """A bool, an int, a float, a str or None."""
    if type(value) is dict:
        return float.fromhex(value["float"])
    return value if value is None or type(value) in (bool, str) else whole(value)


def number(value: Any) -> Any:
    if not isinstance(found := scalar(value), int | float):
        raise TypeError("expected a number")
    return found
