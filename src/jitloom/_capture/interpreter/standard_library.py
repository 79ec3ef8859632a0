"""Handlers for the parts of the standard library that reflect on code or keep hidden state."""

from __future__ import annotations

import inspect
import logging
import operator
import re
import sys
import warnings
from collections import OrderedDict, deque
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from jitloom._capture.interpreter import native, operators, polyfills
from jitloom._capture.interpreter.frames import being_handled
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
from jitloom._engine.ir.capture import GraphBreak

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
