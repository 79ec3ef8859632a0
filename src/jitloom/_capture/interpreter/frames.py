"""Frames and name resolution, closures, generators, and the runners that execute statements.

A runner is a generator, so that an interpreted `yield` can pass through it. `break`, `continue` and
`return` set the frame's status. After a branch the status may be a `Union`, and the statements that
follow are then predicated on it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any, Literal, TypeAlias

from jitloom._capture.interpreter.source import (
    Definition,
    FunctionNode,
    analysed,
    is_library_file,
    is_user_code,
)
from jitloom._capture.program.numbers import Condition, Number
from jitloom._capture.tracer.control_flow import branch, is_option, narrowed, split
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    NOT_CARRIED,
    RESULT,
    STATUS,
    Internal,
    Marker,
    Raised,
    Scope,
    Status,
    Union,
    is_constant,
    is_engine_object,
)
from jitloom._engine.ir.capture import GraphBreak


class Frame:
    """The frame of a call of `function`, or of a closure or a comprehension inside it."""

    def __init__(
        self,
        trace: Trace,
        function: FunctionType,
        names: Iterable[str],
        definition: Definition | None,
        parent: Frame | None,
    ) -> None:
        self.trace, self.function = trace, function
        self.definition, self.parent = definition, parent
        self.names = frozenset(names)
        self.code = function.__code__
        self.qualname: str = parent.qualname if parent else self.code.co_qualname
        self.line: int = parent.line if parent else self.code.co_firstlineno
        self.is_library = is_library_file(self.code.co_filename)
        self.is_user_code = is_user_code(self.code)
        self.scope: Scope = trace.effects.register(Scope({STATUS: Status.NORMAL, RESULT: MISSING}))
        self.handling: list[BaseException] = []
        """The errors whose handlers are running."""

    def set(self, key: str, value: Any) -> None:
        self.trace.effects.will_mutate(self.scope)
        self.scope[key] = value

    def _owner(self, name: str) -> Frame | Literal["closure", "global"]:
        frame: Frame | None = self
        while frame is not None:
            if name in frame.names:
                return frame
            if frame.definition is not None and name in frame.definition.globals:
                return "global"
            frame = frame.parent
        return "closure" if name in self.code.co_freevars else "global"

    def _cell(self, name: str) -> Any:
        env, function = self.trace.env, self.function
        source, number = env.source_of(function), self.code.co_freevars.index(name)
        assert source is not None
        cell = (function.__closure__ or ())[number]
        if (id(function), name) not in self.trace.cells:
            code = f"{source.name}.__closure__[{number}]"
            env.wrap(cell, env.guards.fetch(source, name, code, name))
            self.trace.cells.add((id(function), name))
        return env.slots(cell)

    def _enclosed(self, name: str) -> Any:
        source = self.trace.env.source_of(self.function)
        if self.is_library and source is not None and source.is_root:  # never rebound
            cell = (self.function.__closure__ or ())[self.code.co_freevars.index(name)]
            return self._of_library(cell.cell_contents, name)
        return self._cell(name).get("cell_contents", MISSING)

    def _of_library(self, value: Any, name: str) -> Any:
        """Wrap a global of jitloom's. Its sets are constant tables, and need no guard."""
        is_table = type(value) in (set, frozenset) and all(map(is_constant, value))
        return value if is_table else self.trace.env.wrap_root(value, name)

    def load(self, name: str) -> Any:
        owner = self._owner(name)
        if isinstance(owner, Frame):
            value = owner.scope.get(name, MISSING)
        elif owner == "closure":
            value = self._enclosed(name)
        else:
            value = self._global(name)

        def bound(option: Any) -> Any:
            if option is MISSING:
                kind = UnboundLocalError if owner is self else NameError
                raise Raised(kind(f"{name!r} is used before it is given a value"))
            if option is NOT_CARRIED:
                raise GraphBreak(f"{name} may be {NOT_CARRIED.value}")
            return option

        if type(value) is Union and any(type(x) is Marker for x in value.options.values()):
            return split(self.trace, value, bound)
        return bound(value)

    def _global(self, name: str) -> Any:
        env, own = self.trace.env, self.function.__globals__
        builtins: dict[str, Any] = getattr(self.function, "__builtins__", {})
        if self.is_library and name not in env.globals(own).writes:
            value = own.get(name, builtins.get(name, MISSING))
            if not isinstance(value, int | float | str) and value is not None:  # never rebound
                return value if value is MISSING else self._of_library(value, name)
        value = env.globals(own).get(name, MISSING)
        if value is MISSING and name in builtins:
            value = builtins[name]
            if not (is_constant(value) or is_engine_object(value)):
                return env.globals(builtins)[name]
        return value

    def store(self, name: str, value: Any) -> None:
        """`MISSING` deletes."""
        owner = self._owner(name)
        if isinstance(owner, Frame):
            owner.set(name, value)
        elif owner == "closure":
            self._cell(name)["cell_contents"] = value
        else:
            self.trace.env.globals(self.function.__globals__)[name] = value


