"""A converted function: its cache of captures, and the lazy run that stands behind them."""

from __future__ import annotations

import inspect
import struct
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from types import MethodType
from typing import Any, TypeAlias

from jitloom._capture.capturing import Outcome, capture
from jitloom._capture.checking import differences
from jitloom._capture.errors import ConversionError, RetraceWarning
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.insight import Insight
from jitloom._capture.marks import SWITCHES, Converted
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.program import Program
from jitloom._capture.replay.codegen import DryRun, GuardMiss, Replay, emit, guarded
from jitloom._capture.replay.runner import LateGuardMiss, ReplayAborted
from jitloom._capture.spec import matched, normalised, parameter_names
from jitloom._capture.tracer.policy import Experience, Policy
from jitloom._engine.backends import device_named
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError, GradientError
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.runtime.collectives import collective_count
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.value import LOCK
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS

MAX_CAPTURES = 32
"""After so many, a call that fits none runs lazily; with `full_graph` the oldest makes room."""
WARN_AFTER = 16
GENERALISE_AFTER = 6
"""From then on, a test of a size or a number that varies is a branch rather than a guard."""
MAX_REFUSALS = 3
"""A function that is refused so often for one cause is not captured again."""
BACKENDS = None, "unfused"

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Options:
    input_spec: Any = None
    full_graph: bool = False
    backend: str | None = None
    check: bool = False


@dataclass(frozen=True)
class Lazily:
    """What a replay returns where the function must run itself."""

    reason: str


@dataclass
class _Entry:
    replay: Replay
    program: Program | None = None
    """None if it only recognises calls that were refused."""
    rehearse: Replay | None = None


_GIVING_UP = (
    ReplayAborted,
    ArithmeticError,
    GradientError,
    IndexError,
    TypeError,
    ValueError,
    Warning,
    struct.error,
)
"""What the host's part of a replay may raise. The function itself then shows where and why."""
_SIGNALS = frozenset((GuardMiss, Lazily, DryRun))
"""What may come back in place of the function's result."""
_recent = LIVE_TENSORS.recent


