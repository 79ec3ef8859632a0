"""Operators, truth and identity, and the container and iterator protocols."""

from __future__ import annotations

import itertools
import operator
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import ItemsView, Iterator, KeysView, Set
from functools import partial
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from jitloom._capture.interpreter import attributes, native, polyfills
from jitloom._capture.program.numbers import BindingTime, Condition, Host, Number, is_number
from jitloom._capture.tracer.control_flow import branch, is_option, split
from jitloom._capture.tracer.guarded_dict import GuardedDict, IndexedContainer
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    DynamicSequence,
    Raised,
    Union,
    attempt,
    is_constant,
    is_engine_object,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.base import TensorBase

_SHARED_INTS = range(-5, 257)
"""Python has one object for each."""
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def binary(trace: Trace, name: str, a: Any, b: Any, *, in_place: bool = False) -> Any:
    if type(a) is Union:
        return split(trace, a, lambda option: binary(trace, name, option, b, in_place=in_place))
    if type(b) is Union:
        return split(trace, b, lambda option: binary(trace, name, a, option, in_place=in_place))
    if is_number(a) and is_number(b):
        return calculated(trace, name, a, b)
    for own, method, other in _methods_to_try(name, a, b, in_place):
        if (bound := attributes.special_method(trace, own, method)) is not None:
            result = trace.call(bound, other)
            if result is not NotImplemented:
                return result
    if name == "ne" and any(attributes.special_method(trace, each, "__eq__") for each in (a, b)):
        return trace.recorder.calculate("not", truth(trace, binary(trace, "eq", a, b)))
    return of_builtins(trace, name, a, b, in_place=in_place)


def calculated(trace: Trace, name: str, *numbers: Any) -> Any:
    result = attempt(trace.recorder.calculate, name, *numbers)
    if not trace.is_in_library:
        trace.recorder.keep_for_its_error(result)
    return result


def _methods_to_try(name: str, a: Any, b: Any, in_place: bool) -> list[tuple[Any, str, Any]]:
    """The special methods in Python's order, each with its receiver and its argument."""
    if in_place and type(a) in (list, dict, set):  # whose own methods come first
        return []
    found = [(a, f"__{name}__", b), (b, f"__{_MIRRORED.get(name, 'r' + name)}__", a)]
    if type(a) is not type(b) and issubclass(type(b), type(a)):
        found.reverse()
    return [(a, f"__i{name}__", b), *found] if in_place else found


def of_builtins(trace: Trace, name: str, a: Any, b: Any, *, in_place: bool = False) -> Any:
    """Apply an operator to operands that have no special methods written in Python."""
    a, b = trace.poison.check(a), trace.poison.check(b)
    if any(isinstance(each, KeysView | ItemsView) for each in (a, b)):
        a, b = [_as_set(trace, each, is_compared=name in _MIRRORED) for each in (a, b)]
    if name in ("eq", "ne") and (equal := _are_equal(trace, a, b)) is not None:
        return equal if name == "eq" else trace.recorder.calculate("not", equal)
    if in_place and isinstance(a, list | dict) and name in ("add", "or"):
        trace.call(attributes.get(trace, a, "extend" if name == "add" else "update"), b)
        return a
    if name == "add" and stacked_in(a) is not None:
        return binary(trace, name, trace.effects.register(list(a)), b, in_place=True)
    if name in ("add", "mul") and any(isinstance(each, list | tuple) for each in (a, b)):
        a, b = [realized(trace, trace.recorder.specialize(each)) for each in (a, b)]
        a, b = [tuple(each) if isinstance(each, tuple) else each for each in (a, b)]
    elif name == "or" and isinstance(a, dict) and isinstance(b, dict):
        a, b = [dict(entries_of(trace, each)) for each in (a, b)]
    elif not all(type(each) in (set, frozenset) for each in (a, b)):
        a, b = native.concrete(trace, a, is_changed=in_place), native.concrete(trace, b)
    if in_place:
        native.will_mutate(trace, a)
    function = getattr(operator, f"__i{name}__" if in_place else f"__{name}__")
    return trace.track_new(attempt(function, a, b))


