"""The methods of built-in classes."""

from __future__ import annotations

import re
from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._capture.interpreter import attributes, containers, iteration, natives, operators
from jitloom._capture.program.numbers import Number, is_same
from jitloom._capture.tracer import growing
from jitloom._capture.tracer.overlays import OutsideDict
from jitloom._capture.tracer.values import MISSING, is_constant, stacked_in
from jitloom._engine.ir.capture import Uncapturable

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

_READING = frozenset(
    (
        "copy",
        "get",
        "items",
        "keys",
        "values",
        "index",
        "count",
        "__iter__",
        "__len__",
        "__reversed__",
        "__contains__",
        "isdisjoint",
        "issubset",
        "issuperset",
        "union",
        "intersection",
        "difference",
    )
)
_WITH_A_KEY = frozenset(
    ("get", "pop", "setdefault", "move_to_end", "add", "discard", "remove", "__contains__")
)
_OF_NUMPY = frozenset(
    (
        "all",
        "any",
        "astype",
        "copy",
        "cumsum",
        "flatten",
        "item",
        "max",
        "mean",
        "min",
        "nonzero",
        "prod",
        "ravel",
        "repeat",
        "reshape",
        "squeeze",
        "sum",
        "tolist",
        "transpose",
    )
)


def call(trace: Trace, method: Any, own: Any, /, *args: Any, **keywords: Any) -> Any:
    name, owner = method.__name__, method.__objclass__
    if name == "__getattribute__":
        return attributes.get_plainly(trace, own, *args)
    if name in ("__setattr__", "__delattr__"):
        return attributes.set_plainly(trace, own, *args)
    if name == "__getitem__":
        return containers.get_builtin_item(trace, own, *args)
    if name in ("__setitem__", "__delitem__"):
        return containers.set_builtin_item(trace, own, *args)
    if name in ("__eq__", "__ne__", "__add__") and owner in (tuple, list):
        if not isinstance(args[0], owner):
            return NotImplemented
        return operators.of_builtins(trace, name.strip("_"), own, *args)
    if name == "__init__" and trace.outside.source_of(own) is None:
        if owner is object or issubclass(owner, BaseException):
            return natives.attempt(method, own, *args, **keywords)
        name = "update" if issubclass(owner, dict) else "extend" if owner is list else name
    if owner is slice and name == "indices":
        return _indices(trace, own, *args)
    if issubclass(owner, dict | set | frozenset):
        return _of_mapping(trace, owner, name, containers.settled(trace, own), args, keywords)
    if owner in (list, tuple):
        return _of_sequence(trace, owner, name, own, args, keywords)
    is_new = trace.outside.source_of(own) is None
    is_pure = is_constant(own) or (is_new and isinstance(own, re.Match | BaseException))
    if is_pure or (owner is np.ndarray and name in _OF_NUMPY):
        own = natives.concrete(trace, own) if owner is np.ndarray else own
        return natives.call_pure(trace, method.__get__(own), *args, **keywords)
    raise Uncapturable(f"it calls {owner.__name__}.{name}, which cannot be looked into")


def _indices(trace: Trace, bounds: slice, extent: Any) -> tuple[Any, ...]:
    parts = bounds.start, bounds.stop, bounds.step
    start, stop, step = [each if each is None else operators.index(trace, each) for each in parts]
    step = 1 if step is None else trace.recorder.pin(step)
    end = partial(natives.attempt, trace.recorder.calculate)
    if type(extent) is Number and step == 1:  # the usual cases, with no new numbers
        if start is None or is_same(start, 0):
            return 0, extent if stop is None else end("slice_stop", extent, 0, stop, 1), 1
        if stop is None:
            return end("slice_start", extent, start, None, 1), extent, 1
    operands = extent, start, stop, step
    return end("slice_start", *operands), end("slice_stop", *operands), step


def _of_mapping(
    trace: Trace, owner: Any, name: str, own: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    if name not in _READING:
        natives.about_to_change(trace, own)
    if name in _WITH_A_KEY:
        args = containers.key(trace, args[0]), *args[1:]
    elif issubclass(owner, dict):
        args = [entries(trace, each) for each in args]
    else:
        args = [containers.keys(trace, each) for each in args]
    method: Any = getattr(OutsideDict if type(own) is OutsideDict else owner, name, MISSING)
    if method is MISSING or (type(own) is OutsideDict and name == "popitem"):
        raise Uncapturable(f"it calls {name} of a dict from outside")
    if name == "update" and owner is OrderedDict and type(own) is not OutsideDict:
        for key, value in [*(args[0] if args else ()), *keywords.items()]:
            containers.set_item(trace, own, key, value)
        return None
    return trace.born(natives.attempt(method, own, *args, **keywords))


def entries(trace: Trace, given: Any) -> list[tuple[Any, Any]]:
    """What `dict(given)` would hold."""
    if hasattr(given.__class__, "keys"):
        return containers.entries_of(trace, given)
    pairs = [iteration.items_of(trace, each) for each in iteration.iterate(trace, given)]
    return [(containers.key(trace, pair[0]), *pair[1:]) for pair in pairs]


def _of_sequence(
    trace: Trace, owner: type, name: str, own: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    if name not in _READING:
        natives.about_to_change(trace, own)
    if name == "extend":
        args = [iteration.items_of(trace, *args)]
    if (stacked := stacked_in(own)) is not None and name in ("append", "extend"):
        for item in args if name == "append" else args[0]:
            own[0] = stacked = growing.appended(trace, stacked, item)
        return None
    own = containers.settled(trace, own)
    if name in ("insert", "pop") and args:
        args = trace.recorder.pin(operators.index(trace, args[0])), *args[1:]
    elif name in ("index", "count", "remove", "sort", "__contains__"):
        own = natives.concrete(trace, own, is_changed=name not in _READING)
        args, keywords = natives.concrete(trace, (args, keywords))
    return trace.born(natives.attempt(getattr(owner, name), own, *args, **keywords))
