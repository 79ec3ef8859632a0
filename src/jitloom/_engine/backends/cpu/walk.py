"""A CPU plan at exact sizes, as plain data, and the one native call that walks it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from ctypes import byref
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import CheckFailure, Commit, Run
from jitloom._engine.backends.c_writer import header
from jitloom._engine.backends.cpu.kept import Form, keep, place
from jitloom._engine.backends.cpu.long_walks import (
    BACKGROUND,
    FINISHED,
    NO_SCRATCH,
    UNFINISHED,
    LongWalk,
    Progress,
)
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Arena, Memory, Pool
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import OutOfMemoryError

_ENTRY = ctypes.CFUNCTYPE(None)
"""It takes four pointers. Declaring them would make ctypes convert each one twice."""
HALTED = -1
"""In place of a failed check's number: a step that runs in Python has not succeeded."""

Linked: TypeAlias = list[tuple[int, int]]
"""Which address goes in which word of a walk. Each keeps its library loaded."""


class Walk(NamedTuple):
    words: list[int]
    """The program that runner.c reads, but for the addresses of its kernels."""
    kernels: list[tuple[int, KernelSource]]
    """Which kernel's address goes in which word."""
    frame: str
    """The `struct` format of the frame. It ends in an address and a task count for each form."""
    arena_bytes: int
    outputs: list[tuple[int, int]]
    """For each, the input that it overwrites or else -1, and the capacity that it needs."""
    forms: list[Form]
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

    def prepare(self, walk: Walk, linked: Linked, report: Callable[[list[int]], None]) -> Run:
        """While runs are observed, `report` gets each step's time."""
        assert self._entry is not None
        words = walk.words.copy()
        for position, address in linked:
            words[position] = address
        program = struct.pack(f"{len(words)}q", *words)
        run = _Prepared(self, walk, _ENTRY(self._entry), program, linked, report).run
        # A brief walk is one native call on memory that it holds, so a handler cannot disturb it.
        is_brief = not walk.forms and not any(words[step + 1] for step in _step_starts(words))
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
        walk: Walk,
        enter: Callable[..., None],
        program: bytes,
        libraries: object,
        report: Callable[[list[int]], None],
    ) -> None:
        self.runner, self.walk, self.libraries, self.report = runner, walk, libraries, report
        self.enter, self.program = enter, program
        self.pool, self.arena = runner.pool, runner.arena
        self.pack_frame = struct.Struct(walk.frame).pack
        self.arena_bytes, self.outputs, self.forms = walk.arena_bytes, walk.outputs, walk.forms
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
        if self.forms:
            for form in self.forms:
                frame += place(form, inputs[form.input], frame[0], fresh)
        if self.overwritten:
            for position in self.overwritten:
                inputs[position].forms = None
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
            keep(self.forms, inputs, fresh)
        if times is not None:
            self.report(list(times))

    def _long_walk(
        self, arguments: tuple[Any, ...], progress: Progress, inputs: list[Any], *written: object
    ) -> LongWalk:
        kept = [inputs[form.input].forms for form in self.forms]
        needs = inputs, written, kept, self.arena.memory, self.libraries
        resume = partial(self.enter, *arguments)
        return LongWalk(resume, progress, self.walk.harmless_steps, self.steps, needs)

    def _failure(self, progress: Progress) -> BaseException:
        if progress.check == HALTED:
            return self.runner.halted_by.pop() if self.runner.halted_by else KeyboardInterrupt()
        if progress.check:
            origin, what = self.walk.checks[progress.check - 1]
            return CheckFailure(origin, what, progress.value, progress.size)
        assert progress.outcome == NO_SCRATCH
        return OutOfMemoryError("The cpu device cannot allocate its scratch memory.")
