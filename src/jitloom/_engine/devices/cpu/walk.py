"""A CPU plan at exact sizes, as plain data, and the one native call that walks it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Commit, Fault, Run
from jitloom._engine.devices.building import Source
from jitloom._engine.devices.c_writer import header
from jitloom._engine.devices.cpu.kept import Form, keep, place
from jitloom._engine.devices.cpu.long_walks import (
    BACKGROUND,
    FINISHED,
    NO_SCRATCH,
    UNFINISHED,
    LongWalk,
    Progress,
)
from jitloom._engine.devices.cpu.toolchain import CBuilder
from jitloom._engine.devices.pool import Arena, Memory, Pool
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.errors import OutOfMemoryError

_WALK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
HALTED = -1
"""In place of a failed check's number: a step that runs in Python has not succeeded."""


class Walk(NamedTuple):
    words: list[int]
    """The program that runner.c reads, but for the addresses of its kernels."""
    kernels: list[tuple[int, Source]]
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
        self._source = Source(header("cpu/runner.c"), prelude="")
        self.halted_by: list[BaseException] = []
        """What a step that runs in Python has raised."""
        self._entry: int | None = None
        """Held for good, since its library has threads running in it."""

    def prepare(self, walk: Walk, report: Callable[[list[int]], None]) -> Run:
        """Compiles what is missing. While runs are observed, `report` gets each step's time."""
        addresses = self.builder.build([*(source for _, source in walk.kernels), self._source])
        self._entry = self._entry or addresses[self._source]
        words = walk.words.copy()
        for position, source in walk.kernels:
            words[position] = addresses[source]
        enter, program = _WALK(self._entry), struct.pack(f"{len(words)}q", *words)
        _, _, frame_format, arena_bytes, outputs, forms, checks, harmless_steps = walk
        overwritten, steps = [n for n, _ in outputs if n >= 0], walk.words[1]
        pack_frame, take, arena_at = (
            struct.Struct(frame_format).pack,
            self.pool.take,
            self.arena.address,
        )

        def run(inputs: list[Any], commit: Commit) -> None:
            if BACKGROUND.walk:
                BACKGROUND.wait()
            results = [inputs[n] if n >= 0 else take(capacity) for n, capacity in outputs]
            slots = [x.address if type(x) is Memory else x for x in inputs + results]
            arena = arena_at(arena_bytes)
            fresh: list[Memory | None] = []
            for form in forms:
                slots += place(form, inputs[form.input], arena, fresh)
            for n in overwritten:
                inputs[n].forms = None
            times = SETTINGS.observer and (ctypes.c_int64 * steps)()
            progress, rest = Progress(), None
            arguments = program, pack_frame(arena, *slots), ctypes.byref(progress), times
            try:
                enter(*arguments)
                if (outcome := progress.outcome) == UNFINISHED:
                    rest = long_walk(arguments, progress, inputs, results, fresh)
                    outcome = rest.finish()
                if outcome == FINISHED:
                    commit(results)
            except BaseException:
                rest = rest or long_walk(arguments, progress, inputs, results, fresh)
                if rest.leave(results):
                    commit(results)
                raise
            COUNTERS.launches += steps
            if progress.check == HALTED:
                raise self.halted_by.pop() if self.halted_by else KeyboardInterrupt
            if progress.check:
                origin, what = checks[progress.check - 1]
                raise Fault(origin, what, progress.value, progress.size)
            if outcome == NO_SCRATCH:
                raise OutOfMemoryError("The cpu device cannot allocate its scratch memory.")
            if any(fresh):
                keep(forms, inputs, fresh)
            if times is not None:
                report(list(times))

        def long_walk(
            arguments: Any, progress: Progress, inputs: list[Any], *more: object
        ) -> LongWalk:
            kept = [inputs[form.input].forms for form in forms]
            needs = inputs, more, kept, self.arena.memory, addresses
            return LongWalk(partial(enter, *arguments), progress, harmless_steps, steps, needs)

        return run
