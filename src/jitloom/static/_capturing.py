"""Capture one call of a function."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jitloom._engine.devices.job.world import WORLD
from jitloom._engine.handles.mode import GRAD, PLACEMENT, PRECISION
from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom.static._front_end import FrontEnd
from jitloom.static._program.guards import Guards, Line, Source
from jitloom.static._program.program import Program
from jitloom.static._program.pruning import pruned
from jitloom.static._python import calls
from jitloom.static._replay.tape import Tape
from jitloom.static._tracing.finishing import CounterFoundError, finish
from jitloom.static._tracing.policy import Experience, Policy
from jitloom.static._tracing.trace import Trace
from jitloom.static._tracing.values import AlwaysRaises, Raised

EXTRA_FRAMES = 8000
"""Each interpreted call takes a few dozen of Python's own."""


@dataclass
class Outcome:
    program: Program | None
    guards: Guards
    reads: list[Line]
    """The guards on what the function has read, under which another capture would end alike."""
    had_numbers: bool
    reason: str = ""
    where: str = ""
    cause: BaseException | None = None
    raises: bool = False


def capture(
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    front_end: FrontEnd,
    experience: Experience,
    policy: Policy,
) -> Outcome:
    while True:
        trace = Trace(front_end, experience, policy)
        guards, count = trace.outside.guards, None
        outcome = Outcome(None, guards, [], False)
        try:
            with _sandbox(trace):
                result = _call(trace, function, args, keywords)
                count = len(guards.lines)
                program = pruned(finish(trace, result))
                Tape(program)  # which may refuse
            outcome.program = program
        except CounterFoundError:
            continue
        except Uncapturable as error:
            outcome.reason, outcome.where = str(error), error.where
        except (Raised, AlwaysRaises) as raised:
            outcome.reason, outcome.cause = f"its capture raised {raised.error!r}", raised.error
            outcome.raises, outcome.where = True, raised.where
        except Exception as error:  # a limit or a fault of the converter must not stop the program
            outcome.reason, outcome.cause = f"the converter failed with {error!r}", error
        outcome.reads, outcome.had_numbers = guards.lines[:count], trace.recorder.has_numbers
        return outcome


@contextmanager
def _sandbox(trace: Trace) -> Iterator[None]:
    modes, limit = (GRAD.enabled, PRECISION.substitute), sys.getrecursionlimit()
    sys.setrecursionlimit(limit + EXTRA_FRAMES)
    try:
        with reporting_to(trace.recorder):
            yield
        if (GRAD.enabled, PRECISION.substitute) != modes:
            raise Uncapturable("it leaves a flag changed")
    finally:
        GRAD.enabled, PRECISION.substitute = modes
        sys.setrecursionlimit(limit)


def _call(trace: Trace, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    outside, guards = trace.outside, trace.outside.guards
    modes = (
        (GRAD, "enabled"),
        (PLACEMENT, "device"),
        (PRECISION, "substitute"),
        (WORLD, "is_active"),
    )
    for owner, name in (*modes, *trace.front_end.settings):
        value = getattr(owner, name)
        test = f"{guards.constant(owner)}.{name} {'==' if isinstance(value, int) else 'is'}"
        guards.require(
            f"{test} {guards.constant(value)}", f"{_SETTINGS.get(name, name)} has changed"
        )
    names = f"tuple(keywords) == {guards.constant(tuple(keywords))}" if keywords else "not keywords"
    guards.require(f"len(args) == {len(args)} and {names}", "it is called with other arguments")

    def argument(owner: str, key: Any, value: Any, description: str) -> Any:
        code = f"{owner}[{guards.constant(key)}]"
        return outside.take(
            value, guards.fetch(Source(owner, (owner,), ""), key, code, description)
        )

    described = _parameter_names(function)
    positional = [
        argument("args", n, each, described[n] if n < len(described) else f"args[{n}]")
        for n, each in enumerate(args)
    ]
    named = {name: argument("keywords", name, each, name) for name, each in keywords.items()}
    name = getattr(function, "__name__", "self")
    return calls.call(
        trace,
        outside.take_root(function, "self" if hasattr(function, "__self__") else name),
        *positional,
        **named,
    )


_SETTINGS = {
    "enabled": "the grad mode",
    "device": "the device",
    "substitute": "mixed precision",
    "is_active": "in_mpi",
}


def _parameter_names(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
