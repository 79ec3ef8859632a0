"""The driver: interpret one call under a trace, and produce a program or a graph break."""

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
from jitloom._capture.tracer.environment import Environment, Policy, ValueProfile
from jitloom._capture.tracer.outputs import CounterFoundError, finish
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import AlwaysRaises, FirstUse, Raised
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.backends.world import WORLD
from jitloom._engine.ir.capture import GraphBreak, reporting_to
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
class CaptureResult:
    guards: Guards
    reads: list[GuardLine] = field(default_factory=list)
    """The guards on what the function read. While they hold, a new capture would end the same way.
    """
    had_numbers: bool = False
    """Whether any number was symbolic. If none was, another policy would make no difference."""
    program: Program | None = None
    reason: str = ""
    """The cause of the graph break, if there is no program."""
    where: str = ""
    cause: BaseException | None = None
    is_first_use: bool = False
    """Whether the graph break may be gone once the function has run."""
    has_raised: bool = False
    """Whether the interpreted code raised, in which case the function itself should too."""


def capture(
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    front_end: FrontEnd,
    profile: ValueProfile,
    policy: Policy,
) -> CaptureResult:
    while True:
        with suppress(CounterFoundError):
            # What a signal's handler computes would otherwise be captured too.
            trace = Interpreter(front_end, profile, policy)
            outcome: CaptureResult = SIGNALS.deferred(_attempt, trace, function, args, keywords)
            if outcome.program is not None or not trace.env.indexed:
                return outcome
            profile.indexed |= dict.fromkeys(trace.env.indexed, False)


def _attempt(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> CaptureResult:
    guards, read_count = trace.env.guards, None
    outcome = CaptureResult(guards)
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
    except GraphBreak as error:
        outcome.reason, outcome.where = str(error), error.where
        outcome.is_first_use = isinstance(error, FirstUse)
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
            raise GraphBreak("it leaves a flag changed")
    finally:
        trace.recorder.close()
        vars(CONTEXT).clear()
        vars(CONTEXT).update(own)
        sys.setrecursionlimit(limit)


def _call(trace: Trace, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    env, guards = trace.env, trace.env.guards
    _guard_settings(guards, trace.front_end)
    test = f"tuple(keywords) == {guards.constant(tuple(keywords))}" if keywords else "not keywords"
    guards.require(f"len(args) == {len(args)} and {test}", "it is called with other arguments")

    is_bound, code = hasattr(function, "__self__"), getattr(function, "__code__", None)
    names = dict(enumerate(code.co_varnames[is_bound : code.co_argcount] if code else ()))
    positional = [
        _argument(env, "args", n, each, names.get(n, f"args[{n}]")) for n, each in enumerate(args)
    ]
    named = {key: _argument(env, "keywords", key, each, key) for key, each in keywords.items()}
    root = env.wrap_root(function, "self" if is_bound else getattr(function, "__name__", "self"))
    return trace.call(root, *positional, **named)


def _guard_settings(guards: Guards, front_end: FrontEnd) -> None:
    """Guard the global settings that ops read natively, unseen by the interpreter."""
    for owner, name, what in (*_MODES, *[(x, name, name) for x, name in front_end.settings]):
        value = getattr(owner, name)
        operator = "==" if isinstance(value, int | tuple) else "is"
        test = f"{guards.constant(owner)}.{name} {operator} {guards.constant(value)}"
        guards.require(test, f"{what} has changed")


def _argument(env: Environment, holder: str, key: int | str, value: Any, what: str) -> Any:
    """Wrap one argument. `holder` is "args" or "keywords", a parameter of the replay."""
    code = f"{holder}[{env.guards.constant(key)}]"
    return env.wrap(value, env.guards.fetch(Source(holder, (holder,), ""), key, code, what))
