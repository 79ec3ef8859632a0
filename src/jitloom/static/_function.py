"""A converted function: its cache of captures, and the lazy run that stands behind them."""

from __future__ import annotations

import inspect
import struct
import textwrap
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from types import MethodType
from typing import Any

from jitloom._engine.devices import device_named
from jitloom._engine.devices.job.errors import DistributedError
from jitloom._engine.devices.job.world import WORLD
from jitloom._engine.errors import GradientError
from jitloom._engine.handles.mode import PLACEMENT
from jitloom._engine.handles.upkeep import UPKEEP
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.runtime.flush import LOCK
from jitloom._engine.runtime.turns import turns_so_far
from jitloom._engine.runtime.watching import WATCHERS
from jitloom.static._capturing import Outcome, capture
from jitloom.static._checking import differences
from jitloom.static._errors import ConversionError, RetraceWarning
from jitloom.static._front_end import FrontEnd
from jitloom.static._marks import SWITCHES, Converted
from jitloom.static._program.listing import listing
from jitloom.static._program.numbers import Nature
from jitloom.static._program.program import Program
from jitloom.static._replay.direct import Clock
from jitloom.static._replay.emitting import emit
from jitloom.static._replay.ending import Rehearsal
from jitloom.static._replay.errors import Abandoned, Mismatch
from jitloom.static._replay.source import Miss, Replay, guarded
from jitloom.static._spec import matched, normalised, parameter_names
from jitloom.static._tracing.policy import Experience, Policy

MAX_CAPTURES = 32
"""After so many, a call that fits none runs lazily; with `full_graph` the oldest makes room."""
WARN_AFTER = 16
GENERALISE_AFTER = 6
"""From then on, a test of a size or a number that varies is a branch rather than a guard."""
MAX_REFUSALS = 3
"""A function that is refused so often for one cause is not captured again."""
BACKENDS = None, "unfused"

_GIVING_UP = ArithmeticError, GradientError, IndexError, TypeError, ValueError, struct.error
"""What the host's part of a replay may raise. The function itself then shows where and why."""
_recent = UPKEEP.recent


@dataclass(frozen=True)
class Lazily:
    """What a replay returns where the function must run itself."""

    reason: str


_SIGNALS = frozenset((Lazily, Outcome, Rehearsal))


@dataclass
class _Entry:
    replay: Replay
    program: Program | None = None
    rehearse: Replay | None = None


@dataclass(frozen=True)
class Options:
    input_spec: Any = None
    full_graph: bool = False
    backend: str | None = None
    check: bool = False


