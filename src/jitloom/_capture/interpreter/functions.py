"""Interpreted functions and generators, and the binding of their parameters."""

from __future__ import annotations

import ast
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from jitloom._capture.interpreter import attributes, calls, expressions, statements
from jitloom._capture.interpreter.flow import Running, exhaust
from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.interpreter.source import FunctionNode, analysed, definition_of, is_ours
from jitloom._capture.tracer.control import split
from jitloom._capture.tracer.values import MISSING, RESULT, STATUS, AlwaysRaises, Raised, Status
from jitloom._engine.ir.capture import Uncapturable

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

MAX_FRAMES = 200


class Closure:
    """A function that interpreted code has defined."""

    # Slots, since `functools.wraps` copies the `__dict__` of one function to another.
    __slots__ = ("__defaults__", "__dict__", "__kwdefaults__", "definition", "frame")

    def __init__(self, frame: Frame, node: FunctionNode) -> None:
        frame.scope.outlives_return = True
        self.frame, self.definition = frame, analysed(node)
        self.__name__ = self.__qualname__ = getattr(node, "name", "<lambda>")
        own, evaluate = node.args, partial(expressions.evaluate, frame)
        self.__defaults__ = tuple(map(evaluate, own.defaults))
        pairs = zip(own.kwonlyargs, own.kw_defaults, strict=True)
        self.__kwdefaults__ = {name.arg: evaluate(given) for name, given in pairs if given}
        frame.trace.journal.born(vars(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return calls.call(self.frame.trace, self, *args, **keywords)


def call_own(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Interpret a function of this package."""
    return interpret(trace, trace.outside.take_root(function, function.__name__), args, keywords)


def interpret(
    trace: Trace, function: FunctionType | Closure, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if len(trace.frames) > MAX_FRAMES:
        raise Uncapturable(f"its calls are nested more than {MAX_FRAMES} deep")
    if isinstance(function, Closure):
        definition, parent = function.definition, function.frame
        frame = Frame(trace, parent.function, definition.locals, definition, parent)
    else:
        definition = definition_of(function)
        frame = Frame(trace, function, definition.locals, definition, None)
    frame.scope.update(_parameters(trace, definition.node.args, function, args, keywords))
    running = _running(frame, definition.node)
    if definition.is_generator:
        frame.scope.is_of_generator = True
        return resumable(trace, running, frame)
    trace.frames.append(frame)
    try:
        return exhaust(running)
    except (Uncapturable, Raised, AlwaysRaises) as error:
        error.where = error.where or trace.where()
        raise
    finally:
        trace.frames.pop()


def _running(frame: Frame, node: FunctionNode) -> Running:
    if isinstance(node, ast.Lambda):
        return expressions.evaluate(frame, node.body)
    yield from statements.run_block(frame, node.body)
    result = frame.scope[RESULT]
    return split(frame.trace, frame.scope[STATUS], lambda s: result if s is Status.RETURN else None)


def _parameters(
    trace: Trace, own: ast.arguments, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """The value of each. Its errors need no care, since the function itself then raises them."""

    def error(problem: str) -> Raised:
        return Raised(TypeError(f"{function.__qualname__}() {problem}"))

    positional = [each.arg for each in (*own.posonlyargs, *own.args)]
    nameable = {each.arg for each in (*own.args, *own.kwonlyargs)}
    values = dict(zip(positional, args, strict=False))
    if own.vararg is not None:
        values[own.vararg.arg] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise error("got too many positional arguments")
    extra: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in nameable and name not in values:
            values[name] = value
        elif name not in nameable and own.kwarg is not None:
            extra[name] = value
        else:
            raise error(f"cannot take the keyword {name!r}")
    if own.kwarg is not None:
        values[own.kwarg.arg] = trace.journal.born(extra)
    for name in (*positional, *[each.arg for each in own.kwonlyargs]):
        if name not in values:
            values[name] = _default(trace, function, positional, name)
            if values[name] is MISSING:
                raise error(f"lacks the argument {name!r}")
    return values


def _default(trace: Trace, function: Any, positional: list[str], name: str) -> Any:
    is_fixed = type(function) is Closure or is_ours(function)
    get: Callable[[Any, str], Any] = getattr if is_fixed else partial(attributes.get, trace)
    if name not in positional:
        named = get(function, "__kwdefaults__")
        return MISSING if named is None else named.get(name, MISSING)
    defaults = get(function, "__defaults__") or ()
    from_end = len(positional) - positional.index(name)
    return defaults[-from_end] if from_end <= len(defaults) else MISSING


class Resumable(Generator[Any, Any, Any]):
    """An interpreted generator, as the code that drives it sees it."""

    def __init__(self, trace: Trace, running: Any, frame: Frame | None) -> None:
        self._trace, self._running, self._frame = trace, running, frame

    def _resume(self, method: Callable[[Any], Any], argument: Any) -> Any:
        trace = self._trace
        trace.check_resumable(self)
        depth = len(trace.frames)
        if self._frame is not None:
            trace.frames.append(self._frame)
        try:
            return method(argument)
        except Uncapturable as error:
            error.where = error.where or trace.where()
            raise
        finally:
            del trace.frames[depth:]

    def send(self, value: Any) -> Any:
        return self._resume(self._running.send, value)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        error = error if value is None else value
        return self._resume(self._running.throw, error if type(error) is Raised else Raised(error))


def resumable(trace: Trace, running: Iterator[Any], frame: Frame | None = None) -> Resumable:
    return trace.journal.born(Resumable(trace, running, frame))
