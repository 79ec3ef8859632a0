"""Functions and methods that are written in C and have no handler.

They run on concrete arguments if they are known to be pure. Any other is a graph break.
"""

from __future__ import annotations

import enum
import operator
import re
import weakref
from collections import OrderedDict
from functools import partial, reduce
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from jitloom._capture.interpreter import attributes, containers, native, operators
from jitloom._capture.program.numbers import Number, is_same
from jitloom._capture.tracer import tensor_lists
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    attempt,
    is_constant,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.base import TensorBase

_PURE_MODULES = "math", "cmath", "_operator", "unicodedata"
_PURE_BUILTINS = frozenset(
    """ascii bin bytes chr complex format hash hex issubclass object oct ord repr str""".split()  # noqa: SIM905
)
_PURE_NUMPY = frozenset(
    """arange argsort array asarray can_cast clip concatenate cumsum diag dtype eye finfo
    full iinfo isscalar linspace max mean meshgrid min ndim ones outer prod repeat
    reshape round shape stack sum tile transpose tril triu where zeros""".split()  # noqa: SIM905
)


def call_function(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__new__" and args:
        return allocate(trace, function, *args, **keywords)
    if isinstance(function, weakref.ref) and trace.env.source_of(function) is None:
        return function()
    is_getter = isinstance(function, operator.attrgetter | operator.itemgetter)
    if not is_getter and not _is_pure(function, len(args)):
        raise GraphBreak(f"it calls {getattr(function, '__qualname__', type(function).__name__)}")
    trace.env.guard_object(function)
    return (_get if is_getter else native.call_pure)(trace, function, *args, **keywords)


def _is_pure(function: Any, arguments: int) -> bool:
    if isinstance(function, type) and issubclass(function, BaseException | np.generic | enum.Enum):
        return True
    if isinstance(function, np.ufunc):
        return arguments <= function.nin  # any more would be written to
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, ModuleType):
        module = owner.__name__
    elif owner is not None:
        return is_constant(owner) or type(owner) is frozenset
    else:
        module = getattr(function, "__module__", None) or type(function).__module__
    if module.partition(".")[0] == "numpy":
        return name in _PURE_NUMPY and "random" not in module
    return module in _PURE_MODULES or (module == "builtins" and name in _PURE_BUILTINS)


def _get(trace: Trace, getter: Any, owner: Any) -> Any:
    def part(key: Any) -> Any:
        if isinstance(getter, operator.itemgetter):
            return containers.get_item(trace, owner, key)
        return reduce(partial(attributes.get, trace), key.split("."), owner)

    _, keys = getter.__reduce__()
    return part(keys[0]) if len(keys) == 1 else tuple(map(part, keys))


def allocate(trace: Trace, new: Any, kind: type, /, *args: Any, **keywords: Any) -> Any:
    """A built-in `__new__`."""
    base = new.__self__
    if base is tuple:
        return tuple.__new__(kind, containers.items_of(trace, args[0]) if args else ())
    if base in (object, dict, list, OrderedDict, SimpleNamespace):
        made = attempt(new, kind)
        return made if issubclass(kind, TensorBase) else trace.track_new(made)
    if issubclass(base, BaseException | str | int | float):
        return native.call_pure(trace, partial(new, kind), *args, **keywords)
    raise GraphBreak(f"it makes a {kind.__name__}")


_READING = frozenset(
    """copy get items keys values index count __iter__ __len__ __reversed__ __contains__
    isdisjoint issubset issuperset union intersection difference""".split()  # noqa: SIM905
)
_WITH_A_KEY = frozenset(
    ("get", "pop", "setdefault", "move_to_end", "add", "discard", "remove", "__contains__")
)
_OF_NUMPY = frozenset(
    """all any astype copy cumsum flatten item max mean min nonzero prod ravel repeat
    reshape squeeze sum tolist transpose""".split()  # noqa: SIM905
)


def call_method(trace: Trace, method: Any, own: Any, /, *args: Any, **keywords: Any) -> Any:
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
    if name == "__init__" and trace.env.source_of(own) is None:
        if owner is object or issubclass(owner, BaseException):
            return attempt(method, own, *args, **keywords)
        name = "update" if issubclass(owner, dict) else "extend" if owner is list else name
    if owner is slice and name == "indices":
        return _indices(trace, own, *args)
    if issubclass(owner, dict | set | frozenset):
        return _of_mapping(trace, owner, name, containers.realized(trace, own), args, keywords)
    if owner in (list, tuple):
        return _of_sequence(trace, owner, name, own, args, keywords)
    is_new = trace.env.source_of(own) is None
    is_pure = is_constant(own) or (is_new and isinstance(own, re.Match | BaseException))
    if is_pure or (owner is np.ndarray and name in _OF_NUMPY):
        own = native.concrete(trace, own) if owner is np.ndarray else own
        return native.call_pure(trace, method.__get__(own), *args, **keywords)
    raise GraphBreak(f"it calls {owner.__name__}.{name}, which cannot be looked into")


def _indices(trace: Trace, bounds: slice, extent: Any) -> tuple[Any, ...]:
    parts = bounds.start, bounds.stop, bounds.step
    start, stop, step = [each if each is None else operators.index(trace, each) for each in parts]
    step = 1 if step is None else trace.recorder.specialize(step)
    end = partial(attempt, trace.recorder.calculate)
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
        native.will_mutate(trace, own)
    if name in _WITH_A_KEY:
        args = containers.key(trace, args[0]), *args[1:]
    elif issubclass(owner, dict):
        args = [entries(trace, each) for each in args]
    else:
        args = [containers.keys(trace, each) for each in args]
    method: Any = getattr(GuardedDict if type(own) is GuardedDict else owner, name, MISSING)
    if method is MISSING or (type(own) is GuardedDict and name == "popitem"):
        raise GraphBreak(f"it calls {name} of an external dict")
    if name == "update" and owner is OrderedDict and type(own) is not GuardedDict:
        for key, value in [*(args[0] if args else ()), *keywords.items()]:
            containers.set_item(trace, own, key, value)
        return None
    return trace.track_new(attempt(method, own, *args, **keywords))


def entries(trace: Trace, given: Any) -> list[tuple[Any, Any]]:
    """What `dict(given)` would hold."""
    if hasattr(given.__class__, "keys"):
        return containers.entries_of(trace, given)
    pairs = [containers.items_of(trace, each) for each in containers.iterate(trace, given)]
    return [(containers.key(trace, pair[0]), *pair[1:]) for pair in pairs]


def _of_sequence(
    trace: Trace, owner: type, name: str, own: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    if name not in _READING:
        native.will_mutate(trace, own)
    if name == "extend":
        args = [containers.items_of(trace, *args)]
    if (stacked := stacked_in(own)) is not None and name in ("append", "extend"):
        for item in args if name == "append" else args[0]:
            own[0] = stacked = tensor_lists.appended(trace, stacked, item)
        return None
    own = containers.realized(trace, own)
    if name in ("insert", "pop") and args:
        args = trace.recorder.specialize(operators.index(trace, args[0])), *args[1:]
    elif name in ("index", "count", "remove", "sort", "__contains__"):
        own = native.concrete(trace, own, is_changed=name not in _READING)
        args, keywords = native.concrete(trace, (args, keywords))
    return trace.track_new(attempt(getattr(owner, name), own, *args, **keywords))
