"""Calls: which code is interpreted, which runs natively, and which is refused."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

from jitloom._capture.interpreter import (
    attributes,
    builtins,
    classes,
    functions,
    methods,
    models,
    natives,
    queries,
)
from jitloom._capture.interpreter.purity import purity_of
from jitloom._capture.interpreter.source import full_name, is_ours
from jitloom._capture.marks import Converted, is_ignored, is_left_as_python
from jitloom._capture.program.guards import Source
from jitloom._capture.tracer.control import split
from jitloom._capture.tracer.values import MISSING, Raised, Union
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.purity import Purity
from jitloom._engine.tensor.context import CONTEXT, scope_modes, set_mode

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

_PLACEHOLDER = getattr(functools, "Placeholder", object())
_CAPTURES_OWN = "jitloom._capture.interpreter.", "jitloom._capture.tracer."


def call(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    kind = type(function)
    if kind is MethodType:
        return call(trace, function.__func__, function.__self__, *args, **keywords)
    if kind is Union:
        return split(trace, function, lambda option: call(trace, option, *args, **keywords))
    if kind is functions.Closure:
        return functions.interpret(trace, function, args, keywords)
    if kind is GenericAlias:
        return call(trace, function.__origin__, *args, **keywords)
    if kind is partial:
        return call(trace, function.func, *_filled(function, args), **function.keywords | keywords)
    if isinstance(function, Converted):
        source = _source_of(trace, function)
        trace.outside.pin(function)
        natives.attempt(function._check_arguments, args, keywords)
        inner = trace.outside.attribute(function, source, "__wrapped__")
        return call(trace, inner, *args, **keywords)
    takes_unions = kind is FunctionType and not is_ours(function)
    position = next((n for n, arg in enumerate(args) if type(arg) is Union), None)
    if position is None or takes_unions:
        return _dispatch(trace, function, args, keywords)
    before, after = args[:position], args[position + 1 :]
    return split(
        trace, args[position], lambda each: call(trace, function, *before, each, *after, **keywords)
    )


def _filled(function: partial[Any], args: Sequence[Any]) -> list[Any]:
    """From Python 3.14 on, the first arguments take the places that a partial has left open."""
    given = iter(args)
    bound = [next(given, each) if each is _PLACEHOLDER else each for each in function.args]
    if any(each is _PLACEHOLDER for each in bound):
        raise Raised(TypeError("missing positional arguments in 'partial' call"))
    return [*bound, *given]


def _dispatch(trace: Trace, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    kind = type(function)
    if (model := models.model_of(function)) is not None:
        trace.outside.pin(function)
        return model(trace, *args, **keywords)
    if kind is FunctionType or kind is attributes.CACHED:
        return _call_function(trace, function, args, keywords)
    if isinstance(function, type):
        return classes.construct(trace, function, args, keywords)
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        trace.outside.pin(function)
        return methods.call(trace, function, *args, **keywords)
    if kind not in (BuiltinFunctionType, MethodWrapperType) and not natives.is_builtin(kind):
        _check_not_left_as_python(function)
        if (bound := attributes.special(trace, function, "__call__")) is not None:
            return call(trace, bound, *args, **keywords)
    return builtins.call(trace, function, *args, **keywords)


def _call_function(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    name = full_name(function)
    if name.startswith(_CAPTURES_OWN):
        return natives.attempt(function, *args, **keywords)
    _check_not_left_as_python(function)
    if name.startswith("numpy."):
        return builtins.call(trace, function, *args, **keywords)
    if is_ignored(function):
        trace.outside.pin(function)
        args, keywords = natives.concrete(trace, (args, keywords), keeps_opaque=True)
        return natives.call_recording(trace, function, *args, **keywords)
    made = _shortcut(trace, function, args, keywords) if is_ours(function) else MISSING
    if made is not MISSING:
        trace.outside.pin(function)
        return made
    if type(function) is attributes.CACHED:
        raise Uncapturable(f"it calls {function.__qualname__}, which has a cache")
    if (made := classes.call_generated(trace, function, args, keywords)) is not MISSING:
        return made
    _guard_code(trace, function)
    return functions.interpret(trace, function, args, keywords)


def _shortcut(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """For one of jitloom's own functions. Gives `MISSING` if it must be interpreted as it is."""
    front_end, name = trace.front_end, full_name(function)
    queries.check_answerable(trace, function.__name__, [*args, *keywords.values()])
    purity = purity_of(trace, function)
    if purity is Purity.INTRINSIC:
        if function in (set_mode, scope_modes):
            trace.journal.touch(CONTEXT)
        return natives.call_recording(trace, function, *args, **keywords)
    is_pure = purity is Purity.PURE
    if is_pure and (result := _natively(trace, function, args, keywords)) is not MISSING:
        return result
    if type(function) is attributes.CACHED:
        return call(trace, trace.outside.take_root(function.__wrapped__, name), *args, **keywords)
    is_uploader = function in front_end.uploaders
    if is_uploader and (result := natives.uploaded(trace, function, args, keywords)) is not None:
        return result
    if function in front_end.substitutes:
        result = functions.call_own(trace, front_end.substitutes[function], *args, **keywords)
        return MISSING if result is NotImplemented else result
    return MISSING


def _natively(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """`MISSING` if it must be interpreted after all, to see the numbers that it works with."""
    if not natives.survey(trace, (*args, *keywords.values())).is_plain:
        return MISSING
    with trace.journal.region() as region:
        try:
            result = natives.call_recording(trace, function, *args, **keywords)
        except Uncapturable:
            return MISSING
        trace.journal.commit(region)
    return result


def _check_not_left_as_python(function: Any) -> None:
    if is_left_as_python(function):
        name = getattr(function, "__qualname__", type(function).__name__)
        raise Uncapturable(f"it calls {name}, which is marked not_to_static")


def _source_of(trace: Trace, function: Any) -> Source:
    if trace.outside.source_of(function) is None:
        trace.outside.take_root(function, function.__qualname__)
    source = trace.outside.source_of(function)
    assert source is not None
    return source


def _guard_code(trace: Trace, function: FunctionType) -> None:
    """Another function with the same code will do, so a closure may be made for each call."""
    source, guards = _source_of(trace, function), trace.outside.guards
    test = f"{source.name}.__code__ is {guards.constant(function.__code__)}"
    if not source.is_root:
        test += f" and {source.name}.__globals__ is {guards.constant(function.__globals__)}"
    elif is_ours(function):
        return
    guards.require(test, f"{source.description} is another function")
