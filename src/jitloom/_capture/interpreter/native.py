"""Native calls: uninterpreted code gets only arguments through which it has no unseen effect."""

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
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    DynamicSequence,
    Stacked,
    Union,
    attempt,
    is_constant,
    is_engine_object,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.base import TensorBase, apply

_DICT_VIEWS = KeysView, ValuesView, ItemsView


def is_builtin(kind: type) -> bool:
    return kind.__module__ in ("builtins", "numpy") or kind is OrderedDict


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def will_mutate(trace: Trace, value: Any) -> None:
    if isinstance(value, list | dict | set):
        trace.will_mutate(value)
    elif not is_constant(value) and not isinstance(value, tuple | frozenset):
        trace.check_resumable(value)


def concrete(
    trace: Trace, value: Any, *, keeps_opaque: bool = False, is_changed: bool = False
) -> Any:
    """`value` with its numbers specialized, as plain data. It is itself if it has no such numbers.

    `keeps_opaque` lets other objects through, for code that only passes them on. `is_changed`
    refuses to make a copy, for code that writes to it.
    """
    kind, inner = type(value), partial(concrete, trace, keeps_opaque=keeps_opaque)
    if kind is Number:
        return trace.recorder.specialize(value)
    if kind is BuiltinFunctionType:
        return partial(call_back, trace, value)
    if trace.is_constant(value) or is_engine_object(value):
        return value
    if kind is slice:
        return slice(inner(value.start), inner(value.stop), inner(value.step))
    if kind in (Union, Stacked):
        raise GraphBreak("Python needs a value whose kind depends on data")
    if isinstance(value, tuple) or kind in (list, set, frozenset):
        items = [inner(each) for each in trace.poison.check(value)]
        if all(map(operator.is_, items, value)):
            return value
        if is_changed:
            raise GraphBreak("a built-in changes a list of numbers that vary")
        return tuple.__new__(kind, items) if isinstance(value, tuple) else kind(items)
    if kind in (dict, OrderedDict, GuardedDict):
        pairs = [(inner(key), inner(item)) for key, item in trace.poison.check(value).items()]
        return OrderedDict(pairs) if value.__class__ is OrderedDict else dict(pairs)
    if kind is DynamicSequence and not value.is_iterator:
        return containers.as_range(trace, value)
    if trace.env.source_of(value) is None:
        if isinstance(value, np.ndarray | BaseException):
            return trace.poison.check(value)
        if kind is DynamicSequence or isinstance(value, Iterator):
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
        raise GraphBreak("it reads the elements of a tensor")
    kind, source = type(value).__name__, trace.env.source_of(value)
    what = f"a {kind}" if source is None else f"{source.description}, a {kind},"
    raise GraphBreak(f"it hands {what} to code that cannot be looked into")


def call_back(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    result = trace.call(function, *trace.track_new(args), **keywords)
    return concrete(trace, result, keeps_opaque=True)


def call_rule(trace: Trace, rule: Any, gradients: Any) -> Any:
    """Call a gradient hook or rule. It is interpreted, unless native code made it as a closure."""
    if type(rule) is FunctionType and trace.env.source_of(rule) is None:
        return rule(gradients)
    return call_back(trace, rule, gradients)


def call_pure(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a function without side effects on concrete arguments."""
    if "out" in keywords:
        raise GraphBreak("it lets NumPy write into an array")
    return trace.track_new(attempt(function, *concrete(trace, args), **concrete(trace, keywords)))


def uploaded(trace: Trace, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call a function that copies its first argument. None unless that is an external ndarray."""
    if not args or not all(map(trace.is_constant, (*args[1:], *keywords.values()))):
        return None
    return trace.env.uploaded(partial(function, **keywords), *args)


class ArgumentScan(NamedTuple):
    tensors: list[TensorBase]
    is_plain: bool
    """Whether all other leaves are constants, and all shapes are static."""


def scan_arguments(trace: Trace, values: Sequence[Any]) -> ArgumentScan:
    """Find the tensors among nested arguments."""
    leaves = list(_leaves(trace, values))
    tensors = [each for each in leaves if isinstance(each, TensorBase)]
    return ArgumentScan(tensors, all(_is_plain(trace, each) for each in leaves))


def check_convertible(trace: Trace, values: Sequence[Any]) -> None:
    """Break the graph if native code would make a tensor of an object by calling its methods."""
    for each in _leaves(trace, values):
        is_seen = isinstance(each, TensorBase | np.ndarray | DynamicSequence) or is_number(each)
        if not is_seen and not trace.is_constant(each):
            raise GraphBreak(f"it makes a tensor of a {each.__class__.__name__}")


def _leaves(trace: Trace, values: Sequence[Any]) -> Iterator[Any]:
    waiting, seen = list(values), set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, tuple) or type(each) is list:
            waiting.extend(trace.poison.check(each))
        elif type(each) is dict:
            waiting += trace.poison.check(each).values()
        elif type(each) is slice:
            waiting += each.start, each.stop, each.step
        else:
            yield each


def _is_plain(trace: Trace, value: Any) -> bool:
    if isinstance(value, TensorBase):
        view_info = [vars(value).get(name) for name in trace.front_end.view_info]
        return is_ours(type(value)) and not numbers_in((value._stored.type.shape, *view_info))
    if isinstance(value, type):
        return is_ours(value) or is_builtin(value)
    if type(value) is np.ndarray:
        return trace.env.source_of(value) is None
    return trace.is_constant(value) or is_engine_object(value)


def call_recording(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a function that records ops, and may mutate the tensors that it is given."""
    if (union := _first_union((*args, *keywords.values()))) is not None:

        def call_on(option: Any) -> Any:
            named = {name: _replaced(each, union, option) for name, each in keywords.items()}
            return call_recording(trace, function, *_replaced(args, union, option), **named)

        return split(trace, union, call_on)
    if function is apply:
        check_convertible(trace, args[2])
    passed = partial(_passed, trace, args[0] if function is apply else None)
    with in_place.mutating(trace, scan_arguments(trace, (*args, *keywords.values())).tensors):
        named = {name: passed(each) for name, each in keywords.items()}
        result = attempt(function, *map(passed, args), **named)
    return trace.track_new(result)


def _passed(trace: Trace, operand_of: type[TensorBase] | None, value: Any) -> Any:
    """What native code gets for an argument. An ndarray operand becomes a program input."""
    if operand_of and (operand := trace.env.uploaded(operand_of._operand, value)) is not None:
        return operand
    if isinstance(value, np.ndarray | GuardedDict):
        return concrete(trace, value)
    if type(value) in (tuple, list):
        items = [_passed(trace, operand_of, each) for each in containers.realized(trace, value)]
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
