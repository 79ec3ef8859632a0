"""Code that is not interpreted: it gets only arguments through which it can do nothing unseen."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.handles.handle import Handle, apply
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.numbers import Number, numbers_in
from jitloom.static._python import calls, containers
from jitloom.static._tracing.control import split
from jitloom.static._tracing.overlays import OutsideDict
from jitloom.static._tracing.values import (
    Counted,
    Raised,
    Stacked,
    Union,
    is_constant,
    is_engine_object,
)

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

_DICT_VIEWS = KeysView, ValuesView, ItemsView
_COLLECTIONS = tuple, list, set, frozenset, dict, slice, np.ndarray


def attempt(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call it. What it raises is the interpreted code's to handle."""
    try:
        return function(*args, **keywords)
    except (Raised, RecursionError):
        raise
    except Exception as error:
        raise Raised(error) from None


def is_builtin(kind: type) -> bool:
    return kind.__module__ in ("builtins", "numpy") or kind is OrderedDict


def is_opaque(value: Any) -> bool:
    """Whether it equals only itself, unless its class has methods in Python."""
    return not (is_constant(value) or isinstance(value, (*_COLLECTIONS, *_DICT_VIEWS, Number)))


def about_to_change(trace: Trace, value: Any) -> None:
    if isinstance(value, list | dict | set):
        trace.touch(value)
    elif not is_constant(value) and not isinstance(value, tuple | frozenset):
        trace.check_resumable(value)


def concrete(
    trace: Trace, value: Any, *, keeps_opaque: bool = False, is_changed: bool = False
) -> Any:
    """`value` with its numbers pinned, as plain data. It is itself if it has no such numbers."""
    kind, inner = type(value), partial(concrete, trace, keeps_opaque=keeps_opaque)
    if kind is Number:
        return trace.recorder.pin(value)
    if kind is BuiltinFunctionType:
        return partial(_call_back, trace, value)
    if is_constant(value, trace.front_end.constants) or is_engine_object(value):
        return value
    if kind is slice:
        return slice(inner(value.start), inner(value.stop), inner(value.step))
    if kind in (Union, Stacked):
        raise Uncapturable("Python needs a value whose kind depends on data")
    if isinstance(value, tuple) or kind in (list, set, frozenset):
        items = [inner(each) for each in trace.check(value)]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        if is_changed:
            raise Uncapturable("a built-in changes a list of numbers that vary")
        return tuple.__new__(kind, items) if isinstance(value, tuple) else kind(items)
    if kind in (dict, OrderedDict, OutsideDict):
        return {inner(key): inner(item) for key, item in trace.check(value).items()}
    source = trace.outside.source_of(value)
    if source is None and isinstance(value, np.ndarray | BaseException):
        return value
    if source is None and (kind is Counted or isinstance(value, (Iterator, *_DICT_VIEWS))):
        return map(inner, containers.iterate(trace, value))
    if isinstance(value, FunctionType | MethodType | partial | calls.Closure):
        return partial(_call_back, trace, value)
    if keeps_opaque and not isinstance(value, np.ndarray):
        return value
    if isinstance(value, Handle):
        raise Uncapturable("it reads the elements of an array")
    what = f"a {kind.__name__}" if source is None else f"{source.description}, a {kind.__name__},"
    raise Uncapturable(f"it hands {what} to code that cannot be looked into")


def _call_back(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    result = calls.call(trace, function, *trace.born(args), **keywords)
    return concrete(trace, result, keeps_opaque=True)


def call_pure(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """For a function of plain data without effects."""
    if "out" in keywords:
        raise Uncapturable("it lets NumPy write into an array")
    return trace.born(attempt(function, *concrete(trace, args), **concrete(trace, keywords)))


def survey(trace: Trace, values: Any) -> tuple[list[Handle], bool]:
    """The handles among nested arguments, and whether all else is plain data of known sizes."""
    handles: list[Handle] = []
    is_plain, stack, seen = True, list(values), set()
    while stack:
        each = stack.pop()
        kind = type(each)
        if is_constant(each, trace.front_end.constants) or id(each) in seen:
            is_plain &= not isinstance(each, type) or is_builtin(each) or _is_ours(each)
            continue
        seen.add(id(each))
        if issubclass(kind, Handle):
            handles.append(each)
            is_plain &= not numbers_in(each._stored.type.shape)
            is_plain &= not numbers_in(
                tuple([vars(each).get(n) for n in trace.front_end.structure])
            )
        elif issubclass(kind, tuple) or kind is list:
            stack.extend(trace.check(each))
        elif kind is dict:
            stack += trace.check(each).values()
        elif kind is slice:
            stack += each.start, each.stop, each.step
        elif not is_engine_object(each):
            is_plain &= kind is np.ndarray and trace.outside.source_of(each) is None
    return handles, is_plain


def _is_ours(kind: type) -> bool:
    return issubclass(kind, Handle) or kind.__module__.startswith("jitloom")


def call_recording(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """For a function that records ops, and may change the handles that it is given."""
    if (union := _first_union((*args, *keywords.values()))) is not None:

        def call_on(option: Any) -> Any:
            named = {name: _replaced(each, union, option) for name, each in keywords.items()}
            return call_recording(trace, function, *_replaced(args, union, option), **named)

        return split(trace, union, call_on)
    handles, _ = survey(trace, (*args, *keywords.values()))

    def passed(value: Any) -> Any:
        if (
            function is apply
            and (operand := trace.outside.uploaded(args[0]._operand, value)) is not None
        ):
            return operand
        if isinstance(value, np.ndarray | OutsideDict):
            return concrete(trace, value)
        if type(value) in (tuple, list):
            items = [passed(each) for each in containers.settled(trace, value)]
            return (
                value
                if all(a is b for a, b in zip(items, value, strict=True))
                else type(value)(items)
            )
        is_code = isinstance(value, FunctionType | MethodType | partial | calls.Closure)
        return partial(calls.call, trace, value) if is_code else value

    with trace.changing(handles):
        result = attempt(
            function, *map(passed, args), **{k: passed(v) for k, v in keywords.items()}
        )
    return trace.born(result)


def _first_union(value: Any) -> Union | None:
    if type(value) in (tuple, list):
        return next(filter(None, map(_first_union, value)), None)
    return value if type(value) is Union else None


def _replaced(value: Any, union: Union, option: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, union, option) for each in value])
    return option if value is union else value


def module_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        return owner.__name__
    return getattr(function, "__module__", None) or type(function).__module__
