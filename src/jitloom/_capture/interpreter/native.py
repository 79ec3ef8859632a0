"""Native calls: uninterpreted code gets only arguments through which it has no unseen effect.

A function or method that is written in C and has no handler runs only if it is known to be pure.
"""

from __future__ import annotations

import bisect
import enum
import operator
import re
import weakref
from collections import OrderedDict, deque
from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from functools import partial, reduce
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from jitloom._capture.interpreter import attributes, operators, polyfills
from jitloom._capture.interpreter.source import is_ours
from jitloom._capture.program.numbers import Number, is_number, is_same, numbers_in
from jitloom._capture.tracer import branch_state, control_flow
from jitloom._capture.tracer.control_flow import split
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    DynamicSequence,
    Stacked,
    Union,
    attempt,
    is_constant,
    is_engine_object,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.aliasing import instance_dict
from jitloom._engine.tensor.base import TensorBase, apply

_DICT_VIEWS = KeysView, ValuesView, ItemsView


def is_builtin(kind: type) -> bool:
    return kind.__module__ in ("builtins", "numpy") or kind in (OrderedDict, deque)


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def will_mutate(trace: Trace, value: Any) -> None:
    if isinstance(value, list | dict | set):
        trace.will_mutate(value)
    elif not is_constant(value) and not isinstance(value, tuple | frozenset):
        trace.check_resumable(value)
        if type(value) is deque:  # no phi merges its states, but a speculation must notice
            trace.effects.will_mutate(value)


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
        return operators.as_range(trace, value)
    if trace.env.source_of(value) is None:
        if isinstance(value, np.ndarray | BaseException | re.Match):
            return trace.poison.check(value)
        if kind is DynamicSequence or isinstance(value, Iterator):
            return map(inner, operators.iterate(trace, value))
        if isinstance(value, _DICT_VIEWS):
            return _view_like(value, list(map(inner, operators.iterate(trace, value))))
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


def are_plain(trace: Trace, values: Sequence[Any]) -> bool:
    """Whether nested arguments hold only constants, and tensors of static shapes."""
    return all(_is_plain(trace, each) for each in list(_leaves(trace, values)))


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
        view_info = [instance_dict(value).get(name) for name in trace.front_end.view_info]
        return is_ours(type(value)) and not numbers_in((value._stored.type.shape, *view_info))
    if isinstance(value, type):
        return is_ours(value) or is_builtin(value)
    if type(value) is np.ndarray:
        return trace.env.source_of(value) is None
    return trace.is_constant(value) or is_engine_object(value)


