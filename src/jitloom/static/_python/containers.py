"""Items, keys, lengths and iteration."""

from __future__ import annotations

import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.handles.handle import Handle
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.numbers import Condition, Host, Nature, Number, numbers_in
from jitloom.static._python import attributes, calls, natives, operators, prelude
from jitloom.static._tracing.control import branch, split
from jitloom.static._tracing.overlays import OutsideDict
from jitloom.static._tracing.values import (
    MISSING,
    Counted,
    Raised,
    Union,
    is_constant,
    is_engine_object,
    stacked_in,
)

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

MAX_CHOICES = 64
_OF_UNKNOWN_LENGTH = "it needs every item of a sequence whose length depends on data"


def settled(trace: Trace, value: Any) -> Any:
    """`value`, in a form whose items native code may move about."""
    if stacked_in(value) is not None:
        raise Uncapturable(_OF_UNKNOWN_LENGTH)
    source = trace.outside.source_of(value)
    if source is None or type(value) in (list, set, OutsideDict):
        return trace.check(value)
    if isinstance(value, dict):
        return trace.outside.dict_part(value)
    if hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__"):
        raise Uncapturable(f"it reads {source.description}, which is a {type(value).__name__}")
    return value


def key(trace: Trace, value: Any) -> Any:
    """`value`, in a form that a dict or a set may hash."""
    if type(value) is Number:
        return trace.recorder.pin(value)
    if isinstance(value, tuple):
        parts = [key(trace, each) for each in value]
        return tuple(parts) if numbers_in(value) else value
    if is_constant(value, trace.front_end.constants) or is_engine_object(value):
        return value
    if type(value) is Union or attributes.special(trace, value, "__hash__"):
        raise Uncapturable("it uses a key that depends on data, or whose hash is written in Python")
    trace.outside.compares_identities |= trace.outside.source_of(value) is not None
    return value


def length(trace: Trace, value: Any) -> Any:
    if type(value) is Union:
        return split(trace, value, partial(length, trace))
    if type(value) is Counted:
        return value.length
    if (stacked := stacked_in(value)) is not None:
        return stacked.handle._stored.type.shape[0]
    if (bound := attributes.special(trace, value, "__len__")) is not None:
        return calls.call(trace, bound)
    if isinstance(value, np.ndarray):
        return attributes.get(trace, value, "shape")[0]
    return natives.attempt(len, settled(trace, value))


def counted(trace: Trace, value: Any) -> Counted | None:
    """`value` as a length and a way to each item, if any position will do for that."""
    calculate = trace.recorder.calculate
    if type(value) is Counted:
        return value
    if type(value) is range:
        return progression(trace, value.start, value.step, len(value))
    if type(value) is itertools.count and trace.outside.source_of(value) is None:
        start, step = [*map(float, repr(value)[6:-1].split(",")), 1.0][:2]
        if "." not in repr(value):
            return Counted(
                sys.maxsize, lambda n: calculate("add", calculate("mul", n, int(step)), int(start))
            )
    if isinstance(value, Handle) or stacked_in(value) is not None:
        return Counted(length(trace, value), partial(get_item, trace, value))
    return None


def progression(trace: Trace, start: Host, step: Host, count: Host) -> Counted:
    calculate = trace.recorder.calculate
    return Counted(count, lambda n: calculate("add", calculate("mul", n, step), start))


def iterate(trace: Trace, value: Any) -> Iterator[Any]:
    if type(value) is Union:
        value = split(trace, value, lambda option: tuple(iterate(trace, option)))
        if type(value) is Union:
            raise Uncapturable(_OF_UNKNOWN_LENGTH)
    if type(value) is Counted or isinstance(value, Handle):
        sequence = counted(trace, value)
        assert sequence is not None
        if type(sequence.length) is Number and sequence.length.nature is Nature.VARYING:
            raise Uncapturable(_OF_UNKNOWN_LENGTH)
        if type(value) is Counted or type(sequence.length) is Number:
            return map(sequence.item, range(trace.recorder.pin(sequence.length)))
    if (bound := attributes.special(trace, value, "__iter__")) is not None:
        value = calls.call(trace, bound)
    if (following := attributes.special(trace, value, "__next__")) is not None:
        return _stepping(trace, following)
    if attributes.special(trace, value, "__getitem__") and not hasattr(value, "__iter__"):
        return calls.call_own(trace, prelude.by_position, value)  # type: ignore[no-any-return]
    iterator: Iterator[Any] = natives.attempt(iter, settled(trace, value))
    if iterator is value:
        trace.check_resumable(iterator)
    return trace.journal.born(iterator) if iterator is not value else iterator  # type: ignore[no-any-return]


def _stepping(trace: Trace, following: Any) -> Iterator[Any]:
    while True:
        try:
            yield calls.call(trace, following)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                return
            raise


def advance(items: Iterator[Any], default: Any) -> Any:
    return natives.attempt(next, items, default)


def items_of(trace: Trace, value: Any) -> list[Any]:
    if type(value) is tuple:
        return list(value)
    return natives.attempt(list, iterate(trace, value))  # type: ignore[no-any-return]


