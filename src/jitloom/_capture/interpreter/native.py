"""Code that is not interpreted: it gets only arguments through which it can do nothing unseen."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from jitloom._capture.interpreter import containers
from jitloom._capture.interpreter.source import is_ours
from jitloom._capture.program.numbers import Number, is_number, numbers_in
from jitloom._capture.tracer import in_place
from jitloom._capture.tracer.control_flow import split
from jitloom._capture.tracer.guarded_dict import OutsideDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    Counted,
    Stacked,
    Union,
    attempt,
    is_constant,
    is_engine_object,
)
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase, apply

_DICT_VIEWS = KeysView, ValuesView, ItemsView


def is_builtin(kind: type) -> bool:
    return kind.__module__ in ("builtins", "numpy") or kind is OrderedDict


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def about_to_change(trace: Trace, value: Any) -> None:
    if isinstance(value, list | dict | set):
        trace.touch(value)
    elif not is_constant(value) and not isinstance(value, tuple | frozenset):
        trace.check_resumable(value)


def concrete(
    trace: Trace, value: Any, *, keeps_opaque: bool = False, is_changed: bool = False
) -> Any:
    """`value` with its numbers pinned, as plain data. It is itself if it has no such numbers.

    `keeps_opaque` lets other objects through, for code that only passes them on. `is_changed`
    refuses to make a copy, for code that writes to it.
    """
    kind, inner = type(value), partial(concrete, trace, keeps_opaque=keeps_opaque)
    if kind is Number:
        return trace.recorder.pin(value)
    if kind is BuiltinFunctionType:
        return partial(call_back, trace, value)
    if trace.is_constant(value) or is_engine_object(value):
        return value
    if kind is slice:
        return slice(inner(value.start), inner(value.stop), inner(value.step))
    if kind in (Union, Stacked):
        raise Uncapturable("Python needs a value whose kind depends on data")
    if isinstance(value, tuple) or kind in (list, set, frozenset):
        items = [inner(each) for each in trace.doubts.check(value)]
        if all(map(operator.is_, items, value)):
            return value
        if is_changed:
            raise Uncapturable("a built-in changes a list of numbers that vary")
        return tuple.__new__(kind, items) if isinstance(value, tuple) else kind(items)
    if kind in (dict, OrderedDict, OutsideDict):
        pairs = [(inner(key), inner(item)) for key, item in trace.doubts.check(value).items()]
        return OrderedDict(pairs) if value.__class__ is OrderedDict else dict(pairs)
    if kind is Counted and not value.is_iterator:
        return containers.as_range(trace, value)
    if trace.outside.source_of(value) is None:
        if isinstance(value, np.ndarray | BaseException):
            return trace.doubts.check(value)
        if kind is Counted or isinstance(value, Iterator):
            return map(inner, containers.iterate(trace, value))
        if isinstance(value, _DICT_VIEWS):
            return _view_like(value, list(map(inner, containers.iterate(trace, value))))
    return _concrete_object(trace, value, keeps_opaque)


def _view_like(view: object, items: list[Any]) -> Any:
    if isinstance(view, ValuesView):
        return dict(enumerate(items)).values()
    return dict(items).items() if isinstance(view, ItemsView) else dict.fromkeys(items).keys()


def _concrete_object(trace: Trace, value: Any, keeps_opaque: bool) -> Any:
    if _is_code(value):
        return partial(call_back, trace, value)
    if keeps_opaque and not isinstance(value, np.ndarray):
        return value
    if isinstance(value, TensorBase):
        raise Uncapturable("it reads the elements of an array")
    kind, source = type(value).__name__, trace.outside.source_of(value)
    what = f"a {kind}" if source is None else f"{source.description}, a {kind},"
    raise Uncapturable(f"it hands {what} to code that cannot be looked into")


def call_back(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    result = trace.call(function, *trace.born(args), **keywords)
    return concrete(trace, result, keeps_opaque=True)


def call_rule(trace: Trace, rule: Any, gradients: Any) -> Any:
    """A hook or a rule may reach the user's code, unless native code has made it as a closure."""
    if type(rule) is FunctionType and trace.outside.source_of(rule) is None:
        return rule(gradients)
    return call_back(trace, rule, gradients)