def _as_set(trace: Trace, operand: Any, *, is_compared: bool) -> Any:
    """A dict's view is compared with sets only, but is combined with any iterable."""
    is_set = isinstance(operand, Set) or not is_compared
    return set(keys(trace, operand)) if is_set else operand


def _are_equal(trace: Trace, a: Any, b: Any) -> Any:
    """`a == b`, or None if that needs their concrete values."""
    pair = a, b
    if all(map(is_constant, pair)) or any(isinstance(each, np.ndarray) for each in pair):
        return None
    if any(type(each) is DynamicSequence for each in pair):
        raise GraphBreak("it compares a sequence whose length depends on data")
    if any(all(isinstance(each, kind) for each in pair) for kind in (list, tuple)):
        return trace.inline(polyfills.are_equal, a, b)
    if all(each.__class__ is dict for each in pair):
        return trace.inline(polyfills.are_equal_dicts, a, b)
    if type(a) is MethodType and type(b) is MethodType:
        same = identical(trace, a.__func__, b.__func__), identical(trace, a.__self__, b.__self__)
        return trace.recorder.calculate("both", *same)
    is_of_other_kind = any(each is None or isinstance(each, list | tuple) for each in pair)
    if is_of_other_kind or any(map(_equals_only_itself, pair)):
        return identical(trace, a, b)
    return None


def _equals_only_itself(value: Any) -> bool:
    """Whether `==` falls back on identity once its Python `__eq__` methods have declined."""
    methods = [vars(base).get("__eq__") for base in value.__class__.__mro__[:-1]]
    return all(each is None or type(each) is FunctionType for each in methods)


def unary(trace: Trace, name: str, value: Any) -> Any:
    """`name` is that of the special method, without the underscores."""
    if type(value) is Union:
        return split(trace, value, lambda option: unary(trace, name, option))
    if type(value) is Number:
        calculate = trace.recorder.calculate
        return calculate("mul", value, 1) if name == "pos" else calculate(name, value)
    if (bound := attributes.special_method(trace, value, f"__{name}__")) is not None:
        return trace.call(bound)
    return attempt(getattr(operator, name), native.concrete(trace, value))


def truth(trace: Trace, value: Any) -> Condition:
    if type(value) is bool:
        return value
    if type(value) is Union:
        return split(trace, value, lambda option: truth(trace, option))
    if type(value) is Number:
        condition: Condition = trace.recorder.calculate("bool", value)
        return condition
    for name in ("__bool__", "__len__"):
        if (bound := attributes.special_method(trace, value, name)) is not None:
            return truth(trace, trace.call(bound))
    if isinstance(value, list | dict | DynamicSequence | GuardedDict):
        return truth(trace, length(trace, value))
    if trace.env.source_of(value) and any(hasattr(value, n) for n in ("__bool__", "__len__")):
        value = native.concrete(trace, value)
    return attempt(bool, trace.poison.check(value))


def identical(trace: Trace, a: Any, b: Any) -> Condition:
    is_external = trace.env.sources_of_value(a) or trace.env.sources_of_value(b)
    if is_external and type(a) is type(b) and not trace.is_in_library:
        return trace.env.are_identical(a, b)
    if a is b:
        return True
    if type(b) is Union:
        a, b = b, a
    if type(a) is Union:
        if is_constant(b) and all(type(each) not in (Number, Union) for each in a.options.values()):
            return is_option(trace, a, lambda option: option is b)
        return split(trace, a, lambda option: identical(trace, option, b))
    if Number in (type(a), type(b)):
        is_unique = a.__class__ is bool or any(type(n) is int and n in _SHARED_INTS for n in (a, b))
        if a.__class__ is b.__class__ and not is_unique and not trace.is_in_library:
            raise GraphBreak("it asks whether two numbers that vary are one object")
        return a.__class__ is b.__class__ and trace.recorder.calculate("eq", a, b)
    if _may_be_identical(trace, a, b):
        raise GraphBreak("it asks whether two objects are one, which depends on data")
    sources = [trace.env.source_of(each) for each in (a, b)]
    if sources[0] and sources[1] and type(a) is type(b):
        trace.env.compared.add(a.__class__)
    return False


