"""Frames, and where each name lives.

Runners: generators that run statements, so that an interpreted `yield` can pass through them.

`break`, `continue` and `return` set the frame's status. After a branch that may be a union, and
the statements that follow then run in a branch of their own.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from types import FunctionType
from typing import Any, Literal, TypeAlias

from jitloom._capture.interpreter.source import (
    Definition,
    FunctionNode,
    analysed,
    is_library_file,
    is_the_users,
)
from jitloom._capture.program.numbers import Condition, Number
from jitloom._capture.tracer.control_flow import branch, is_option, narrowed, split
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    LOST,
    MISSING,
    RESULT,
    STATUS,
    Internal,
    Raised,
    Scope,
    Status,
    Union,
    is_constant,
    is_engine_object,
)
from jitloom._engine.ir.capture import Uncapturable


class Frame:
    """Of a call of `function`, or of a function or a comprehension that is written inside it."""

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
        self.line: int = parent.line if parent else self.code.co_firstlineno
        self.is_library = is_library_file(self.code.co_filename)
        self.is_the_users = is_the_users(self.code)
        self.scope: Scope = trace.journal.born(Scope({STATUS: Status.NORMAL, RESULT: MISSING}))
        self.handling: list[BaseException] = []
        """The errors whose handlers are running."""

    def set(self, key: str, value: Any) -> None:
        self.trace.journal.touch(self.scope)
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
        outside, function = self.trace.outside, self.function
        source, number = outside.source_of(function), self.code.co_freevars.index(name)
        assert source is not None
        cell = (function.__closure__ or ())[number]
        if (id(function), name) not in self.trace.cells:
            code = f"{source.name}.__closure__[{number}]"
            outside.take(cell, outside.guards.fetch(source, name, code, name))
            self.trace.cells.add((id(function), name))
        return outside.slots(cell)

    def _enclosed(self, name: str) -> Any:
        source = self.trace.outside.source_of(self.function)
        if self.is_library and source is not None and source.is_root:  # never rebound
            cell = (self.function.__closure__ or ())[self.code.co_freevars.index(name)]
            return self._of_library(cell.cell_contents, name)
        return self._cell(name).get("cell_contents", MISSING)

    def _of_library(self, value: Any, name: str) -> Any:
        """Its sets are tables, which are filled as it is imported."""
        is_table = type(value) in (set, frozenset) and all(map(is_constant, value))
        return value if is_table else self.trace.outside.take_root(value, name)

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
            if option is LOST:
                raise Uncapturable(f"{name} may be {LOST.value}")
            return option

        if type(value) is Union and any(x is MISSING or x is LOST for x in value.options.values()):
            return split(self.trace, value, bound)
        return bound(value)

    def _global(self, name: str) -> Any:
        outside, own = self.trace.outside, self.function.__globals__
        builtins: dict[str, Any] = getattr(self.function, "__builtins__", {})
        if self.is_library and name not in outside.globals(own).writes:
            value = own.get(name, builtins.get(name, MISSING))
            if not isinstance(value, int | float | str) and value is not None:  # never rebound
                return value if value is MISSING else self._of_library(value, name)
        value = outside.globals(own).get(name, MISSING)
        if value is MISSING and name in builtins:
            value = builtins[name]
            if not (is_constant(value) or is_engine_object(value)):
                return outside.globals(builtins)[name]
        return value

    def store(self, name: str, value: Any) -> None:
        """`MISSING` deletes."""
        owner = self._owner(name)
        if isinstance(owner, Frame):
            owner.set(name, value)
        elif owner == "closure":
            self._cell(name)["cell_contents"] = value
        else:
            self.trace.outside.globals(self.function.__globals__)[name] = value


class Closure(Internal):
    """A function that interpreted code has defined."""

    # Slots, since `functools.wraps` copies the `__dict__` of one function to another.
    __slots__ = ("__defaults__", "__dict__", "__kwdefaults__", "definition", "frame")

    def __init__(
        self, frame: Frame, node: FunctionNode, evaluate: Callable[[ast.expr], Any]
    ) -> None:
        frame.scope.outlives_return = True
        self.frame, self.definition = frame, analysed(node)
        self.__name__ = self.__qualname__ = getattr(node, "name", "<lambda>")
        own = node.args
        self.__defaults__ = tuple(map(evaluate, own.defaults))
        pairs = zip(own.kwonlyargs, own.kw_defaults, strict=True)
        self.__kwdefaults__ = {name.arg: evaluate(given) for name, given in pairs if given}
        frame.trace.journal.born(vars(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.frame.trace.call(self, *args, **keywords)


class Resumable(Internal, Generator[Any, Any, Any]):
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


Running: TypeAlias = Generator[Any, Any, Any]


def exhaust(running: Running) -> Any:
    """Run to its end where no `yield` can pass, and give what it returns."""
    try:
        next(running)
    except StopIteration as stop:
        return stop.value
    raise Uncapturable("a generator yields behind a condition that depends on data")


def giving(value: Any) -> Running:
    yield from ()
    return value


def choose(
    frame: Frame, test: Condition, then: Callable[[], Running], otherwise: Callable[[], Running]
) -> Running:
    """`branch` for runners."""
    outcome = frame.trace.recorder.decide(test)
    if type(outcome) is not Number:
        return (yield from (then if outcome else otherwise)())
    return branch(frame.trace, outcome, lambda: exhaust(then()), lambda: exhaust(otherwise()))


def unless_left(frame: Frame, run: Callable[[], Running], default: Any = None) -> Running:
    """Run on the paths whose status is still normal."""
    status = frame.scope[STATUS]
    if type(status) is not Union:
        return (yield from run()) if status is Status.NORMAL else default

    def on(is_normal: bool) -> Running:
        frame.set(STATUS, narrowed(status, lambda each: (each is Status.NORMAL) is is_normal))
        return (yield from run()) if is_normal else default

    test = is_option(frame.trace, status, lambda each: each is Status.NORMAL)
    return (yield from choose(frame, test, partial(on, True), partial(on, False)))
