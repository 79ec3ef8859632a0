"""Handlers for the parts of the standard library that reflect on code or keep hidden state."""

from __future__ import annotations

import inspect
import logging
import operator
import re
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from jitloom._capture.directives import CONSTANT_MARK
from jitloom._capture.interpreter import native, operators, polyfills
from jitloom._capture.interpreter.frames import being_handled
from jitloom._capture.program.guards import listed
from jitloom._capture.program.instructions import Warn
from jitloom._capture.tracer.guarded_dict import VALUE
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    Internal,
    attempt,
    is_engine_object,
    is_written_in_python,
)
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import modes

# Signatures


def _signature(trace: Trace, function: Any, **keywords: Any) -> inspect.Signature:
    """`inspect.signature`, with one guard on all that it reads."""
    env, guards = trace.env, trace.env.guards
    is_bound = type(function) is MethodType
    inner = function.__func__ if is_bound else function
    source = env.source_of(inner)
    if source is None or keywords.get("eval_str") or not all(map(_is_function, _wrapped(inner))):
        raise GraphBreak(f"it asks for the signature of a {function.__class__.__name__}")
    if any(env.has_written(vars(each)) for each in _wrapped(inner)):
        raise GraphBreak("it asks for the signature of a function that it has changed")
    test = f"{guards.constant(_has_parts)}({source.name}, {guards.constant(_parts(inner))})"
    guards.require(test, f"the signature of {source.description} has changed")
    subject = MethodType(inner, object()) if is_bound else inner
    found = attempt(inspect.signature, subject, **native.concrete(trace, keywords))
    parameters = [
        each.replace(
            default=env.wrap_root(each.default, name),
            annotation=env.wrap_root(each.annotation, name),
        )
        for name, each in found.parameters.items()
    ]
    result = env.wrap_root(found.return_annotation, "an annotation")
    return trace.effects.register(found.replace(parameters=parameters, return_annotation=result))


def _is_function(value: Any) -> bool:
    return type(value) is FunctionType


def _wrapped(function: Any) -> list[Any]:
    """The function, and each that lies behind it."""
    chain = [function]
    while _is_function(chain[-1]) and (inner := vars(chain[-1]).get("__wrapped__")) is not None:
        if any(inner is each for each in chain):
            break
        chain.append(inner)
    return chain


def _parts(function: Any) -> list[Any]:
    found: list[Any] = []
    for each in _wrapped(function):
        found += each.__code__, each.__defaults__, vars(each).get("__signature__")
        for named in (each.__kwdefaults__ or {}, each.__annotations__):
            found += len(named), *named, *named.values()
    return found


def _has_parts(function: Any, parts: list[Any]) -> bool:
    found = _parts(function)
    return len(found) == len(parts) and all(map(operator.is_, found, parts))


# Functions whose result does not change


def call_in_guards(trace: Trace, function: Any, args: Sequence[Any], keywords: Any) -> Any:
    """Call a cached or a constant function among the guards. Gives `MISSING` if that is unsafe.

    A guard runs on every path and before any effect, which a cache's miss might notice.
    """
    env, guards = trace.env, trace.env.guards
    if not vars(function).get(CONSTANT_MARK) and function.__module__ != "typing":
        has_effects = env.has_effects() or modes() != trace.modes
        if has_effects or trace.recorder.open_branches:
            return MISSING
    found = [_in_guards(trace, each) for each in (*args, *keywords.values())]
    if any(code is None for _, code in found):
        return MISSING
    env.guard_object(function)
    values, count = [value for value, _ in found], len(args)
    with reporting_to(None):
        named = dict(zip(keywords, values[count:], strict=True))
        result = attempt(function, *values[:count], **named)
    codes, name = [code for _, code in found], f"{function.__name__}()"
    pairs = [f"{key!r}: {code}" for key, code in zip(keywords, codes[count:], strict=True)]
    call = f"{guards.constant(function)}(*({listed(codes[:count])}), **{{{listed(pairs)}}})"
    return env.wrap(result, guards.fetch(guards.root(function, name), call, call, name))


def _in_guards(trace: Trace, value: Any) -> tuple[Any, Any]:
    """The real argument and the code for it, which is None if a guard cannot pass it."""
    if (source := trace.env.source_of(value)) is not None:
        trace.env.guard_object(value)  # so that a replay makes no call that a capture has not made
        return trace.env.real(value), None if isinstance(value, TensorBase) else source.name
    if type(value) is tuple:
        parts = [_in_guards(trace, each) for each in value]
        if all(code for _, code in parts):
            return tuple([part for part, _ in parts]), f"({listed(code for _, code in parts)})"
    value = trace.recorder.specialize(value)
    return value, trace.env.guards.constant(value) if trace.is_constant(value) else None


# Copies and deques

_COPIED = object, dict, list, tuple, set, frozenset, OrderedDict
_REDUCERS: dict[Any, Any] = {
    object.__reduce_ex__: polyfills.reduce_object,
    object.__getstate__: polyfills.state_of,
    set.__reduce__: polyfills.reduce_set,
    frozenset.__reduce__: polyfills.reduce_set,
    OrderedDict.__reduce__: polyfills.reduce_ordered,
}