def _may_be_identical(trace: Trace, a: Any, b: Any) -> bool:
    if isinstance(a, TensorBase):
        return any(each is b for each, _ in trace.aliases.others(a))
    return any(each is b for each in trace.poison.others(a))


def check_identity(trace: Trace, value: Any) -> None:
    """Break the graph if user code needs the `id` or the hash of a phi."""
    is_phi = trace.aliases.is_phi if isinstance(value, TensorBase) else trace.poison.is_copy
    if is_phi(value) and not trace.is_in_library:
        raise GraphBreak("it needs the identity of an object, which depends on data")


def index(trace: Trace, value: Any) -> Any:
    """`operator.index`, which may give a `Number`."""
    if type(value) is Union:
        return split(trace, value, lambda option: index(trace, option))
    if (bound := attributes.special_method(trace, value, "__index__")) is not None:
        value = trace.call(bound)
    if type(value) is not Number:
        return attempt(operator.index, native.concrete(trace, value, keeps_opaque=True))
    if isinstance(value, float):
        raise Raised(TypeError("'float' object cannot be interpreted as an integer"))
    return trace.recorder.calculate("int", value)


MAX_CHOICES = 64


def realized(trace: Trace, value: Any) -> Any:
    """`value` as a container whose items native code may read and move."""
    if stacked_in(value) is not None:
        raise GraphBreak(OF_UNKNOWN_LENGTH)
    source = trace.env.source_of(value)
    if source is None or type(value) in (list, set, GuardedDict):
        return trace.poison.check(value)
    if isinstance(value, dict):
        return trace.env.dict_part(value)
    if hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__"):
        raise GraphBreak(f"it reads {source.description}, which is a {type(value).__name__}")
    return value


def key(trace: Trace, value: Any) -> Any:
    """`value`, in a form that a dict or a set may hash."""
    if type(value) is Number:
        return trace.recorder.specialize(value)
    if type(value) is slice:  # which has a hash from Python 3.12 on
        return slice(*[key(trace, each) for each in (value.start, value.stop, value.step)])
    if isinstance(value, tuple):
        parts = [key(trace, each) for each in value]
        return value if all(map(operator.is_, parts, value)) else tuple(parts)
    if trace.is_constant(value) or is_engine_object(value):
        return value
    if type(value) is Union or attributes.special_method(trace, value, "__hash__"):
        raise GraphBreak("it uses a key that depends on data, or whose hash is written in Python")
    check_identity(trace, value)
    if trace.env.source_of(value) is not None:
        trace.env.compared.add(value.__class__)
    return value


def keys(trace: Trace, iterable: Any) -> list[Any]:
    return [key(trace, each) for each in iterate(trace, iterable)]


def length(trace: Trace, value: Any) -> Any:
    if type(value) is Union:
        return split(trace, value, partial(length, trace))
    if type(value) is DynamicSequence:
        return value.length
    if type(value) is IndexedContainer:
        return len(value)
    if (stacked := stacked_in(value)) is not None:
        trace.poison.check(value)
        return stacked.tensor._stored.type.shape[0]
    if (bound := attributes.special_method(trace, value, "__len__")) is not None:
        return trace.call(bound)
    if isinstance(value, np.ndarray):
        return attributes.get(trace, value, "shape")[0]
    return attempt(len, realized(trace, value))


def entries_of(trace: Trace, mapping: Any) -> list[tuple[Any, Any]]:
    if type(mapping) in (dict, OrderedDict, GuardedDict):
        return list(trace.poison.check(mapping).items())
    keys = items_of(trace, trace.call(attributes.get(trace, mapping, "keys")))
    return [(each, get_item(trace, mapping, each)) for each in keys]


def _position(trace: Trace, where: Any) -> Any:
    if type(where) is not slice:
        return index(trace, where)
    parts = where.start, where.stop, where.step
    return slice(*[x if x is None else trace.recorder.specialize(index(trace, x)) for x in parts])


def get_item(trace: Trace, owner: Any, where: Any) -> Any:
    if type(owner) is Union:
        return split(trace, owner, lambda option: get_item(trace, option, where))
    if type(where) is Union:
        return split(trace, where, partial(get_item, trace, owner))
    if (bound := attributes.special_method(trace, owner, "__getitem__")) is not None:
        return trace.call(bound, where)
    return get_builtin_item(trace, owner, where)


