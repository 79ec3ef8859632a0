"""Runners: generators that run statements, so that an interpreted `yield` can pass through them.

`break`, `continue` and `return` set the frame's status. After a branch that may be a union, and
the statements that follow then run in a branch of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeAlias

from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.program.numbers import Condition, Number
from jitloom._capture.tracer.control import branch, is_option, narrowed
from jitloom._capture.tracer.values import STATUS, Status, Union
from jitloom._engine.ir.capture import Uncapturable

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