def call_recording(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call a function that records ops, and may mutate the tensors that it is given."""

    def call_with(old: Any, new: Any) -> Any:
        named = {name: _replaced(each, old, new) for name, each in keywords.items()}
        return call_recording(trace, function, *_replaced(args, old, new), **named)

    if (union := _first_union((*args, *keywords.values()))) is not None:
        return split(trace, union, partial(call_with, union))
    if function is apply:
        flags = [each for each in numbers_in(args[3:]) if type(each.hint) is bool]
        if flags and trace.recorder.is_for_saving:  # which cannot capture again for the other value
            arms = [partial(call_with, flags[0], outcome) for outcome in (True, False)]
            return control_flow.branch(trace, flags[0], *arms)
        check_convertible(trace, args[2])
    passed = partial(_passed, trace, args[0] if function is apply else None)
    leaves = _leaves(trace, (*args, *keywords.values()))
    with control_flow.mutating(trace, [each for each in leaves if isinstance(each, TensorBase)]):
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
        items = [_passed(trace, operand_of, each) for each in operators.realized(trace, value)]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return partial(trace.call, value) if _is_code(value) else value


def _first_union(value: Any) -> Union | None:
    if type(value) in (tuple, list):
        return next(filter(None, map(_first_union, value)), None)
    return value if type(value) is Union else None


def _replaced(value: Any, old: Any, new: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, old, new) for each in value])
    return new if value is old else value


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
    if isinstance(function, weakref.ref):
        if (source := trace.env.source_of(function)) is None:
            return function()
        fetched = trace.env.guards.fetch(source, "()", f"{source.name}()", source.description)
        return trace.env.wrap(function(), fetched)
    is_getter = isinstance(function, operator.attrgetter | operator.itemgetter)
    if isinstance(function, operator.methodcaller) and trace.env.source_of(function) is None:
        return _call_named(trace, function, *args)
    if not is_getter and not _is_pure(function, len(args)):
        raise GraphBreak(f"it calls {getattr(function, '__qualname__', type(function).__name__)}")
    trace.env.guard_object(function)
    return (_get if is_getter else call_pure)(trace, function, *args, **keywords)


def _is_pure(function: Any, arguments: int) -> bool:
    if isinstance(function, type) and issubclass(function, BaseException | np.generic | enum.Enum):
        return True
    if function is bisect.bisect_left or function is bisect.bisect_right:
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
            return operators.get_item(trace, owner, key)
        return reduce(partial(attributes.get, trace), key.split("."), owner)

    _, keys = getter.__reduce__()
    return part(keys[0]) if len(keys) == 1 else tuple(map(part, keys))


def _call_named(trace: Trace, caller: Any, owner: Any) -> Any:
    make, args = caller.__reduce__()
    made = partial(make, *args)  # `make` is itself a partial if there are keywords
    return trace.call(attributes.get(trace, owner, made.args[0]), *made.args[1:], **made.keywords)


def allocate(trace: Trace, new: Any, kind: type, /, *args: Any, **keywords: Any) -> Any:
    """A built-in `__new__`."""
    base = new.__self__
    if base is tuple:
        return tuple.__new__(kind, operators.items_of(trace, args[0]) if args else ())
    if base in (object, dict, list, OrderedDict, SimpleNamespace):
        made = attempt(new, kind)
        return made if issubclass(kind, TensorBase) else trace.track_new(made)
    if issubclass(base, BaseException | str | int | float):
        return call_pure(trace, partial(new, kind), *args, **keywords)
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
        return operators.get_builtin_item(trace, own, *args)
    if name in ("__setitem__", "__delitem__"):
        return operators.set_builtin_item(trace, own, *args)
    if name in ("__eq__", "__ne__", "__add__") and owner in (tuple, list):
        if not isinstance(args[0], owner):
            return NotImplemented
        return operators.of_builtins(trace, name.strip("_"), own, *args)
    if name == "__init__" and trace.env.source_of(own) is None:
        if owner is object or issubclass(owner, BaseException):
            return attempt(method, own, *args, **keywords)
        name = "update" if issubclass(owner, dict) else "extend" if owner is list else name
    if owner is FunctionType and name == "__get__":
        return attempt(method, own, *args)
    if owner is slice and name == "indices":
        return _indices(trace, own, *args)
    if issubclass(owner, dict | set | frozenset | MappingProxyType):
        return _of_mapping(trace, owner, name, operators.realized(trace, own), args, keywords)
    if owner in (list, tuple):
        return _of_sequence(trace, owner, name, own, args, keywords)
    is_new = trace.env.source_of(own) is None
    is_pure = is_constant(own) or (is_new and isinstance(own, re.Match | BaseException))
    if is_pure or (owner is np.ndarray and name in _OF_NUMPY):
        own = concrete(trace, own) if owner is np.ndarray else own
        return call_pure(trace, partial(method, own), *args, **keywords)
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
        will_mutate(trace, own)
    if name in _WITH_A_KEY:
        trace.env.note_key(own, args[0])
        args = operators.key(trace, args[0]), *args[1:]
    elif issubclass(owner, dict):
        args = [entries(trace, each) for each in args]
    else:
        args = [operators.keys(trace, each) for each in args]
    method: Any = getattr(GuardedDict if type(own) is GuardedDict else owner, name, MISSING)
    if method is MISSING or (type(own) is GuardedDict and name == "popitem"):
        raise GraphBreak(f"it calls {name} of an external dict")
    if name == "update" and owner is OrderedDict and type(own) is not GuardedDict:
        for key, value in [*(args[0] if args else ()), *keywords.items()]:
            operators.set_item(trace, own, key, value)
        return None
    return trace.track_new(attempt(method, own, *args, **keywords))


def entries(trace: Trace, given: Any) -> list[tuple[Any, Any]]:
    """What `dict(given)` would hold."""
    if hasattr(given.__class__, "keys"):
        return operators.entries_of(trace, given)
    pairs = [operators.items_of(trace, each) for each in operators.iterate(trace, given)]
    return [(operators.key(trace, pair[0]), *pair[1:]) for pair in pairs]


def _of_sequence(
    trace: Trace, owner: type, name: str, own: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    if name not in _READING:
        will_mutate(trace, own)
    if name == "extend":
        args = [operators.items_of(trace, *args)]
    if (stacked := stacked_in(own)) is not None and name in ("append", "extend"):
        for item in args if name == "append" else args[0]:
            own[0] = stacked = branch_state.appended(trace, stacked, item)
        return None
    own = operators.realized(trace, own)
    if name in ("insert", "pop") and args:
        args = trace.recorder.specialize(operators.index(trace, args[0])), *args[1:]
    elif name == "sort":
        own[:] = sort(trace, own, *args, **keywords)
        return None
    elif name in ("index", "count") and len(args) == 1 and not all(map(is_constant, (*own, *args))):
        return trace.inline(getattr(polyfills, name), own, *args)
    elif name in ("index", "count", "remove", "__contains__"):
        own = concrete(trace, own, is_changed=name not in _READING)
        args, keywords = concrete(trace, (args, keywords))
    return trace.track_new(attempt(getattr(owner, name), own, *args, **keywords))


def sort(trace: Trace, items: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    """`sorted`."""
    items = operators.items_of(trace, items)
    ranks = concrete(trace, items if key is None else [trace.call(key, x) for x in items])
    order = attempt(sorted, range(len(items)), key=ranks.__getitem__, reverse=bool(reverse))
    return trace.effects.register([items[n] for n in order])