def get_builtin_item(trace: Trace, owner: Any, where: Any) -> Any:
    if (stacked := stacked_in(owner)) is not None and type(where) is not slice:
        trace.poison.check(owner)
        row = trace.inline(polyfills.row, stacked.tensor, where, stacked.are_numbers)
        if isinstance(row, TensorBase):
            trace.aliases.freeze(row)
        return row
    if type(owner) is DynamicSequence:
        raise GraphBreak("it takes an item of a range whose length depends on data")
    if type(owner) is IndexedContainer:
        return attempt(owner.__getitem__, where)
    trace.env.note_key(owner, where)
    missing = attributes.special_method(trace, owner, "__missing__")
    owner = realized(trace, owner)
    if isinstance(owner, list | tuple):
        where = _position(trace, where)
        if type(where) is Number and where.binding_time is BindingTime.VARYING:
            return _one_of(trace, owner, where)
        base: Any = list if isinstance(owner, list) else tuple
        return trace.track_new(attempt(base.__getitem__, owner, trace.recorder.specialize(where)))
    if type(owner) is deque:
        return attempt(owner.__getitem__, trace.recorder.specialize(_position(trace, where)))
    if isinstance(owner, dict | MappingProxyType):
        base, where = _dict_base(owner), key(trace, where)
        if missing is not None and not attempt(base.__contains__, owner, where):
            return trace.call(missing, where)
        if isinstance(owner, defaultdict) and where not in owner:
            trace.will_mutate(owner)
        return trace.track_new(attempt(base.__getitem__, owner, where))
    found = attempt(operator.getitem, *native.concrete(trace, (owner, where)))
    return trace.track_new(found)


def _dict_base(owner: Any) -> Any:
    """The class whose methods reach its items, whatever a subclass overrides."""
    return dict if issubclass(type(owner), dict) else type(owner)


def _one_of(trace: Trace, items: Any, position: Number) -> Any:
    calculate, count = trace.recorder.calculate, len(items)
    if count > MAX_CHOICES:
        raise GraphBreak("a position that depends on data is used in a long list")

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
        return split(trace, owner, lambda option: set_item(trace, option, where, value))
    name, given = ("__delitem__", []) if value is MISSING else ("__setitem__", [value])
    if (bound := attributes.special_method(trace, owner, name)) is None:
        return set_builtin_item(trace, owner, where, value)
    trace.call(bound, where, *given)
    return None


def set_builtin_item(trace: Trace, owner: Any, where: Any, value: Any = MISSING) -> None:
    if type(owner) is IndexedContainer:
        owner[where] = value
        return
    trace.env.note_key(owner, where)
    owner = realized(trace, owner)
    if isinstance(owner, list | deque):
        where = trace.recorder.specialize(_position(trace, where))
        if type(where) is slice and value is not MISSING:
            value = items_of(trace, value)
    elif isinstance(owner, dict):
        where = key(trace, where)
    else:
        where, value = native.concrete(trace, (where, value))
    native.will_mutate(trace, owner)
    base: Any = next(k for k in type(owner).__mro__ if k is GuardedDict or native.is_builtin(k))
    if value is MISSING:
        attempt(lambda: base.__delitem__(owner, where))
    else:
        attempt(lambda: base.__setitem__(owner, where, value))


def contains(trace: Trace, owner: Any, item: Any) -> Condition:
    if type(owner) is Union:
        return split(trace, owner, lambda option: contains(trace, option, item))
    if type(item) is Union:
        return split(trace, item, partial(contains, trace, owner))
    if (bound := attributes.special_method(trace, owner, "__contains__")) is not None:
        return truth(trace, trace.call(bound, item))
    if type(owner) is IndexedContainer:
        return item in owner
    trace.env.note_key(owner, item)
    is_varying = type(item) is Number and item.binding_time is not BindingTime.GUARDED
    if isinstance(owner, dict | set | frozenset) and not is_varying:
        owner = realized(trace, owner)
        return bool(attempt(_dict_base(owner).__contains__, owner, key(trace, item)))
    trace.poison.check(owner)
    is_plain = type(owner) in (list, tuple) and all(map(is_constant, (item, *owner)))
    if is_plain or (isinstance(owner, str | bytes | range) and not is_varying):
        return bool(attempt(operator.contains, owner, native.concrete(trace, item)))
    found: Condition = trace.inline(polyfills.contains, owner, item)
    return found