class StaticFunction(Insight, Converted):
    """Calls a function by replaying a capture of it."""

    def __init__(self, function: Any, front_end: FrontEnd, options: Options) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"to_static takes a function or a module, but got {function!r}.")
        if options.backend not in BACKENDS:
            raise ValueError(f"to_static got backend={options.backend!r}; use None or 'unfused'.")
        super().__init__(function)
        self.__wrapped__ = function
        self._front_end, self._options = front_end, options
        specs = options.input_spec
        self._specs = None if specs is None else normalised("to_static", specs)
        self._parameters = parameter_names(function) if self._specs else []
        self._is_method = False
        self._experience = Experience()
        self._entries: list[_Entry] = []
        self._quickest: Replay | None = None
        """That of the first entry, if it is a capture and nothing is to be checked."""
        self._refusals: Counter[str] = Counter()

    def describe_as(self, module: Any) -> None:
        """For the `__call__` of a module's class."""
        self.__name__ = self.__qualname__ = type(module).__name__
        self._shown = getattr(type(module), self._front_end.forward)
        self._parameters = parameter_names(self._shown)

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = True

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        if getattr(inspect.getmodule(self), self.__qualname__, None) is self:
            return self.__qualname__
        return StaticFunction, (self.__wrapped__, self._front_end, self._options)

    @property
    def input_spec(self) -> Any:
        return self._specs

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if not SWITCHES.is_enabled or OBSERVERS.of_ops is not None or (CAPTURES and capturing()):
            return self.__wrapped__(*args, **keywords)
        if self._specs:
            self._check_arguments(args, keywords)
        with self._in_job((args, keywords)) if WORLD.is_active else LOCK:
            if len(_recent) > LIVE_TENSORS.deadline:
                LIVE_TENSORS.auto_flush()
            if (latest := self._quickest) is None or SWITCHES.checks or WORLD.is_active:
                result = self._replayed(self._entries, args, keywords)
            else:  # the same, written for speed
                try:
                    result = latest(args, keywords)
                except _GIVING_UP as error:
                    result = self._given_up(error, 0)
                if type(result) is GuardMiss:
                    result = self._replayed(self._entries[1:], args, keywords, result)
            if type(result) not in _SIGNALS:
                return result
            if type(result) is GuardMiss:
                result = self._captured(args, keywords, result.reason)
        if type(result) is Lazily:
            return self._run_lazily(result, args, keywords)
        if type(result) is Outcome:
            return self._run_for_its_error(result, args, keywords)
        return self._run_both_ways(result, args, keywords) if type(result) is DryRun else result

    @contextmanager
    def _in_job(self, arguments: Any) -> Iterator[None]:
        with LOCK, self._front_end.in_job(arguments):
            yield

    def _check_arguments(
        self, args: Sequence[Any], keywords: Keywords
    ) -> dict[int, frozenset[int]]:
        """Also gives the dynamic axes of each array, by its identity."""
        found, names = {}, self._parameters
        for n, spec in enumerate(self._specs or (), start=self._is_method):
            name = names[n] if n < len(names) else f"argument {n}"
            if n < len(args) or name in keywords:
                value = args[n] if n < len(args) else keywords[name]
                for each, array in matched(self.__qualname__, name, spec, value):
                    found[id(array)] = each.dynamic_axes
        return found

    # Replaying

    def _replayed(
        self, entries: list[_Entry], args: Args, keywords: Keywords, miss: GuardMiss | None = None
    ) -> Any:
        """What the first that fits returns, or else the first `Miss`."""
        rehearses = self._options.check or SWITCHES.checks
        turns = WORLD.is_active and collective_count()
        for entry in entries:
            replay = self._rehearsal(entry) if rehearses else entry.replay
            try:
                result = replay(args, keywords)
            except _GIVING_UP as error:
                result = self._given_up(error, turns)
            if type(result) is not GuardMiss:
                return result
            miss = miss or result
        return miss or GuardMiss("it had not been called")

    def _given_up(self, error: Exception, turns: int) -> GuardMiss | Lazily:
        reason = str(error) if isinstance(error, ReplayAborted) else f"it met {error!r}"
        if WORLD.is_active and collective_count() != turns:
            raise DistributedError(
                f"The replay of {self.__qualname__} cannot go on, because {reason}.",
                hint="Running it lazily instead would repeat its collectives.",
            ) from error
        return GuardMiss(reason) if type(error) is LateGuardMiss else Lazily(reason)

    def _rehearsal(self, entry: _Entry) -> Replay:
        if entry.program is not None and entry.rehearse is None:
            entry.rehearse = self._emitted(entry.program, rehearses=True)
        return entry.rehearse or entry.replay

    def _emitted(self, program: Program, *, rehearses: bool = False) -> Replay:
        device = device_named("reference") if self._options.backend else PLACEMENT.device
        return emit(program, self._front_end, device, self._clock, dry_run=rehearses)

    # Capturing

    def _policies(self, args: Args, keywords: Keywords) -> list[Policy]:
        """From the most general capture to the one that is likeliest to succeed."""
        binding_time = (
            BindingTime.BRANCHED if self.trace_count >= GENERALISE_AFTER else BindingTime.GUARDED
        )
        general = Policy(binding_time, self._check_arguments(args, keywords), least_hint=2)
        exact = replace(general, least_hint=0, guess=0, peels=True)
        return [general, exact, replace(general, binding_time=None)]

    def _captured(self, args: Args, keywords: Keywords, why: str) -> Any:
        """Capture the call and replay it. Gives the `Outcome` if the function has raised."""
        for reason, count in self._refusals.items():
            if count >= MAX_REFUSALS:
                return Lazily(reason)
        if len(self._entries) >= MAX_CAPTURES and not self._options.full_graph:
            return Lazily(f"it has been captured {MAX_CAPTURES} times, and now {why}")
        refused: list[Outcome] = []
        for policy in self._policies(args, keywords):
            outcome, entry = self._attempt(args, keywords, policy)
            if entry is not None:
                self._warn_if_restless(why)
                result = self._replayed([entry], args, keywords)
                if type(result) is not GuardMiss:
                    self._keep(entry, why, refused)
                    return result
                outcome = replace(outcome, reason=result.reason)
            refused.append(outcome)
            if not outcome.had_numbers:
                break
        return refused[-1] if refused[-1].has_raised else self._refused(refused[0])

    def _attempt(
        self, args: Args, keywords: Keywords, policy: Policy
    ) -> tuple[Outcome, _Entry | None]:
        start, function = perf_counter(), self.__wrapped__
        outcome = capture(function, args, keywords, self._front_end, self._experience, policy)
        program = outcome.program
        entry = None if program is None else _Entry(self._emitted(program), program)
        self.conversion_seconds += perf_counter() - start
        return outcome, entry

    def _keep(self, entry: _Entry, why: str, refused: list[Outcome]) -> None:
        self._entries = [entry, *self._entries[: MAX_CAPTURES - 1]]
        self._quickest = None if self._options.check else entry.replay
        self._note_capture(entry.program, why)
        if refused:
            self._note(f"was less general, because {self._cause(refused[0])}")

    def _warn_if_restless(self, why: str) -> None:
        if self.trace_count + 1 == WARN_AFTER:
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

    # Running the function itself

    def _run_lazily(self, lazily: Lazily, args: Args, keywords: Keywords) -> Any:
        self.fallback_count += 1
        self._note(f"ran lazily, because {lazily.reason}")
        return self.__wrapped__(*args, **keywords)

    def _run_for_its_error(self, outcome: Outcome, args: Args, keywords: Keywords) -> Any:
        """It raises with a true traceback, if the error that ended the capture is its own."""
        self.fallback_count += 1
        result = self.__wrapped__(*args, **keywords)
        self._note(f"ran lazily, because {self._refused(outcome).reason}")
        return result

    def _run_both_ways(self, rehearsal: DryRun, args: Args, keywords: Keywords) -> Any:
        result = self.__wrapped__(*args, **keywords)
        if (difference := next(differences(rehearsal, result), None)) is not None:
            raise ConversionError(f"The replay of {self.__qualname__} differs: {difference}.")
        return result