def _reduce(method: Any, trace: Trace, own: Any, *args: Any) -> Any:
    """`__reduce__` and its kin, by which `copy` takes an object apart."""
    kind = own.__class__
    base = next(each for each in kind.__mro__ if not is_written_in_python(each))
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_plain = base in _COPIED and not has_slots and not hasattr(kind, "__getnewargs_ex__")
    has_its_own = method is object.__reduce_ex__ and _is_function(kind.__reduce__)
    if is_engine_object(own) or not (is_plain or has_its_own):
        raise GraphBreak(f"it copies a {kind.__name__}")
    return trace.inline(_REDUCERS[method], own, *args)


def _deque(trace: Trace, iterable: Any = (), maxlen: Any = None) -> Any:
    items = operators.items_of(trace, iterable)
    return trace.track_new(attempt(deque, items, native.concrete(trace, maxlen)))


def _of_deque(name: str, trace: Trace, own: Any, *args: Any) -> Any:
    native.will_mutate(trace, operators.realized(trace, own))
    if name in ("extend", "extendleft"):
        args = (operators.items_of(trace, *args),)
    elif name == "rotate":
        args = native.concrete(trace, args)
    return trace.track_new(attempt(getattr(deque, name), own, *args))


# Context variables


@dataclass(eq=False)
class _Token(Internal):
    variable: ContextVar[Any]
    before: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("var", "old_value", "__enter__", "__exit__"):
            raise GraphBreak("it looks into the token of a context variable")
        raise AttributeError(name)


def _get(trace: Trace, variable: ContextVar[Any], *default: Any) -> Any:
    if (value := trace.env.context(variable).get(VALUE, MISSING)) is not MISSING:
        return value
    if default:
        return default[0]
    trace.env.guard_object(variable)
    return trace.env.wrap_root(attempt(Context().run, variable.get), variable.name)


def _set(trace: Trace, variable: ContextVar[Any], value: Any) -> _Token:
    view = trace.env.context(variable)
    token = trace.effects.register(_Token(variable, view.get(VALUE, MISSING)))
    view[VALUE] = value
    return token


def _reset(trace: Trace, variable: ContextVar[Any], token: Any) -> None:
    if type(token) is not _Token or trace.poison.check(token).variable is not variable:
        raise GraphBreak("it resets a context variable that it has not set")
    trace.env.context(variable)[VALUE] = token.before
    trace.poison.mark(token, "the token of a context variable twice")


# Errors, warnings and logging


def _exception(trace: Trace) -> Any:
    if (error := being_handled(trace)) is None:
        guards = trace.env.guards
        guards.require(f"{guards.constant(sys.exception)}() is None", "an error is being handled")
    return error


def _exc_info(trace: Trace) -> tuple[Any, Any, None]:
    error = _exception(trace)
    return None if error is None else type(error), error, None


def _warn(trace: Trace, message: Any, category: Any = None, stacklevel: Any = 1) -> None:
    message, category, stacklevel = native.concrete(trace, (message, category, stacklevel))
    category = UserWarning if category is None else category
    is_plain = type(message) is str and isinstance(category, type) and issubclass(category, Warning)
    if not is_plain or not trace.frames or trace.recorder.is_for_saving:
        raise GraphBreak("it gives a warning that cannot be replayed")
    frame = trace.frames[-min(max(stacklevel, 1), len(trace.frames))]
    own = frame.function.__globals__
    trace.recorder.emit(Warn(message, frame.code.co_filename, frame.line, own, category))


def _is_enabled_for(trace: Trace, logger: logging.Logger, level: Any) -> bool:
    """It fills a cache under a lock, which no program can tell."""
    source, level = trace.env.source_of(logger), native.concrete(trace, level)
    if source is None or trace.env.has_written(vars(logger)):
        raise GraphBreak("it changes a logger")
    constant, query = trace.env.guards.constant, logging.Logger.isEnabledFor
    answer = attempt(query, logger, level)
    test = f"{constant(query)}({source.name}, {constant(level)}) == {answer}"
    trace.env.guards.require(test, f"the level of {source.description} has changed")
    return answer


def _get_logger(trace: Trace, name: Any = None) -> Any:
    """A name has one logger for ever."""
    return trace.env.wrap_root(attempt(logging.getLogger, native.concrete(trace, name)), "a logger")


def _pure(function: Any, trace: Trace, /, *args: Any, **keywords: Any) -> Any:
    return native.call_pure(trace, function, *args, **keywords)


_OF_RE = "compile escape findall fullmatch match search split sub subn"
_OF_DEQUE = "append appendleft clear copy extend extendleft pop popleft reverse rotate"
HANDLERS: dict[Any, Any] = {
    **{each: partial(_reduce, each) for each in _REDUCERS},
    **{getattr(deque, name): partial(_of_deque, name) for name in _OF_DEQUE.split()},
    deque: _deque,
    **{each: partial(_pure, each) for each in operator.attrgetter(*_OF_RE.split())(re)},
    inspect.signature: _signature,
    logging.getLogger: _get_logger,
    logging.Logger.isEnabledFor: _is_enabled_for,
    sys.exc_info: _exc_info,
    sys.exception: _exception,
    warnings.warn: _warn,
    ContextVar.get: _get,
    ContextVar.set: _set,
    ContextVar.reset: _reset,
}
