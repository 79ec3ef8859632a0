"""`StaticFunction`, which `to_static` returns, converted modules, and `check=True`.

A call replays the first cached capture whose guards pass, or else is captured. After a graph break
it falls back on the function itself, which runs lazily.
"""

from __future__ import annotations

import inspect
import struct
import textwrap
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from jitloom._capture.capture import CaptureResult, capture
from jitloom._capture.directives import SWITCHES, Converted
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.program import Program, Rebind, listing
from jitloom._capture.replay.codegen import DryRun, GuardMiss, Replay, emit, guarded
from jitloom._capture.replay.segments import Clock, LateGuardMiss, ReplayAborted
from jitloom._capture.spec import matched, normalised, parameter_names
from jitloom._capture.tracer.environment import Policy, ValueProfile
from jitloom._capture.tracer.side_effects import slots_of
from jitloom._capture.tracer.values import is_constant
from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError, GradientError, JitloomError
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.runtime.batched import TRANSFORMS
from jitloom._engine.runtime.collectives import collective_count
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.vmap import is_transforming
from jitloom._pickle_paths import stored


class ConversionError(JitloomError):
    """A function cannot be captured whole, or a check has found that a replay differs from it."""


class RetraceWarning(UserWarning):
    """A converted function keeps being captured again."""


class FallbackWarning(UserWarning):
    """A converted function cannot be captured, and runs lazily."""


_COUNTERS = "trace_count", "fallback_count", "conversion_seconds", "compile_seconds"
ATTRIBUTES = (*_COUNTERS, "reasons", "code", "explain")
_MAX_REASONS = 32


