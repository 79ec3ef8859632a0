"""Making instances."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from jitloom._capture.interpreter import attributes, builtins, calls, iteration, natives
from jitloom._capture.interpreter.source import is_ours
from jitloom._capture.tracer.values import MISSING, is_engine_class
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace


def construct(trace: Trace, kind: type, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum) or natives.is_builtin(kind):
        return builtins.call(trace, kind, *args, **keywords)
    if issubclass(kind, TensorBase) or is_engine_class(kind):
        return _natively(trace, kind, args, keywords)
    if (of_metaclass := attributes.special(trace, kind, "__call__")) is not None:
        return calls.call(trace, of_metaclass, *args, **keywords)
    if attributes.definition(trace, kind, "__del__") is not MISSING:
        raise Uncapturable(f"it makes a {kind.__name__}, which has a __del__")
    new = attributes.get(trace, kind, "__new__")
    make = calls.call if isinstance(new, FunctionType) else allocate
    made = make(trace, new, kind, *args, **keywords)
    has_init = attributes.definition(trace, kind, "__init__") is not object.__init__
    if isinstance(made, kind) and has_init:
        calls.call(trace, attributes.get(trace, kind, "__init__"), made, *args, **keywords)
    return made


def _natively(trace: Trace, kind: type, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if issubclass(kind, TensorBase):
        if not is_ours(kind):
            raise Uncapturable(f"it makes a {kind.__name__}, which is a subclass of an array")
        if (made := natives.uploaded(trace, kind, args, keywords)) is not None:
            return made
        natives.check_convertible(trace, [*args, *keywords.values()])
    elif issubclass(kind, tuple):  # which only holds its numbers
        return natives.call_recording(trace, kind, *args, **keywords)
    args, keywords = natives.concrete(trace, (args, keywords), keeps_opaque=True)
    return natives.call_recording(trace, kind, *args, **keywords)


def allocate(trace: Trace, new: Any, kind: type, /, *args: Any, **keywords: Any) -> Any:
    """A built-in `__new__`."""
    base = new.__self__
    if base is tuple:
        return tuple.__new__(kind, iteration.items_of(trace, args[0]) if args else ())
    if base in (object, dict, list, OrderedDict, SimpleNamespace):
        made = natives.attempt(new, kind)
        return made if issubclass(kind, TensorBase) else trace.born(made)
    if issubclass(base, BaseException | str | int | float):
        return natives.call_pure(trace, partial(new, kind), *args, **keywords)
    raise Uncapturable(f"it makes a {kind.__name__}")


def call_generated(
    trace: Trace, function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """The constructors of named tuples and dataclasses have no source. Else gives `MISSING`."""
    if not args or not function.__code__.co_filename.startswith("<"):
        return MISSING
    if function.__name__ == "__new__" and hasattr(args[0], "_fields"):
        return natives.attempt(function, *args, **keywords)
    if function.__name__ == "__init__" and dataclasses.is_dataclass(args[0]):
        return _initialise_dataclass(trace, function, args, keywords)
    return MISSING


def _initialise_dataclass(
    trace: Trace, init: FunctionType, args: Sequence[Any], keywords: dict[str, Any]
) -> None:
    instance, signature = args[0], inspect.signature(init)
    kind: Any = next(each for each in type(instance).__mro__ if vars(each).get("__init__") is init)
    given = natives.attempt(signature.bind, *args, **keywords).arguments
    store = attributes.set_plainly if kind.__dataclass_params__.frozen else attributes.set
    stored = {each.name for each in dataclasses.fields(kind)}
    init_only = []
    for name, field in kind.__dataclass_fields__.items():
        if name not in stored and name not in signature.parameters:  # a class variable
            continue
        value = given[name] if name in given else _default(trace, field)
        if name not in stored:
            init_only.append(value)
        elif value is not MISSING:
            store(trace, instance, name, value)
    if hasattr(kind, "__post_init__"):
        calls.call(trace, attributes.get(trace, instance, "__post_init__"), *init_only)


def _default(trace: Trace, field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return calls.call(trace, trace.outside.take_root(field.default_factory, field.name))
    if field.default is not dataclasses.MISSING:
        return trace.outside.take_root(field.default, field.name)
    return MISSING
