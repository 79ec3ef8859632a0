"""Operators, identity and truth."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, KeysView, Set
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from jitloom._capture.interpreter import attributes, containers, native, polyfills
from jitloom._capture.program.numbers import Condition, Number, is_number
from jitloom._capture.tracer.control_flow import is_option, split
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    DynamicSequence,
    Raised,
    Union,
    attempt,
    is_constant,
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
        return binary(trace, name, trace.effects.track_new(list(a)), b, in_place=True)
    if name in ("add", "mul") and any(isinstance(each, list | tuple) for each in (a, b)):
        a, b = [containers.realized(trace, trace.recorder.specialize(each)) for each in (a, b)]
        a, b = [tuple(each) if isinstance(each, tuple) else each for each in (a, b)]
    elif name == "or" and isinstance(a, dict) and isinstance(b, dict):
        a, b = [dict(containers.entries_of(trace, each)) for each in (a, b)]
    elif not all(type(each) in (set, frozenset) for each in (a, b)):
        a, b = native.concrete(trace, a, is_changed=in_place), native.concrete(trace, b)
    if in_place:
        native.will_mutate(trace, a)
    function = getattr(operator, f"__i{name}__" if in_place else f"__{name}__")
    return trace.track_new(attempt(function, a, b))


def _as_set(trace: Trace, operand: Any, *, is_compared: bool) -> Any:
    """A dict's view is compared with sets only, but is combined with any iterable."""
    is_set = isinstance(operand, Set) or not is_compared
    return set(containers.keys(trace, operand)) if is_set else operand


def _are_equal(trace: Trace, a: Any, b: Any) -> Any:
    """`a == b`, or None if that needs their concrete values."""
    pair = a, b
    if all(map(is_constant, pair)) or any(isinstance(each, np.ndarray) for each in pair):
        return None
    if any(type(each) is DynamicSequence for each in pair):
        raise GraphBreak("it compares a sequence whose length depends on data")
    if any(all(isinstance(each, kind) for each in pair) for kind in (list, tuple)):
        return trace.inline(polyfills.are_equal, a, b)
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
        return truth(trace, containers.length(trace, value))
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
    if trace.may_be_another(value) and not trace.is_in_library:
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