def call_pure(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """For a function of plain data without effects."""
    if "out" in keywords:
        raise Uncapturable("it lets NumPy write into an array")
    return trace.born(attempt(function, *concrete(trace, args), **concrete(trace, keywords)))


def uploaded(trace: Trace, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """For a function that copies its first argument. None unless that is NumPy's and outside."""
    if not args or not all(map(trace.is_constant, (*args[1:], *keywords.values()))):
        return None
    return trace.outside.uploaded(partial(function, **keywords), *args)


class Survey(NamedTuple):
    handles: list[TensorBase]
    is_plain: bool
    """Whether all else is plain data, and all sizes are known."""


def survey(trace: Trace, values: Sequence[Any]) -> Survey:
    """Of nested arguments."""
    leaves = list(_leaves(trace, values))
    handles = [each for each in leaves if isinstance(each, TensorBase)]
    return Survey(handles, all(_is_plain(trace, each) for each in leaves))


def check_convertible(trace: Trace, values: Sequence[Any]) -> None:
    """For what native code will turn into an array, by methods that the capture would not see."""
    for each in _leaves(trace, values):
        is_seen = isinstance(each, TensorBase | np.ndarray | Counted) or is_number(each)
        if not is_seen and not trace.is_constant(each):
            raise Uncapturable(f"it makes an array of a {each.__class__.__name__}")


def _leaves(trace: Trace, values: Sequence[Any]) -> Iterator[Any]:
    waiting, seen = list(values), set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, tuple) or type(each) is list:
            waiting.extend(trace.doubts.check(each))
        elif type(each) is dict:
            waiting += trace.doubts.check(each).values()
        elif type(each) is slice:
            waiting += each.start, each.stop, each.step
        else:
            yield each


def _is_plain(trace: Trace, value: Any) -> bool:
    if isinstance(value, TensorBase):
        structure = [vars(value).get(name) for name in trace.front_end.structure]
        return is_ours(type(value)) and not numbers_in((value._stored.type.shape, *structure))
    if isinstance(value, type):
        return is_ours(value) or is_builtin(value)
    if type(value) is np.ndarray:
        return trace.outside.source_of(value) is None
    return trace.is_constant(value) or is_engine_object(value)


def call_recording(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """For a function that records ops, and may change the handles that it is given."""
    if (union := _first_union((*args, *keywords.values()))) is not None:

        def call_on(option: Any) -> Any:
            named = {name: _replaced(each, union, option) for name, each in keywords.items()}
            return call_recording(trace, function, *_replaced(args, union, option), **named)

        return split(trace, union, call_on)
    if function is apply:
        check_convertible(trace, args[2])
    passed = partial(_passed, trace, args[0] if function is apply else None)
    with in_place.changing(trace, survey(trace, (*args, *keywords.values())).handles):
        named = {name: passed(each) for name, each in keywords.items()}
        result = attempt(function, *map(passed, args), **named)
    return trace.born(result)


def _passed(trace: Trace, operand_of: type[TensorBase] | None, value: Any) -> Any:
    """What native code gets for an argument. As an op's operand, NumPy's array is an input."""
    if operand_of and (operand := trace.outside.uploaded(operand_of._operand, value)) is not None:
        return operand
    if isinstance(value, np.ndarray | OutsideDict):
        return concrete(trace, value)
    if type(value) in (tuple, list):
        items = [_passed(trace, operand_of, each) for each in containers.settled(trace, value)]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return partial(trace.call, value) if _is_code(value) else value


def _first_union(value: Any) -> Union | None:
    if type(value) in (tuple, list):
        return next(filter(None, map(_first_union, value)), None)
    return value if type(value) is Union else None


def _replaced(value: Any, union: Union, option: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, union, option) for each in value])
    return option if value is union else value
