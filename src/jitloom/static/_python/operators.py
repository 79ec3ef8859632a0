"""Operators, identity and truth."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from jitloom._engine.handles.handle import Handle
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.numbers import Condition, Number, is_number
from jitloom.static._python import attributes, calls, containers, natives, prelude
from jitloom.static._tracing.control import is_option, split
from jitloom.static._tracing.overlays import OutsideDict
from jitloom.static._tracing.values import Counted, Raised, Union, is_constant, stacked_in

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def binary(trace: Trace, name: str, a: Any, b: Any, *, in_place: bool = False) -> Any:
    if type(a) is Union:
        return split(trace, a, lambda option: binary(trace, name, option, b, in_place=in_place))
    if type(b) is Union:
        return split(trace, b, lambda option: binary(trace, name, a, option, in_place=in_place))
    if is_number(a) and is_number(b):
        return natives.attempt(trace.recorder.calculate, name, a, b)
    attempts = [(a, f"__{name}__", b), (b, f"__{_MIRRORED.get(name, 'r' + name)}__", a)]
    if type(a) is not type(b) and issubclass(type(b), type(a)):
        attempts.reverse()
    for own, method, other in [(a, f"__i{name}__", b)] * in_place + attempts:
        if (bound := attributes.special(trace, own, method)) is not None:
            result = calls.call(trace, bound, other)
            if result is not NotImplemented:
                return result
        elif own is a and method.startswith("__i") and type(a) in (list, dict, set):
            break
    if name == "ne" and any(attributes.special(trace, each, "__eq__") for each in (a, b)):
        return trace.recorder.calculate("not", truth(trace, binary(trace, "eq", a, b)))
    return of_builtins(trace, name, a, b, in_place=in_place)


def of_builtins(trace: Trace, name: str, a: Any, b: Any, *, in_place: bool = False) -> Any:
    """The operator as it is for operands without methods in Python."""
    is_sequence = [isinstance(each, list | tuple) for each in (a, b)]
    if name in ("eq", "ne") and not all(is_constant(each) for each in (a, b)):
        if all(is_sequence) and isinstance(a, list) == isinstance(b, list):
            equal = calls.call_own(trace, prelude.are_equal, a, b)
        elif any(natives.is_opaque(each) for each in (a, b)) or any(is_sequence):
            equal = identical(trace, a, b)
        else:
            equal = natives.concrete(trace, a) == natives.concrete(trace, b)
        return equal if name == "eq" else trace.recorder.calculate("not", equal)
    if in_place and isinstance(a, list | dict) and name in ("add", "or"):
        calls.call(trace, attributes.get(trace, a, "extend" if name == "add" else "update"), b)
        return a
    if name == "add" and stacked_in(a) is not None:
        return binary(trace, name, trace.journal.born(list(a)), b, in_place=True)
    if name in ("add", "mul") and any(is_sequence):
        a, b = [containers.settled(trace, trace.recorder.pin(each)) for each in (a, b)]
        a, b = [tuple(each) if isinstance(each, tuple) else each for each in (a, b)]
    elif name == "or" and isinstance(a, dict) and isinstance(b, dict):
        a, b = [dict(containers.entries_of(trace, each)) for each in (a, b)]
    elif not all(type(each) in (set, frozenset) for each in (a, b)):
        a, b = natives.concrete(trace, a, is_changed=in_place), natives.concrete(trace, b)
    if in_place:
        natives.about_to_change(trace, a)
    return trace.born(natives.attempt(getattr(operator, f"__{'i' * in_place}{name}__"), a, b))


def unary(trace: Trace, name: str, value: Any) -> Any:
    """`name` is that of the special method, without the underscores."""
    if type(value) is Union:
        return split(trace, value, lambda option: unary(trace, name, option))
    if type(value) is Number:
        return value if name == "pos" else trace.recorder.calculate(name, value)
    if (bound := attributes.special(trace, value, f"__{name}__")) is not None:
        return calls.call(trace, bound)
    return natives.attempt(getattr(operator, name), natives.concrete(trace, value))


def truth(trace: Trace, value: Any) -> Condition:
    if type(value) is bool:
        return value
    if type(value) is Union:
        return split(trace, value, lambda option: truth(trace, option))  # type: ignore[no-any-return]
    if type(value) is Number:
        return trace.recorder.calculate("bool", value)  # type: ignore[no-any-return]
    for name in ("__bool__", "__len__"):
        if (bound := attributes.special(trace, value, name)) is not None:
            return truth(trace, calls.call(trace, bound))
    if isinstance(value, list | dict | Counted | OutsideDict):
        return truth(trace, containers.length(trace, value))
    if trace.outside.source_of(value) and any(hasattr(value, n) for n in ("__bool__", "__len__")):
        value = natives.concrete(trace, value)
    return natives.attempt(bool, trace.check(value))  # type: ignore[no-any-return]


def identical(trace: Trace, a: Any, b: Any) -> Condition:
    if a is b:
        return True
    if type(b) is Union:
        a, b = b, a
    if type(a) is Union:
        if is_constant(b) and all(type(each) not in (Number, Union) for each in a.options.values()):
            return is_option(trace, a, lambda option: option is b)
        return split(trace, a, lambda option: identical(trace, option, b))  # type: ignore[no-any-return]
    if Number in (type(a), type(b)):
        return a.__class__ is b.__class__ and trace.recorder.calculate("eq", a, b)
    if isinstance(a, Handle) and any(other is b for other, _ in trace.aliases.others(a)):
        raise Uncapturable("it asks whether two arrays are one, which depends on data")
    sources = [trace.outside.source_of(each) for each in (a, b)]
    if sources[0] and sources[1] and type(a) is type(b):
        trace.outside.compares_identities = True
    return False


def index(trace: Trace, value: Any) -> Any:
    """`operator.index`, which may give a `Number`."""
    if type(value) is Union:
        return split(trace, value, lambda option: index(trace, option))
    if (bound := attributes.special(trace, value, "__index__")) is not None:
        value = calls.call(trace, bound)
    if type(value) is not Number:
        return natives.attempt(operator.index, natives.concrete(trace, value, keeps_opaque=True))
    if isinstance(value, float):
        raise Raised(TypeError("'float' object cannot be interpreted as an integer"))
    return trace.recorder.calculate("int", value)
