"""Capture one call of a function."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.interpreter import native
from jitloom._capture.interpreter.calls import Interpreter
from jitloom._capture.program.guards import GuardLine, Guards, Source
from jitloom._capture.program.program import Program, eliminate_dead_code
from jitloom._capture.replay.autograd import Activity
from jitloom._capture.tracer.environment import Outside
from jitloom._capture.tracer.finalize import CounterFoundError, finish
from jitloom._capture.tracer.policy import Experience, Policy
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import AlwaysRaises, Raised
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.backends.world import WORLD
from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT, modes

EXTRA_FRAMES = 8000
"""Each interpreted call takes a few dozen of Python's own."""

_MODES = (
    (CONTEXT, "grad_enabled", "the grad mode"),
    (CONTEXT, "autocast", "mixed precision"),
    (PLACEMENT, "device", "the device"),
    (WORLD, "is_active", "in_mpi"),
)


@dataclass
class Outcome:
    guards: Guards
    reads: list[GuardLine] = field(default_factory=list)
    """The guards on what the function has read, under which another capture would end alike."""
    had_numbers: bool = False
    """Otherwise another policy would make no difference."""
    program: Program | None = None
    reason: str = ""
    """Why there is no program."""
    where: str = ""
    cause: BaseException | None = None
    has_raised: bool = False
    """Whether the interpreted code has, as the function itself then should."""


def capture(
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    front_end: FrontEnd,
    experience: Experience,
    policy: Policy,
) -> Outcome:
    while True:
        with suppress(CounterFoundError):
            # What a signal's handler computes would otherwise be captured too.
            trace = Interpreter(front_end, experience, policy)
            return SIGNALS.deferred(_attempt, trace, function, args, keywords)


def _attempt(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Outcome:
    guards, read_count = trace.outside.guards, None
    outcome = Outcome(guards)
    trace.recorder.call_back = partial(native.call_rule, trace)
    try:
        with _sandbox(trace):
            result = _call(trace, function, args, keywords)
            read_count = len(guards.lines)
            program = eliminate_dead_code(finish(trace, result))
            Activity(program)  # which may refuse
        outcome.program = program
    except CounterFoundError:
        raise
    except Uncapturable as error:
        outcome.reason, outcome.where = str(error), error.where
    except (Raised, AlwaysRaises) as raised:
        outcome.reason, outcome.where = f"its capture raised {raised.error!r}", raised.where
        outcome.cause, outcome.has_raised = raised.error, True
    except Exception as error:  # a limit or a fault of the converter must not stop the program
        outcome.reason, outcome.cause = f"the converter failed with {error!r}", error
    outcome.reads, outcome.had_numbers = guards.lines[:read_count], trace.recorder.has_numbers
    return outcome


@contextmanager
def _sandbox(trace: Trace) -> Iterator[None]:
    own, limit = dict(vars(CONTEXT)), sys.getrecursionlimit()
    sys.setrecursionlimit(limit + EXTRA_FRAMES)
    try:
        with reporting_to(trace.recorder):
            yield
        if modes() != trace.modes:
            raise Uncapturable("it leaves a flag changed")
    finally:
        trace.recorder.close()
        vars(CONTEXT).clear()
        vars(CONTEXT).update(own)
        sys.setrecursionlimit(limit)


def _call(trace: Trace, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    outside, guards = trace.outside, trace.outside.guards
    _guard_settings(guards, trace.front_end)
    test = f"tuple(keywords) == {guards.constant(tuple(keywords))}" if keywords else "not keywords"
    guards.require(f"len(args) == {len(args)} and {test}", "it is called with other arguments")

    is_bound, code = hasattr(function, "__self__"), getattr(function, "__code__", None)
    names = dict(enumerate(code.co_varnames[is_bound : code.co_argcount] if code else ()))
    positional = [
        _argument(outside, "args", n, each, names.get(n, f"args[{n}]"))
        for n, each in enumerate(args)
    ]
    named = {key: _argument(outside, "keywords", key, each, key) for key, each in keywords.items()}
    root = outside.take_root(
        function, "self" if is_bound else getattr(function, "__name__", "self")
    )
    return trace.call(root, *positional, **named)


def _guard_settings(guards: Guards, front_end: FrontEnd) -> None:
    """What recording reads, though no interpreted code need do so."""
    for owner, name, what in (*_MODES, *[(x, name, name) for x, name in front_end.settings]):
        value = getattr(owner, name)
        operator = "==" if isinstance(value, int | tuple) else "is"
        test = f"{guards.constant(owner)}.{name} {operator} {guards.constant(value)}"
        guards.require(test, f"{what} has changed")


def _argument(outside: Outside, holder: str, key: int | str, value: Any, what: str) -> Any:
    """`holder` is a parameter of the replay."""
    code = f"{holder}[{outside.guards.constant(key)}]"
    return outside.take(value, outside.guards.fetch(Source(holder, (holder,), ""), key, code, what))
