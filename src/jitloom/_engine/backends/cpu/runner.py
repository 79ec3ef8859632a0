"""A CPU plan at exact sizes, as plain data, and the one native call that walks it.

Finish a long walk on another thread, so that Ctrl-C reaches Python's own at once.

An interrupted walk is cancelled if it has overwritten no input yet. Otherwise it runs to its end
in the background, and whoever needs one of its results waits for that.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import byref
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import CheckFailure, Commit, Run
from jitloom._engine.backends.cpu.prepack import Form, keep, place
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Arena, Memory, Pool
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.compiler.codegen.writer import header
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import OutOfMemoryError

_ENTRY = ctypes.CFUNCTYPE(None)
"""It takes four pointers. Declaring them would make ctypes convert each one twice."""
HALTED = -1
"""In place of a failed check's number: a step that runs in Python has not succeeded."""

Linked: TypeAlias = list[tuple[int, int]]
"""Which address goes in which word of a walk. Each keeps its library loaded."""


class CommandBuffer(NamedTuple):
    words: list[int]
    """The program that runner.c reads, but for the addresses of its kernels."""
    kernels: list[tuple[int, KernelSource]]
    """Which kernel's address goes in which word."""
    frame: str
    """The `struct` format of the frame. It ends in an address and a task count for each form."""
    arena_bytes: int
    outputs: list[tuple[int, int]]
    """For each, the input that it overwrites or else -1, and the capacity that it needs."""
    prepacked: list[Form]
    checks: list[tuple[int, str]]
    """The origin of each, and what it checks."""
    harmless_steps: int
    """How many come before the first that overwrites an input. They include every check."""


class Runner:
    """What all plans share."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.arena = Arena(pool)
        self.builder = CBuilder()
        self._source = KernelSource(header("cpu/runner.c"), prelude="")
        self.halted_by: list[BaseException] = []
        """What a step that runs in Python has raised."""
        self._entry: int | None = None
        """Held for good, since its library has threads running in it."""

    def link(self, kernels: list[tuple[int, KernelSource]]) -> Linked:
        """Compiles what is missing."""
        addresses = self.builder.build([*(source for _, source in kernels), self._source])
        self._entry = self._entry or addresses[self._source]
        return [(position, addresses[source]) for position, source in kernels]

    def prepare(
        self, walk: CommandBuffer, linked: Linked, report: Callable[[list[int]], None]
    ) -> Run:
        """While runs are observed, `report` gets each step's time."""
        assert self._entry is not None
        words = walk.words.copy()
        for position, address in linked:
            words[position] = address
        program = struct.pack(f"{len(words)}q", *words)
        run = _Prepared(self, walk, _ENTRY(self._entry), program, linked, report).run
        # A brief walk is one native call on memory that it holds, so a handler cannot disturb it.
        is_brief = not walk.prepacked and not any(words[step + 1] for step in _step_starts(words))
        return run if is_brief else partial(SIGNALS.deferred, run, may_interrupt=True)


def _step_starts(words: list[int]) -> Iterator[int]:
    position = 2
    for _ in range(words[1]):
        yield position
        position += 5 + 2 * words[position + 2]


class _Prepared:
    """A walk whose kernels are loaded, and stay so for as long as `libraries` is alive."""

    def __init__(
        self,
        runner: Runner,
        walk: CommandBuffer,
        enter: Callable[..., None],
        program: bytes,
        libraries: object,
        report: Callable[[list[int]], None],
    ) -> None:
        self.runner, self.walk, self.libraries, self.report = runner, walk, libraries, report
        self.enter, self.program = enter, program
        self.pool, self.arena = runner.pool, runner.arena
        self.pack_frame = struct.Struct(walk.frame).pack
        self.arena_bytes, self.outputs, self.prepacked = (
            walk.arena_bytes,
            walk.outputs,
            walk.prepacked,
        )
        self.overwritten = [position for position, _ in walk.outputs if position >= 0]
        self.steps = walk.words[1]

    def run(self, inputs: list[Any], commit: Commit) -> None:
        """Small plans spend most of their time here, where even an empty loop shows."""
        if BACKGROUND.walk:
            BACKGROUND.wait()
        if SIGNALS.finish_run:
            SIGNALS.finish_run()
        # The arena is held, since a signal's handler may replace it.
        while (arena := self.arena.memory) is None or self.arena_bytes > arena.block.capacity:
            del arena
            self.arena.address(self.arena_bytes)
        frame = [arena.address]
        for each in inputs:
            frame.append(each.address if type(each) is Memory else each)
        results = []
        for position, capacity in self.outputs:
            memory = self.pool.take(capacity) if position < 0 else inputs[position]
            results.append(memory)
            frame.append(memory.address)
        fresh: list[Memory | None] = []
        if self.prepacked:
            for form in self.prepacked:
                frame += place(form, inputs[form.input], frame[0], fresh)
        if self.overwritten:
            for position in self.overwritten:
                inputs[position].prepacked = None
        times = SETTINGS.observer and (ctypes.c_int64 * self.steps)()
        progress, rest = Progress(), None
        arguments = self.program, self.pack_frame(*frame), byref(progress), times
        try:
            self.enter(*arguments)
            if (outcome := progress.outcome) == UNFINISHED:
                rest = self._long_walk(arguments, progress, inputs, results, fresh)
                outcome = rest.finish(partial(commit, results))
            if outcome == FINISHED:
                commit(results)
        except BaseException:
            rest = rest or self._long_walk(arguments, progress, inputs, results, fresh)
            if rest.leave(results):
                commit(results)
            raise
        COUNTERS.launches += self.steps
        if outcome != FINISHED:
            raise self._failure(progress)
        if fresh and any(fresh):
            keep(self.prepacked, inputs, fresh)
        if times is not None:
            self.report(list(times))

    def _long_walk(
        self, arguments: tuple[Any, ...], progress: Progress, inputs: list[Any], *written: object
    ) -> BackgroundRun:
        kept = [inputs[form.input].prepacked for form in self.prepacked]
        needs = inputs, written, kept, self.arena.memory, self.libraries
        resume = partial(self.enter, *arguments)
        return BackgroundRun(resume, progress, self.walk.harmless_steps, self.steps, needs)

    def _failure(self, progress: Progress) -> BaseException:
        if progress.check == HALTED:
            return self.runner.halted_by.pop() if self.runner.halted_by else KeyboardInterrupt()
        if progress.check:
            origin, what = self.walk.checks[progress.check - 1]
            return CheckFailure(origin, what, progress.value, progress.size)
        assert progress.outcome == NO_SCRATCH
        return OutOfMemoryError("The cpu device cannot allocate its scratch memory.")


