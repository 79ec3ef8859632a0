"""Calls: which code is interpreted, which runs natively, and which is refused."""

from __future__ import annotations

import ast
import dataclasses
import enum
import inspect
from collections.abc import Generator, Iterator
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

from jitloom._engine.handles.handle import Handle
from jitloom._engine.handles.mode import PRECISION
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static import _marks
from jitloom.static._python import attributes, builtins, expressions, methods, natives, statements
from jitloom.static._python.frames import Frame
from jitloom.static._python.source import Definition, FunctionNode, analysed, definition_of
from jitloom.static._tracing.control import split
from jitloom.static._tracing.values import (
    MISSING,
    RESULT,
    STATUS,
    AlwaysRaises,
    Raised,
    Status,
    Union,
    is_constant,
)

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

MAX_FRAMES = 200
_TAKES_NUMBERS = "jitloom._engine.handles.", "jitloom._engine.runtime.", "jitloom._engine.ir.call."
"""The engine's own entrances, which report to the capture."""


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

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return call(self.frame.trace, self, *args, **keywords)


def call(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    kind = type(function)
    if kind is MethodType:
        return call(trace, function.__func__, function.__self__, *args, **keywords)
    if kind is Union:
        return split(trace, function, lambda option: call(trace, option, *args, **keywords))
    if kind is Closure:
        own = function.frame
        return _interpret(trace, own.function, function.definition, function, args, keywords)
    if kind is GenericAlias:
        return call(trace, function.__origin__, *args, **keywords)
    if kind is partial:
        return call(trace, function.func, *function.args, *args, **function.keywords | keywords)
    if isinstance(function, _marks.Converted):
        inner = trace.outside.take_root(function.__wrapped__, function.__name__)
        return call(trace, inner, *args, **keywords)
    is_interpreted = kind is FunctionType and not str(function.__module__).startswith("jitloom")
    for n, arg in enumerate(args if not is_interpreted else ()):
        if type(arg) is Union:
            return split(trace, arg, partial(_call_with, trace, function, args, keywords, n))
    if (model := builtins.model_of(function)) is not None:
        return model(trace, *args, **keywords)
    if kind is FunctionType or kind is attributes.CACHED:
        return _call_function(trace, function, args, keywords)
    if isinstance(function, type):
        return _construct(trace, function, args, keywords)
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        return methods.call(trace, function, *args, **keywords)
    if kind in (BuiltinFunctionType, MethodWrapperType) or natives.is_builtin(kind):
        return builtins.call(trace, function, *args, **keywords)
    _check_not_left_as_python(function)
    if (bound := attributes.special(trace, function, "__call__")) is None:
        return builtins.call(trace, function, *args, **keywords)
    return call(trace, bound, *args, **keywords)


def _call_with(trace: Trace, function: Any, args: Any, keywords: Any, n: int, option: Any) -> Any:
    return call(trace, function, *args[:n], option, *args[n + 1 :], **keywords)


def call_own(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """Interpret a function of this package."""
    function = trace.outside.take_root(function, function.__name__)
    return _interpret(trace, function, definition_of(function), None, args, keywords)


def _call_function(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    front_end, name = trace.front_end, f"{function.__module__}.{function.__qualname__}"
    if name.startswith(
        ("jitloom.static._python.", "jitloom.static._tracing.")
    ):  # a method of one of the capture's own objects
        return natives.attempt(function, *args, **keywords)
    _check_not_left_as_python(function)
    if _marks.is_ignored(function):
        return natives.call_recording(
            trace,
            function,
            *natives.concrete(trace, args, keeps_opaque=True),
            **natives.concrete(trace, keywords, keeps_opaque=True),
        )
    if name.startswith(_TAKES_NUMBERS + front_end.native):
        if name.endswith("set_autocast"):
            trace.journal.touch(PRECISION)
        return natives.call_recording(trace, function, *args, **keywords)
    if name.startswith("numpy."):
        return builtins.call(trace, function, *args, **keywords)
    is_pure = name.startswith(("jitloom._engine.", *front_end.pure))
    if is_pure and not name.startswith(front_end.impure):
        result = _natively(trace, function, args, keywords)
        if result is not MISSING:
            return result
    if type(function) is attributes.CACHED:
        if not name.startswith("jitloom."):
            raise Uncapturable(f"it calls {function.__qualname__}, which has a cache")
        return call(trace, trace.outside.take_root(function.__wrapped__, name), *args, **keywords)
    if (
        function in front_end.uploaders
        and (made := _uploaded(trace, function, args, keywords)) is not None
    ):
        return made
    if function in front_end.substitutes:
        result = call_own(trace, front_end.substitutes[function], *args, **keywords)
        if result is not NotImplemented:
            return result
    is_generated = args and function.__code__.co_filename.startswith("<")
    if is_generated and (result := _generated(trace, function, args, keywords)) is not MISSING:
        return result
    function = trace.outside.take_root(function, function.__qualname__)
    definition = definition_of(function)
    if not name.startswith("jitloom."):
        _guard_code(trace, function)
    return _interpret(trace, function, definition, None, args, keywords)


def _check_not_left_as_python(function: Any) -> None:
    if _marks.is_left_as_python(function):
        name = getattr(function, "__qualname__", type(function).__name__)
        raise Uncapturable(f"it calls {name}, which is marked not_to_static")


def _uploaded(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """For a function that copies the NumPy array which is its first argument."""
    others = (*args[1:], *keywords.values())
    if not args or not all(is_constant(each, trace.front_end.constants) for each in others):
        return None
    return trace.outside.uploaded(partial(function, **keywords), *args)


def _natively(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """`MISSING` if it must be interpreted after all, to see the numbers that it works with."""
    if not natives.survey(trace, (*args, *keywords.values()))[1]:
        return MISSING
    with trace.journal.region() as region:
        try:
            result = natives.call_recording(trace, function, *args, **keywords)
        except Uncapturable:
            return MISSING
        trace.journal.commit(region)
    return result


def _guard_code(trace: Trace, function: FunctionType) -> None:
    guards, source = trace.outside.guards, trace.outside.source_of(function)
    assert source is not None
    test = f"{source.name}.__code__ is {guards.constant(function.__code__)}"
    if source.name != guards.constant(function):
        test += f" and {source.name}.__globals__ is {guards.constant(function.__globals__)}"
    guards.require(test, f"{source.description} is another function")


def _interpret(
    trace: Trace,
    function: FunctionType,
    definition: Definition,
    closure: Closure | None,
    args: Any,
    keywords: dict[str, Any],
) -> Any:
    if len(trace.frames) > MAX_FRAMES:
        raise Uncapturable(f"its calls are nested more than {MAX_FRAMES} deep")
    frame = Frame(
        trace, function, definition.locals, definition, closure.frame if closure else None
    )
    frame.scope.update(_bound(trace, definition.node.args, closure or function, args, keywords))
    if definition.is_generator:
        return resumable(trace, _running(frame, definition.node), frame)
    trace.frames.append(frame)
    try:
        return statements.exhaust(_running(frame, definition.node))
    except (Uncapturable, Raised, AlwaysRaises) as error:
        error.where = error.where or trace.where()
        raise
    finally:
        trace.frames.pop()


def _running(frame: Frame, node: FunctionNode) -> statements.Running:
    if isinstance(node, ast.Lambda):
        return expressions.evaluate(frame, node.body)
    yield from statements.run_block(frame, node.body)
    result = frame.scope[RESULT]
    return split(frame.trace, frame.scope[STATUS], lambda s: result if s is Status.RETURN else None)


def _bound(
    trace: Trace, own: ast.arguments, owner: Any, args: Any, keywords: dict[str, Any]
) -> dict[str, Any]:
    def fail(problem: str) -> Raised:
        return Raised(TypeError(f"{owner.__qualname__}() {problem}"))

    names = [each.arg for each in (*own.posonlyargs, *own.args)]
    values = dict(zip(names, args, strict=False))
    extra: dict[str, Any] = {}
    if own.vararg is not None:
        values[own.vararg.arg] = tuple(args[len(names) :])
    elif len(args) > len(names):
        raise fail("got too many positional arguments")
    named = {each.arg for each in (*own.args, *own.kwonlyargs)}
    for name, value in keywords.items():
        if name in values if name in named else own.kwarg is None:
            raise fail(f"cannot take the keyword {name!r}")
        (values if name in named else extra)[name] = value
    if own.kwarg is not None:
        values[own.kwarg.arg] = trace.journal.born(extra)
    for n, name in enumerate(names, -len(names)):
        if (
            name not in values
            and len(defaults := _defaults(trace, owner, "__defaults__") or ()) >= -n
        ):
            values[name] = defaults[n]
    for name in named.difference(names, values):
        if name in (defaults := _defaults(trace, owner, "__kwdefaults__") or {}):
            values[name] = defaults[name]
    if missing := named.union(names).difference(values):
        raise fail(f"lacks the argument {min(missing)!r}")
    return values


def _defaults(trace: Trace, owner: Any, name: str) -> Any:
    if type(owner) is Closure or str(owner.__module__).startswith("jitloom."):
        return getattr(owner, name)
    return attributes.get(trace, owner, name)


class Resumable(Generator[Any, Any, Any]):
    """An interpreted generator, as the code that drives it sees it."""

    def __init__(self, trace: Trace, running: Any, frame: Frame | None) -> None:
        self._trace, self._running, self._frame = trace, running, frame

    def _resume(self, method: Any, argument: Any) -> Any:
        trace = self._trace
        trace.check_resumable(self)
        depth = len(trace.frames)
        trace.frames += filter(None, [self._frame])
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


def resumable(trace: Trace, running: Iterator[Any], frame: Frame | None = None) -> Any:
    return trace.journal.born(Resumable(trace, running, frame))


def _construct(trace: Trace, kind: type, args: Any, keywords: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum) or natives.is_builtin(kind):
        return builtins.call(trace, kind, *args, **keywords)
    if issubclass(kind, Handle) and (made := _uploaded(trace, kind, args, keywords)) is not None:
        return made
    if issubclass(kind, Handle) or kind.__module__.startswith("jitloom._engine."):
        if not issubclass(kind, tuple):
            args, keywords = natives.concrete(trace, (args, keywords), keeps_opaque=True)
        return natives.call_recording(trace, kind, *args, **keywords)
    if (custom := attributes.special(trace, kind, "__call__")) is not None:
        return call(trace, custom, *args, **keywords)
    if hasattr(kind, "__del__"):
        raise Uncapturable(f"it makes a {kind.__name__}, which has a __del__")
    new = attributes.get(trace, kind, "__new__")
    if isinstance(new, FunctionType):
        made = call(trace, new, kind, *args, **keywords)
    else:
        made = builtins.allocate(trace, new, kind, *args, **keywords)
    if isinstance(made, kind) and attributes.lookup(kind, "__init__") is not object.__init__:
        call(trace, attributes.get(trace, kind, "__init__"), made, *args, **keywords)
    return made


def _generated(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """The constructors of named tuples and dataclasses have no source. Else gives `MISSING`."""
    own = args[0]
    if function.__name__ == "__new__" and hasattr(own, "_fields"):
        return natives.attempt(function, *args, **keywords)
    if function.__name__ != "__init__" or not dataclasses.is_dataclass(own):
        return MISSING
    kind: Any = next(k for k in type(own).__mro__ if vars(k).get("__init__") is function)
    given = natives.attempt(inspect.signature(function).bind, *args, **keywords).arguments
    store = attributes.set_plainly if kind.__dataclass_params__.frozen else attributes.set
    kept, passed = {each.name for each in dataclasses.fields(kind)}, []
    for name, each in kind.__dataclass_fields__.items():
        if name in given:
            value = given[name]
        elif each.default_factory is not dataclasses.MISSING:
            value = call(trace, trace.outside.take_root(each.default_factory, name))
        elif each.default is not dataclasses.MISSING:
            value = trace.outside.take_root(each.default, name)
        else:
            continue
        if name in kept:
            store(trace, own, name, value)
        elif name in inspect.signature(function).parameters:
            passed.append(value)
    if hasattr(kind, "__post_init__"):
        call(trace, attributes.get(trace, own, "__post_init__"), *passed)
    return None