def being_handled(trace: Trace) -> Any:
    """The error whose handler is running, if the captured function has caught one."""
    frames: list[Any] = trace.frames
    return next((each.handling[-1] for each in reversed(frames) if each.handling), None)


class Closure(Internal):
    """A function that interpreted code has defined."""

    # Slots, since `functools.wraps` copies the `__dict__` of one function to another.
    __slots__ = ("__defaults__", "__dict__", "__kwdefaults__", "definition", "frame")

    def __init__(
        self, frame: Frame, node: FunctionNode, evaluate: Callable[[ast.expr], Any]
    ) -> None:
        frame.scope.outlives_return = True
        self.frame, self.definition = frame, analysed(node)
        self.__name__ = getattr(node, "name", "<lambda>")
        self.__qualname__ = f"{frame.qualname}.<locals>.{self.__name__}"
        self.__doc__ = None if isinstance(node, ast.Lambda) else ast.get_docstring(node, False)
        self.__module__ = frame.function.__globals__.get("__name__", "")
        own = node.args
        self.__defaults__ = tuple(map(evaluate, own.defaults))
        pairs = zip(own.kwonlyargs, own.kw_defaults, strict=True)
        self.__kwdefaults__ = {name.arg: evaluate(given) for name, given in pairs if given}
        frame.trace.effects.register(vars(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.frame.trace.call(self, *args, **keywords)


class Resumable(Internal, Generator[Any, Any, Any]):
    """An interpreted generator, as the code that drives it sees it."""

    def __init__(self, trace: Trace, runner: Any, frame: Frame | None) -> None:
        self._trace, self._runner, self._frame = trace, runner, frame
        self.kind: type = GeneratorType
        """What it passes for. A polyfill's stands for a built-in iterator."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def _resume(self, method: Callable[[Any], Any], argument: Any) -> Any:
        trace = self._trace
        trace.check_resumable(self)
        depth = len(trace.frames)
        if self._frame is not None:
            trace.frames.append(self._frame)
        try:
            return method(argument)
        except GraphBreak as error:
            error.where = error.where or trace.recorder.where()
            raise
        except Raised as raised:
            if not isinstance(raised.error, StopIteration):
                raise
            leaked = RuntimeError("generator raised StopIteration")
            leaked.__cause__ = raised.error
            raise Raised(trace.effects.register(leaked), is_exact=True) from None
        finally:
            del trace.frames[depth:]

    def send(self, value: Any) -> Any:
        return self._resume(self._runner.send, value)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        error = error if value is None else value
        if type(error) is not Raised:
            made = self._trace.call(error) if isinstance(error, type) else error
            error = Raised(made, is_exact=True)  # one that is not has been poisoned already
        return self._resume(self._runner.throw, error)

    def close(self) -> None:
        try:
            self.throw(GeneratorExit)
        except StopIteration as stop:
            if stop.value is not None:  # which each Python treats in its own way
                raise GraphBreak("a generator returns a value when it is closed") from None
        except Raised as raised:
            if not isinstance(raised.error, GeneratorExit):
                raise
        else:
            raise RuntimeError("generator ignored GeneratorExit")


def resumable(trace: Trace, runner: Iterator[Any], frame: Frame | None = None) -> Resumable:
    return trace.effects.register(Resumable(trace, runner, frame))


Runner: TypeAlias = Generator[Any, Any, Any]


def exhaust(runner: Runner) -> Any:
    """Run a runner to its end, where a `yield` is a graph break, and give its result."""
    try:
        next(runner)
    except StopIteration as stop:
        return stop.value
    raise GraphBreak("a generator yields behind a condition that depends on data")


def returning(value: Any) -> Runner:
    yield from ()
    return value


def choose(
    frame: Frame, test: Condition, then: Callable[[], Runner], otherwise: Callable[[], Runner]
) -> Runner:
    """`branch` for runners."""
    outcome = frame.trace.recorder.decide(test)
    if type(outcome) is not Number:
        return (yield from (then if outcome else otherwise)())
    return branch(frame.trace, outcome, lambda: exhaust(then()), lambda: exhaust(otherwise()))


def unless_exited(frame: Frame, run: Callable[[], Runner], default: Any = None) -> Runner:
    """Run on the paths whose status is still normal."""
    status = frame.scope[STATUS]
    if type(status) is not Union:
        return (yield from run()) if status is Status.NORMAL else default

    def on(is_normal: bool) -> Runner:
        frame.set(STATUS, narrowed(status, lambda each: (each is Status.NORMAL) is is_normal))
        return (yield from run()) if is_normal else default

    test = is_option(frame.trace, status, lambda each: each is Status.NORMAL)
    return (yield from choose(frame, test, partial(on, True), partial(on, False)))