UNFINISHED, FINISHED, FAULTED, CANCELLED, NO_SCRATCH = range(5)


class Progress(ctypes.Structure):
    """The `progress_t` of runner.c."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "check",
            "value",
            "size",
            "outcome",
            "commands_begun",
            "is_resumed",
            "stop",
            "is_cancelled",
        )
    )


class _Awaited(Memory):
    """Memory that the walk in the background has yet to fill."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("address", "block"):
            BACKGROUND.wait()
        return object.__getattribute__(self, name)


class BackgroundRun:
    """`resume` enters runner.c again, and `needs` is all that the kernels touch."""

    def __init__(
        self,
        resume: Callable[[], None],
        progress: Progress,
        harmless_steps: int,
        steps: int,
        needs: object,
    ) -> None:
        self._resume, self._progress, self._needs = resume, progress, needs
        self._harmless_steps, self._steps = harmless_steps, steps
        self._may_overwrite: bool = progress.commands_begun > harmless_steps
        self._one_at_a_time = threading.Lock()
        self._arrived = threading.Event()
        self.results: list[Memory] = []

    def finish(self, commit: Callable[[], None]) -> int:
        """Gives the outcome. A signal handler that computes meanwhile has it `commit` first."""

        def finish_at_once() -> None:
            if self.finish(commit) == FINISHED:
                commit()

        for may_overwrite in (self._may_overwrite, True):
            if self._progress.outcome == UNFINISHED:
                self._may_overwrite = may_overwrite
                self._start()
                while not self._arrived.wait(0.1):
                    SIGNALS.interrupt(finish_at_once)
        return int(self._progress.outcome)

    def leave(self, results: list[Memory]) -> bool:
        """Stop waiting for it. Gives whether `results` are filled, now or later."""
        if self._progress.outcome != UNFINISHED:
            return bool(self._progress.outcome == FINISHED)
        if self._may_overwrite:
            self.results = results
        else:
            self._progress.is_cancelled = True
        for memory in self.results:
            memory.__class__ = _Awaited
        BACKGROUND.walk = self
        self._start()
        return self._may_overwrite

    def wait(self) -> None:
        # A signal that another thread receives would not end an endless wait.
        while not self._arrived.wait(0.1):
            pass

    def _start(self) -> None:
        """Go on as far as is allowed. Starting twice does no harm."""
        arrived, progress = threading.Event(), self._progress

        def go() -> None:
            with self._one_at_a_time:
                if progress.outcome == UNFINISHED:
                    progress.stop = self._steps if self._may_overwrite else self._harmless_steps
                    progress.is_resumed = True
                    self._resume()
            arrived.set()

        self._arrived = arrived
        try:
            threading.Thread(target=go, name="jitloom-walk", daemon=True).start()
        except RuntimeError:  # no thread can be had, so Ctrl-C has to wait
            go()


class _Background:
    walk: BackgroundRun | None = None
    """One that was interrupted, and may still be running."""

    def wait(self) -> None:
        if walk := self.walk:
            walk.wait()
            for memory in walk.results:
                memory.__class__ = Memory
            self.walk = None


BACKGROUND = _Background()
os.register_at_fork(before=BACKGROUND.wait)