class StaticFunction(Converted):
    """Calls a function by replaying a capture of it.

    `trace_count` counts its captures, `fallback_count` the calls that ran lazily, and `reasons`
    holds the latest causes of both.
    """

    def __init__(self, function: Any, front_end: FrontEnd, options: Options) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"to_static takes a function or a module, but got {function!r}.")
        if options.backend not in BACKENDS:
            raise ValueError(f"to_static got backend={options.backend!r}; use None or 'unfused'.")
        self.__wrapped__ = function
        named = getattr(function, "func", function)
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self.__qualname__ = getattr(named, "__qualname__", self.__name__)
        self.__module__, self.__doc__ = named.__module__, named.__doc__
        self.trace_count = self.fallback_count = 0
        self.conversion_seconds = 0.0
        self.reasons: deque[str] = deque(maxlen=MAX_CAPTURES)
        self._front_end, self._options = front_end, options
        specs = options.input_spec
        self._specs = None if specs is None else normalised("to_static", specs)
        self._clock, self._experience = Clock(), Experience()
        self._entries: list[_Entry] = []
        self._latest: Program | None = None
        self._refusals: Counter[str] = Counter()
        self._is_method = False
        self._names: list[str] = []
        self._shown, self._signed = named, function
        """The function that the user thinks of as the converted one."""

    def describe_as(self, module: Any) -> None:
        """For the `__call__` of a module's class."""
        self.__name__ = self.__qualname__ = type(module).__name__
        self._shown = self._signed = getattr(type(module), self._front_end.forward)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        if getattr(inspect.getmodule(self), self.__qualname__, None) is self:
            return self.__qualname__
        return StaticFunction, (self.__wrapped__, self._front_end, self._options)

    def __repr__(self) -> str:
        return f"to_static({self.__qualname__})"

    @property
    def input_spec(self) -> Any:
        return self._specs

    @property
    def compile_seconds(self) -> float:
        """The time spent planning and compiling for replays."""
        return self._clock.seconds

    @property
    def code(self) -> str:
        """The latest capture, or the function's source as long as there is none."""
        if self._latest is not None:
            return listing(self.__name__, self._latest)
        try:
            return textwrap.dedent(inspect.getsource(self._shown))
        except (OSError, TypeError):
            return f"# {self.__name__} has not been captured\n"

    def explain(self) -> str:
        summary = (
            f"{self.__qualname__}: {self.trace_count} traces, {self.fallback_count} lazy calls, "
            f"{self.conversion_seconds:.3f} s converting, {self.compile_seconds:.3f} s compiling"
        )
        return "\n  ".join([summary, *self.reasons])

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not SWITCHES.is_enabled or WATCHERS.of_ops is not None or (CAPTURES and capturing()):
            return self.__wrapped__(*args, **keywords)
        if self._specs:
            self._declared(args, keywords)
        with LOCK:
            if len(_recent) > UPKEEP.deadline:
                UPKEEP.run()
            result = self._replayed(self._entries, args, keywords)
            if type(result) is Miss:
                result = self._captured(args, keywords, result.reason)
        return result if type(result) not in _SIGNALS else self._otherwise(result, args, keywords)

    def _otherwise(self, result: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if type(result) is Rehearsal:
            return self._checked(result, args, keywords)
        if type(result) is Outcome:
            return self._after_error(result, args, keywords)
        self.fallback_count += 1
        self._note(f"ran lazily, because {result.reason}")
        return self.__wrapped__(*args, **keywords)

    def _replayed(self, entries: list[_Entry], args: Any, keywords: dict[str, Any]) -> Any:
        miss, rehearses = None, self._options.check or SWITCHES.checks
        turns = WORLD.is_active and turns_so_far()
        for entry in entries:
            try:
                result = (self._rehearsal(entry) if rehearses else entry.replay)(args, keywords)
            except (Abandoned, *_GIVING_UP) as error:
                reason = str(error) if isinstance(error, Abandoned) else f"it met {error!r}"
                if WORLD.is_active and turns_so_far() != turns:
                    raise DistributedError(
                        f"The replay of {self.__qualname__} cannot go on, because {reason}.",
                        hint="Running it lazily instead would repeat its collectives.",
                    ) from error
                if type(error) is not Mismatch:
                    return Lazily(reason)
                result = Miss(reason)
            if type(result) is not Miss:
                return result
            miss = miss or result
        return miss or Miss("it had not been called")

    def _rehearsal(self, entry: _Entry) -> Replay:
        if entry.rehearse is None:
            entry.rehearse = self._emitted(entry.program, True) if entry.program else entry.replay
        return entry.rehearse

    def _emitted(self, program: Program, rehearses: bool = False) -> Replay:
        device = device_named("reference") if self._options.backend else PLACEMENT.device
        return emit(program, self._front_end, device, self._clock, rehearses=rehearses)

    def _declared(self, args: Any, keywords: dict[str, Any]) -> dict[int, frozenset[int]]:
        """Check the arguments against the specs, and return each array's dynamic axes."""
        found, names = {}, self._names or parameter_names(self._signed)
        self._names = names
        for n, spec in enumerate(self._specs or (), self._is_method):
            name = names[n] if n < len(names) else f"argument {n}"
            if n < len(args) or name in keywords:
                value = args[n] if n < len(args) else keywords[name]
                for each, array in matched(self.__qualname__, name, spec, value):
                    found[id(array)] = each.dynamic_axes
        return found

    def _policies(self, args: Any, keywords: dict[str, Any]) -> Iterator[Policy]:
        """From the most general capture to the one that is likeliest to succeed."""
        is_restless = self.trace_count >= GENERALISE_AFTER
        nature = Nature.BRANCHED if is_restless else Nature.GUARDED
        yield (general := Policy(nature, self._declared(args, keywords), least_hint=2))
        yield replace(general, least_hint=0, guess=0, peels=True)
        yield replace(general, nature=None)

    def _captured(self, args: Any, keywords: dict[str, Any], why: str) -> Any:
        full_graph = self._options.full_graph
        for reason, count in self._refusals.items():
            if count >= MAX_REFUSALS:
                return Lazily(reason)
        if len(self._entries) >= MAX_CAPTURES and not full_graph:
            return Lazily(f"it has been captured {MAX_CAPTURES} times, and now {why}")
        refusal = None
        for policy in self._policies(args, keywords):
            start = perf_counter()
            outcome = capture(
                self.__wrapped__, args, keywords, self._front_end, self._experience, policy
            )
            program = outcome.program
            entry = _Entry(self._emitted(program), program) if program else None
            self.conversion_seconds += perf_counter() - start
            if entry is not None:
                if self.trace_count + 1 == WARN_AFTER:
                    self._warn(why)
                result = self._replayed([entry], args, keywords)
                if type(result) is not Miss:
                    self._keep(entry, why)
                    if refusal is not None:
                        self._note(f"was less general, because {self._cause(refusal)}")
                    return result
                outcome.reason = result.reason
            refusal = refusal or outcome
            if not outcome.had_numbers:
                break
        assert refusal is not None
        return outcome if outcome.raises else self._refused(refusal)

    def _keep(self, entry: _Entry, why: str) -> None:
        self.trace_count += 1
        self._note(f"traced, because {why}")
        self._entries = [entry, *self._entries[: MAX_CAPTURES - 1]]
        self._latest = entry.program

    def _warn(self, why: str) -> None:
        message = f"{self.__qualname__} has been traced {WARN_AFTER} times, now because {why}."
        warnings.warn(message, RetraceWarning, stacklevel=4)

    def _refused(self, outcome: Outcome) -> Lazily:
        reason = self._cause(outcome)
        if self._options.full_graph:
            raise ConversionError(
                f"{self.__qualname__} cannot be captured whole, because {reason}.",
                hint="Without full_graph=True it would run lazily.",
            ) from outcome.cause
        self._refusals[reason] += 1
        lazily = Lazily(reason)
        self._entries = [*self._entries, _Entry(guarded(outcome.guards, outcome.reads, lazily))]
        return lazily

    def _after_error(self, outcome: Outcome, args: Any, keywords: dict[str, Any]) -> Any:
        """The function itself raises with a true traceback, if the error is its own."""
        self.fallback_count += 1
        result = self.__wrapped__(*args, **keywords)
        self._note(f"ran lazily, because {self._refused(outcome).reason}")
        return result

    def _checked(self, rehearsal: Rehearsal, args: Any, keywords: dict[str, Any]) -> Any:
        result = self.__wrapped__(*args, **keywords)
        for difference in differences(rehearsal, result):
            raise ConversionError(f"The replay of {self.__qualname__} differs: {difference}.")
        return result

    def _note(self, reason: str) -> None:
        if reason.startswith("traced") or reason not in self.reasons:
            self.reasons.append(reason)

    def _cause(self, outcome: Outcome) -> str:
        code = getattr(self._shown, "__code__", None)
        start = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        return f"{outcome.reason}, at {outcome.where or start}"
