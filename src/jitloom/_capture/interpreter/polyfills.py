"""Polyfills: Python versions of the built-ins that call back into their arguments."""

from __future__ import annotations

import copyreg
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

NOTHING = object()
_COMPENSATED = (int, float) if sys.version_info >= (3, 14) else (float,)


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


def compensated_sum(numbers: Iterable[Any], total: Any) -> Any:
    """`sum` of ints and floats from Python 3.12 on: it adds up its rounding errors too.

    Each error is found by TwoSum, which tests no number, and so leaves no guard or branch.
    """
    error = 0.0
    for number in numbers:
        before, total = total, total + number
        if isinstance(before, float) and isinstance(number, _COMPENSATED):
            added = total - before
            error += (before - (total - added)) + (number - added)
    if isinstance(total, float) and math.isfinite(error):
        return total - (0.0 - error)  # which keeps the sign of a zero
    return total


def product(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def reduce(function: Any, items: Iterable[Any], /, initial: Any = NOTHING) -> Any:
    for item in items:
        initial = item if initial is NOTHING else function(initial, item)
    if initial is NOTHING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


def extreme(is_max: bool, *args: Any, key: Any = None, default: Any = NOTHING) -> Any:
    best = best_rank = NOTHING
    for item in args[0] if len(args) == 1 else args:
        rank = item if key is None else key(item)
        if best is NOTHING or (rank > best_rank if is_max else rank < best_rank):
            best, best_rank = item, rank
    if best is NOTHING and default is NOTHING:
        raise ValueError("the iterable is empty")
    return default if best is NOTHING else best


def map_(function: Any, /, *iterables: Iterable[Any], strict: bool = False) -> Iterator[Any]:
    return (function(*args) for args in zip(*iterables, strict=strict))


def filter_(function: Callable[[Any], Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if (item if function is None else function(item)))


def filterfalse(function: Callable[[Any], Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if not (item if function is None else function(item)))


def starmap(function: Any, items: Iterable[Any]) -> Iterator[Any]:
    return (function(*args) for args in items)


def compress(data: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    return (item for item, is_kept in zip(data, selectors, strict=False) if is_kept)


def takewhile(function: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not function(item):
            return
        yield item


def dropwhile(function: Any, items: Iterable[Any]) -> Iterator[Any]:
    is_dropping = True
    for item in items:
        is_dropping = is_dropping and bool(function(item))
        if not is_dropping:
            yield item


def until(function: Any, sentinel: Any) -> Iterator[Any]:
    while not ((item := function()) is sentinel or sentinel == item):
        yield item


def count_elements(counts: Any, items: Iterable[Any]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def divmod_(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def contains(items: Iterable[Any], wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item is wanted or item == wanted:
            return True
    return False


def index(items: Iterable[Any], wanted: Any) -> int:
    for position, item in enumerate(items):
        if item is wanted or item == wanted:
            return position
    raise ValueError("it is not in the sequence")


def count(items: Iterable[Any], wanted: Any) -> int:
    return sum(1 if item is wanted or item == wanted else 0 for item in items)


def are_equal(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    for x, y in zip(a, b, strict=True):  # noqa: SIM110
        if not (x is y or x == y):
            return False
    return True


def are_equal_dicts(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    for key, x in a.items():  # noqa: SIM110
        if not (key in b and (x is b[key] or x == b[key])):
            return False
    return True


def are_equal_records(names: tuple[str, ...], a: Any, b: Any) -> Any:
    """A dataclass's `__eq__`."""
    if a.__class__ is not b.__class__:
        return NotImplemented
    if sys.version_info < (3, 13):
        return [getattr(a, name) for name in names] == [getattr(b, name) for name in names]
    result = True
    for name in () if a is b else names:
        result = result and getattr(a, name) == getattr(b, name)
    return result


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


def reduce_object(obj: Any, protocol: int) -> Any:
    kind: Any = type(obj)
    if kind.__reduce__ is not object.__reduce__ or protocol < 2:
        return obj.__reduce__()
    args = obj.__getnewargs__() if hasattr(kind, "__getnewargs__") else ()
    items = iter(obj) if isinstance(obj, list) else None
    pairs = iter(obj.items()) if isinstance(obj, dict) else None
    return copyreg.__newobj__, (kind, *args), obj.__getstate__(), items, pairs  # type: ignore[attr-defined]


def state_of(obj: Any) -> Any:
    return getattr(obj, "__dict__", None) or None


def reduce_set(obj: Any) -> Any:
    return type(obj), (list(obj),), state_of(obj)


def reduce_ordered(obj: Any) -> Any:
    state = None if type(obj) is OrderedDict else obj.__getstate__()
    return type(obj), (), state, None, iter(obj.items())