class Diagnostics:
    """`trace_count` counts its captures, `fallback_count` the calls that ran lazily, and `reasons`
    holds the latest causes of both.
    """

    def __init__(self, function: Any) -> None:
        self._shown = shown = getattr(function, "func", function)
        """The function that the user thinks of as the converted one."""
        self.__name__: str = getattr(shown, "__name__", type(shown).__name__)
        self.__qualname__: str = getattr(shown, "__qualname__", self.__name__)
        self.__module__, self.__doc__ = shown.__module__, shown.__doc__
        self.trace_count = self.fallback_count = 0
        self.conversion_seconds = 0.0
        self.reasons: deque[str] = deque(maxlen=_MAX_REASONS)
        self._clock = Clock()
        self._latest: Program | None = None

    def __repr__(self) -> str:
        return f"to_static({self.__qualname__})"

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

    def _note(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def _cause(self, outcome: CaptureResult) -> str:
        code = getattr(self._shown, "__code__", None)
        start = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        return f"{outcome.reason}, at {outcome.where or start}"


MAX_CAPTURES = 32
"""Beyond this, a call that misses every guard runs lazily; `full_graph` evicts the oldest."""
WARN_AFTER = 16
GENERALISE_AFTER = 6
"""After so many captures, a test of a symbolic size or number is a branch, not a guard."""
MAX_GRAPH_BREAKS = 3
"""After so many graph breaks with one cause, a function is not captured again."""
RECHECK_EVERY = 16
"""A function that has never been captured, and has run lazily so often, tests its guards only at
every such call."""
BACKENDS = None, "unfused"

Args: TypeAlias = tuple[Any, ...]
Keywords: TypeAlias = dict[str, Any]


@stored
@dataclass(frozen=True)
class Options:
    input_spec: Any = None
    full_graph: bool = False
    backend: str | None = None
    check: bool = False


@dataclass(frozen=True)
class Fallback:
    """What a replay returns where the function must run itself."""

    reason: str


@dataclass
class _Entry:
    replay: Replay
    program: Program | None = None
    """None if the entry only recognises the calls that end in a graph break."""
    dry_run: Replay | None = None


_ABORTS = (
    ReplayAborted,
    ArithmeticError,
    GradientError,
    IndexError,
    TypeError,
    ValueError,
    Warning,
    struct.error,
)
"""What a replay's host code may raise. The function then runs itself, for a true traceback."""
_SIGNALS = frozenset((GuardMiss, Fallback, DryRun))
"""What may come back in place of the function's result."""
_IN_TRANSFORM = Fallback(
    "it is called inside vmap or jvp; convert the transformed function instead"
)
_recent = LIVE_TENSORS.recent


@stored
class StaticFunction(Diagnostics, Converted):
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
        self._profile = ValueProfile()
        self._entries: list[_Entry] = []
        self._fast_path: Replay | None = None
        """The first entry's replay, if it is a capture and `check` is off."""
        self._graph_breaks: Counter[str] = Counter()
        self._first_uses: set[str] = set()
        """The graph breaks that have had a lazy call since the last capture."""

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
        if PLACEMENT.device.pool.budget >= 0:  # a replay needs all its arrays at once
            return self.__wrapped__(*args, **keywords)
        if TRANSFORMS and is_transforming():
            return self._run_lazily(_IN_TRANSFORM, args, keywords)
        is_hopeless = not self.trace_count and self.fallback_count > RECHECK_EVERY
        if is_hopeless and self._graph_breaks and self.fallback_count % RECHECK_EVERY:
            self.fallback_count += 1
            return self.__wrapped__(*args, **keywords)
        with self._in_job((args, keywords)) if WORLD.is_active else LOCK:
            if len(_recent) > LIVE_TENSORS.deadline:
                LIVE_TENSORS.auto_flush()
            if (latest := self._fast_path) is None or SWITCHES.checks or WORLD.is_active:
                result = self._replayed(self._entries, args, keywords)
            else:  # the same, written for speed
                try:
                    result = latest(args, keywords)
                except _ABORTS as error:
                    result = self._on_abort(error, 0)
                if type(result) is GuardMiss:
                    result = self._replayed(self._entries[1:], args, keywords, result)
            if type(result) not in _SIGNALS:
                return result
            if type(result) is GuardMiss:
                result = self._captured(args, keywords, result.reason)
        if type(result) is Fallback:
            return self._run_lazily(result, args, keywords)
        if type(result) is CaptureResult:
            return self._run_for_its_error(result, args, keywords)
        return self._run_both_ways(result, args, keywords) if type(result) is DryRun else result

    @contextmanager
    def _in_job(self, arguments: Any) -> Iterator[None]:
        with LOCK, self._front_end.in_job(arguments):
            yield

    def _check_arguments(
        self, args: Sequence[Any], keywords: Keywords
    ) -> dict[int, frozenset[int]]:
        """Also gives the dynamic axes of each tensor, by its identity."""
        found, names = {}, self._parameters
        for n, spec in enumerate(self._specs or (), start=self._is_method):
            name = names[n] if n < len(names) else f"argument {n}"
            if n < len(args) or name in keywords:
                value = args[n] if n < len(args) else keywords[name]
                for each, tensor in matched(self.__qualname__, name, spec, value):
                    found[id(tensor)] = each.dynamic_axes
        return found

    # Replaying

    def _replayed(
        self, entries: list[_Entry], args: Args, keywords: Keywords, miss: GuardMiss | None = None
    ) -> Any:
        """The result of the first entry whose guards pass, or else the first `GuardMiss`."""
        is_dry_run = self._options.check or SWITCHES.checks
        collectives = WORLD.is_active and collective_count()
        for entry in entries:
            replay = self._dry_run(entry) if is_dry_run else entry.replay
            try:
                result = replay(args, keywords)
            except _ABORTS as error:
                result = self._on_abort(error, collectives)
            if type(result) is not GuardMiss:
                return result
            miss = miss or result
        return miss or GuardMiss("it had not been called")

    def _on_abort(self, error: Exception, collectives: int) -> GuardMiss | Fallback:
        reason = str(error) if isinstance(error, ReplayAborted) else f"it met {error!r}"
        if WORLD.is_active and collective_count() != collectives:
            raise DistributedError(
                f"The replay of {self.__qualname__} cannot go on, because {reason}.",
                hint="Running it lazily instead would repeat its collectives.",
            ) from error
        return GuardMiss(reason) if type(error) is LateGuardMiss else Fallback(reason)

    def _dry_run(self, entry: _Entry) -> Replay:
        if entry.program is not None and entry.dry_run is None:
            entry.dry_run = self._emitted(entry.program, is_dry_run=True)
        return entry.dry_run or entry.replay

    def _emitted(self, program: Program, *, is_dry_run: bool = False) -> Replay:
        device = device_named("reference") if self._options.backend else PLACEMENT.device
        return emit(program, self._front_end, device, self._clock, dry_run=is_dry_run)

    # Capturing

    def _policies(self, args: Args, keywords: Keywords) -> list[Policy]:
        """From the most general capture to the one that is likeliest to succeed."""
        is_unstable = self.trace_count >= GENERALISE_AFTER
        binding_time = BindingTime.BRANCHED if is_unstable else BindingTime.GUARDED
        general = Policy(binding_time, self._check_arguments(args, keywords), min_hint=2)
        exact = replace(general, min_hint=0, item_hint=0, peels=True)
        return [general, exact, replace(general, binding_time=None)]

    def _captured(self, args: Args, keywords: Keywords, why: str) -> Any:
        """Capture the call and replay it. Gives the `CaptureResult` if the function has raised."""
        for reason, count in self._graph_breaks.items():
            if count >= MAX_GRAPH_BREAKS:
                return Fallback(reason)
        if len(self._entries) >= MAX_CAPTURES and not self._options.full_graph:
            return Fallback(f"it has been captured {MAX_CAPTURES} times, and now {why}")
        failed: list[CaptureResult] = []
        for policy in self._policies(args, keywords):
            outcome, entry = self._attempt(args, keywords, policy)
            if entry is not None:
                self._warn_if_retracing(why)
                result = self._replayed([entry], args, keywords)
                if type(result) is not GuardMiss:
                    self._keep(entry, why, failed)
                    return result
                outcome = replace(outcome, reason=result.reason)
            self._check_cache_misses(outcome, args, keywords)
            if outcome.is_first_use and self._cause(outcome) not in self._first_uses:
                self._first_uses.add(self._cause(outcome))
                return Fallback(self._cause(outcome))
            failed.append(outcome)
            if not outcome.had_numbers:
                break
        return failed[-1] if failed[-1].has_raised else self._on_graph_break(failed[0])

    def _check_cache_misses(self, outcome: CaptureResult, args: Args, keywords: Keywords) -> None:
        """A memoised function has run ahead of the reads before it, which it must not affect."""
        for name, count in outcome.guards.cache_misses[-1:]:
            if miss := guarded(outcome.guards, outcome.guards.lines[:count], None)(args, keywords):
                raise ConversionError(
                    f"{self.__qualname__} calls {name}, which has a cache, and now {miss.reason}.",
                    hint=f"Call {name} once beforehand, or give it no side effect.",
                )

    def _attempt(
        self, args: Args, keywords: Keywords, policy: Policy
    ) -> tuple[CaptureResult, _Entry | None]:
        start, function = perf_counter(), self.__wrapped__
        outcome = capture(function, args, keywords, self._front_end, self._profile, policy)
        program = outcome.program
        entry = None if program is None else _Entry(self._emitted(program), program)
        self.conversion_seconds += perf_counter() - start
        return outcome, entry

    def _keep(self, entry: _Entry, why: str, failed: list[CaptureResult]) -> None:
        self._entries = [entry, *self._entries[: MAX_CAPTURES - 1]]
        self._fast_path = None if self._options.check else entry.replay
        self.trace_count += 1
        self._first_uses.clear()
        self.reasons.append(f"traced, because {why}")
        self._latest = entry.program
        if failed:
            self._note(f"was less general, because {self._cause(failed[0])}")

    def _warn_if_retracing(self, why: str) -> None:
        if self.trace_count + 1 == WARN_AFTER:
            message = f"{self.__qualname__} has been traced {WARN_AFTER} times, now because {why}."
            warnings.warn(message, RetraceWarning, stacklevel=4)

    def _on_graph_break(self, outcome: CaptureResult) -> Fallback:
        reason = self._cause(outcome)
        if self._options.full_graph:
            raise ConversionError(
                f"{self.__qualname__} cannot be captured whole, because {reason}.",
                hint="Without full_graph=True it would run lazily.",
            ) from outcome.cause
        self._graph_breaks[reason] += 1
        fallback = Fallback(reason)
        self._entries = [*self._entries, _Entry(guarded(outcome.guards, outcome.reads, fallback))]
        if self._graph_breaks[reason] == 1:
            message = f"{self.__qualname__} runs lazily, because {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=4)
        return fallback

    # Running the function itself

    def _run_lazily(self, fallback: Fallback, args: Args, keywords: Keywords) -> Any:
        self.fallback_count += 1
        self._note(f"ran lazily, because {fallback.reason}")
        return self.__wrapped__(*args, **keywords)

    def _run_for_its_error(self, outcome: CaptureResult, args: Args, keywords: Keywords) -> Any:
        """Run the function, so that an error of its own is raised with a true traceback."""
        self.fallback_count += 1
        result = self.__wrapped__(*args, **keywords)
        self._note(f"ran lazily, because {self._on_graph_break(outcome).reason}")
        return result

    def _run_both_ways(self, dry_run: DryRun, args: Args, keywords: Keywords) -> Any:
        result = self.__wrapped__(*args, **keywords)
        if (difference := next(differences(dry_run, result), None)) is not None:
            raise ConversionError(f"The replay of {self.__qualname__} differs: {difference}.")
        return result


class _Forwarded:
    """An attribute of the converted call, unless the module has one of that name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> Any:
        return getattr(vars(owner)["__call__"], self.name)


def convert(target: Any, front_end: FrontEnd, options: Options) -> Any:
    if target is None:
        return partial(convert, front_end=front_end, options=options)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(convert(target.__func__, front_end, options))
    if isinstance(target, StaticFunction):
        target = target.__wrapped__
    if isinstance(target, front_end.module):
        return _twin(unconverted(target), front_end, options)
    return StaticFunction(target, front_end, options)


def _sharing(kind: type, module: Any) -> Any:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def unconverted(module: Any) -> Any:
    original = vars(type(module)).get("_unconverted_class")
    return module if original is None else _sharing(original, module)


@stored
def _twin(module: Any, front_end: FrontEnd, options: Options) -> Any:
    """A module that shares the `__dict__` of `module`, of a subclass with a converted call."""
    kind: Any = type(module)
    function = StaticFunction(kind.__call__, front_end, options)
    function.describe_as(module)
    members = {
        **{name: _Forwarded(name) for name in ATTRIBUTES if not hasattr(kind, name)},
        **front_end.converted_members(kind),
        "__call__": function,
        "__module__": kind.__module__,
        "__reduce_ex__": lambda self, _: (_twin, (unconverted(self), front_end, options)),
        "_unconverted_class": kind,
    }
    return _sharing(type(kind)(kind.__name__, (kind,), members), module)


TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}
"""By item size. Fusion changes rounding, so they are relative to a tensor's largest element."""


def differences(dry_run: DryRun, result: Any) -> Iterator[str]:
    """The mismatches. Call this after the function itself has run and made its side effects."""
    yield from _between("the result", result, dry_run.result)
    for effect, owner, key, value in dry_run.effects:
        if isinstance(effect, Rebind):
            yield from _between(effect.tensor.description, owner, value)
        elif effect.value is not None:
            found = getattr(owner, key) if effect.is_slot else owner[key]
            yield from _between(f"{effect.owner.description}[{key!r}]", found, value)


def _between(what: str, wanted: Any, got: Any) -> Iterator[str]:
    if wanted is got:
        return
    if isinstance(wanted, TensorBase) and isinstance(got, TensorBase):
        if wanted._stored.type is not got._stored.type:
            yield f"{what} is {wanted._stored.type}, but {got._stored.type} in the replay"
        elif not _are_close(wanted._read(), got._read()):
            yield f"{what} is {wanted._read()}, but {got._read()} in the replay"
    elif isinstance(wanted, float) and isinstance(got, float):
        if not _are_close(np.float32(wanted), np.float32(got)):
            yield f"{what} is {wanted}, but {got} in the replay"
    elif type(wanted) is not type(got):
        yield f"{what} is {wanted!r}, but {got!r} in the replay"
    elif is_constant(wanted) or isinstance(wanted, set | frozenset):
        if wanted != got:
            yield f"{what} is {wanted!r}, but {got!r} in the replay"
    elif (parts := _parts(wanted)).keys() != (others := _parts(got)).keys():
        yield f"{what} has the parts {list(parts)}, but {list(others)} in the replay"
    else:
        for key, part in parts.items():
            yield from _between(f"{what}[{key!r}]", part, others[key])


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {**getattr(value, "__dict__", {}), **slots_of(value)}


def _are_close(wanted: Any, got: Any) -> bool:
    if wanted.dtype.kind in "biu":
        return bool(np.array_equal(wanted, got))
    tolerance = TOLERANCES[wanted.dtype.itemsize]
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    scale = np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(initial=1e-2)
    return bool(np.allclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