def entries_of(trace: Trace, mapping: Any) -> list[tuple[Any, Any]]:
    if type(mapping) in (dict, OrderedDict, OutsideDict):
        return list(trace.check(mapping).items())
    keys = items_of(trace, calls.call(trace, attributes.get(trace, mapping, "keys")))
    return [(each, get_item(trace, mapping, each)) for each in keys]


def _position(trace: Trace, where: Any) -> Any:
    if type(where) is not slice:
        return operators.index(trace, where)
    parts = where.start, where.stop, where.step
    return slice(
        *[x if x is None else trace.recorder.pin(operators.index(trace, x)) for x in parts]
    )


def get_item(trace: Trace, owner: Any, where: Any) -> Any:
    if type(owner) is Union:
        return split(trace, owner, lambda option: get_item(trace, option, where))
    if type(where) is Union:
        return split(trace, where, partial(get_item, trace, owner))
    if (bound := attributes.special(trace, owner, "__getitem__")) is not None:
        return calls.call(trace, bound, where)
    return get_builtin_item(trace, owner, where)


def get_builtin_item(trace: Trace, owner: Any, where: Any) -> Any:
    if (stacked := stacked_in(owner)) is not None and type(where) is not slice:
        return calls.call_own(trace, prelude.row, stacked.handle, where, stacked.are_numbers)
    if type(owner) is Counted:
        raise Uncapturable("it takes an item of a range whose length depends on data")
    owner = settled(trace, owner)
    if isinstance(owner, list | tuple):
        where = _position(trace, where)
        if type(where) is Number and where.nature is Nature.VARYING:
            return _one_of(trace, owner, where)
        base: Any = list if isinstance(owner, list) else tuple
        return trace.born(natives.attempt(base.__getitem__, owner, trace.recorder.pin(where)))
    if isinstance(owner, dict | MappingProxyType):
        if hasattr(type(owner), "__missing__"):
            trace.touch(owner)
        base = dict if issubclass(type(owner), dict) else type(owner)
        return trace.born(natives.attempt(base.__getitem__, owner, key(trace, where)))
    found = natives.attempt(operator.getitem, *natives.concrete(trace, (owner, where)))
    return trace.born(found)


def _one_of(trace: Trace, items: Any, position: Number) -> Any:
    calculate, count = trace.recorder.calculate, len(items)
    if count > MAX_CHOICES:
        raise Uncapturable("a position that depends on data is used in a long list")

    def fail() -> None:
        raise Raised(IndexError("index out of range"))

    def chosen() -> Any:
        options = Union(calculate("mod", position, count), dict(enumerate(items)))
        return split(trace, options, lambda item: item)

    fits = calculate("both", calculate("ge", position, -count), calculate("lt", position, count))
    return branch(trace, fits, chosen, fail) if count else fail()


def set_item(trace: Trace, owner: Any, where: Any, value: Any) -> None:
    """`MISSING` deletes."""
    if type(owner) is Union:
        return split(trace, owner, lambda option: set_item(trace, option, where, value))  # type: ignore[no-any-return]
    given = [] if value is MISSING else [value]
    bound = attributes.special(trace, owner, "__setitem__" if given else "__delitem__")
    if bound is None:
        return set_builtin_item(trace, owner, where, value)
    calls.call(trace, bound, where, *given)
    return None


def set_builtin_item(trace: Trace, owner: Any, where: Any, value: Any = MISSING) -> None:
    owner = settled(trace, owner)
    if isinstance(owner, list):
        where = trace.recorder.pin(_position(trace, where))
        value = items_of(trace, value) if type(where) is slice and value is not MISSING else value
    elif isinstance(owner, dict):
        where = key(trace, where)
    else:
        where, value = natives.concrete(trace, (where, value))
    natives.about_to_change(trace, owner)
    base: Any = next(k for k in type(owner).__mro__ if k is OutsideDict or natives.is_builtin(k))
    if value is MISSING:
        natives.attempt(lambda: base.__delitem__(owner, where))
    else:
        natives.attempt(lambda: base.__setitem__(owner, where, value))


def contains(trace: Trace, owner: Any, item: Any) -> Condition:
    if type(owner) is Union:
        return split(trace, owner, lambda option: contains(trace, option, item))  # type: ignore[no-any-return]
    if type(item) is Union:
        return split(trace, item, partial(contains, trace, owner))  # type: ignore[no-any-return]
    if (bound := attributes.special(trace, owner, "__contains__")) is not None:
        return operators.truth(trace, calls.call(trace, bound, item))
    is_varying = type(item) is Number and item.nature is not Nature.GUARDED
    if isinstance(owner, dict | set | frozenset) and not is_varying:
        owner = settled(trace, owner)
        base: Any = dict if issubclass(type(owner), dict) else type(owner)
        return natives.attempt(base.__contains__, owner, key(trace, item))  # type: ignore[no-any-return]
    is_plain = isinstance(owner, list | tuple) and all(map(is_constant, (item, *owner)))
    if is_plain or (isinstance(owner, str | bytes | range) and not is_varying):
        return natives.attempt(operator.contains, owner, natives.concrete(trace, item))  # type: ignore[no-any-return]
    return calls.call_own(trace, prelude.contains, owner, item)  # type: ignore[no-any-return]
