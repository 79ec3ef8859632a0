"""Built-in functions that call back into their arguments, written out so as to be interpreted."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

NOTHING = object()


def any_(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110 - this is `any`
        if item:
            return True
    return False


def all_(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110 - this is `all`
        if not item:
            return False
    return True


def sum_(items: Iterable[Any], start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Iterable[Any], *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def reduce(function: Callable[[Any, Any], Any], items: Iterable[Any], start: Any = NOTHING) -> Any:
    for item in items:
        start = item if start is NOTHING else function(start, item)
    if start is NOTHING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return start


def extreme(is_max: bool, *args: Any, key: Any = None, default: Any = NOTHING) -> Any:
    best = best_rank = NOTHING
    for item in args[0] if len(args) == 1 else args:
        rank = item if key is None else key(item)
        if best is NOTHING or (rank > best_rank if is_max else rank < best_rank):
            best, best_rank = item, rank
    if best is NOTHING and default is NOTHING:
        raise ValueError("the iterable is empty")
    return default if best is NOTHING else best


def map_(function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
    return (function(*args) for args in zip(*iterables, strict=False))


def filter_(function: Callable[[Any], Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if (item if function is None else function(item)))


def divmod_(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def contains(items: Iterable[Any], wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item is wanted or item == wanted:
            return True
    return False


def are_equal(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    for x, y in zip(a, b, strict=True):  # noqa: SIM110
        if not (x is y or x == y):
            return False
    return True


def by_position(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item
        position += 1


def backward(sequence: Any) -> Iterator[Any]:
    return (sequence[position] for position in range(len(sequence) - 1, -1, -1))


def row(stacked: Any, position: Any, is_number: bool) -> Any:
    return stacked[position].item() if is_number else stacked[position]


def cached_property(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    if instance is None:
        return descriptor
    value = vars(instance)[descriptor.attrname] = descriptor.func(instance)
    return value