OF_UNKNOWN_LENGTH = "it needs every item of a sequence whose length depends on data"
LEFT_MIDWAY = "an iterator whose position depends on data"


def as_sequence(trace: Trace, value: Any) -> DynamicSequence | None:
    """`value` as a length and an item getter, or None if it has no random access."""
    trace.poison.check(value)
    if type(value) is DynamicSequence:
        return value
    if type(value) is range:
        return progression(trace, value.start, value.step, len(value))
    if type(value) is itertools.count and trace.env.source_of(value) is None:
        # It shows its state in no other way.
        if state := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value)):
            return progression(trace, int(state[1]), int(state[2] or 1), sys.maxsize)
    elif isinstance(value, TensorBase) or stacked_in(value) is not None:
        return DynamicSequence(length(trace, value), partial(get_item, trace, value))
    return None


def mark_consumed(trace: Trace, value: Any) -> None:
    """Poison an iterator whose items were read by index, since that has not advanced it."""
    if type(value) is itertools.count or (type(value) is DynamicSequence and value.is_iterator):
        trace.poison.mark(value, LEFT_MIDWAY)


def progression(trace: Trace, start: Host, step: Host, count: Host) -> DynamicSequence:
    calculate = trace.recorder.calculate
    return DynamicSequence(count, lambda n: calculate("add", calculate("mul", n, step), start))


def as_range(trace: Trace, progression: DynamicSequence) -> range:
    specialize = trace.recorder.specialize
    start, second, stop = [specialize(progression.item(n)) for n in (0, 1, progression.length)]
    return range(start, stop, second - start)


def items_of(trace: Trace, value: Any) -> list[Any]:
    if type(value) is tuple:
        return list(value)
    return attempt(list, iterate(trace, value))


def iterate(trace: Trace, value: Any) -> Iterator[Any]:
    """`iter(value)`. If that is `value` itself, each step is logged in `trace.advanced`."""
    iterator = iterator_of(trace, value)
    if iterator is not value:
        return iterator
    return trace.effects.register(map(partial(_noted, trace, value), iterator))


def _noted(trace: Trace, iterator: Iterator[Any], item: Any) -> Any:
    trace.advanced.append(trace.poison.check(iterator))
    return item


def iterator_of(trace: Trace, value: Any) -> Iterator[Any]:
    if type(value) is Union:
        value = split(trace, value, lambda option: tuple(iterate(trace, option)))
        if type(value) is Union:
            raise GraphBreak(OF_UNKNOWN_LENGTH)
    if type(value) is DynamicSequence:
        return _by_position(trace, value)
    if isinstance(value, TensorBase) and type(length(trace, value)) is Number:
        return _by_position(trace, value)
    if (bound := attributes.special_method(trace, value, "__iter__")) is not None:
        value = trace.call(bound)
    if (following := attributes.special_method(trace, value, "__next__")) is not None:
        return _stepping(trace, following)
    if attributes.special_method(trace, value, "__getitem__") and not hasattr(value, "__iter__"):
        value = trace.inline(polyfills.by_position, value)
    iterator: Iterator[Any] = attempt(iter, realized(trace, value))
    if iterator is value:
        trace.check_resumable(value)
    else:
        trace.effects.register(iterator)
    return iterator


def _by_position(trace: Trace, value: DynamicSequence | TensorBase) -> Iterator[Any]:
    sequence = as_sequence(trace, value)
    assert sequence is not None
    if type(sequence.length) is Number and sequence.length.binding_time is BindingTime.VARYING:
        raise GraphBreak(OF_UNKNOWN_LENGTH)
    mark_consumed(trace, value)
    positions = range(trace.recorder.specialize(sequence.length))
    return trace.effects.register(map(sequence.item, positions))


def _stepping(trace: Trace, following: Any) -> Iterator[Any]:
    while True:
        try:
            yield trace.call(following)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                return
            raise
