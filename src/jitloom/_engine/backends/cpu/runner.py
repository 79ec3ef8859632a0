"""A CPU plan at exact sizes as a command buffer, and the one native call that executes it.

A long run goes on in a background thread, so that Ctrl-C reaches Python's own at once. If it is
interrupted before it has overwritten an input, it is cancelled. Otherwise it runs to its end, and
whoever needs one of its results waits for that.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import CheckFailure, Commit, Run
from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.append import appended, unshared
from jitloom._engine.backends.cpu.prepack import Prepack, Prepacks
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Arena, Memory, Pool
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import OutOfMemoryError

_ENTRY = ctypes.CFUNCTYPE(None)
"""It takes four pointers. Declaring them would make ctypes convert each one twice."""
UNFINISHED, FINISHED, FAULTED, CANCELLED, NO_SCRATCH = range(5)
HALTED = -1
"""In place of a failed check's number: a command that runs in Python has not succeeded."""

Report: TypeAlias = Callable[[list[int]], None]
"""While runs are observed, it gets each command's time."""


class Progress(ctypes.Structure):
    """The `progress_t` of runner.c."""

    _NAMES = "check value size outcome commands_begun is_resumed stop is_cancelled"
    _fields_ = tuple((name, ctypes.c_int64) for name in _NAMES.split())


class Linked(NamedTuple):
    """Which address goes in which word of a command buffer."""

    positions: NDArray[np.intp]
    addresses: NDArray[np.int64]
    handles: object
    """They keep the kernels' libraries loaded."""


class CommandBuffer(NamedTuple):
    words: NDArray[np.int64]
    """What runner.c reads, but for the addresses of its kernels."""
    kernels: list[tuple[int, KernelSource]]
    """Which kernel's address goes in which word."""
    frame: str
    """The frame's `struct` format. It ends in an address and a task count for each prepack."""
    arena_bytes: int
    outputs: list[tuple[int, int]]
    """For each, the input that it overwrites or extends, or else -1; and its capacity."""
    prepacks: Prepacks | None
    checks: list[tuple[int, str]]
    """The origin of each, and what it checks."""
    cancellable: int
    """How many commands come before the first that overwrites an input. All checks do."""
    appends: Sequence[tuple[int, int, int, int]] = ()
    """The number of each output that extends an input, that input's, and the bytes of the two."""
    overwritten: Sequence[int] = ()
    """The inputs that outputs lie in, but for those that they only extend."""


class Runner:
    """What all plans share."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.arena = Arena(pool)
        self.builder = CBuilder()
        self._source = KernelSource(header("cpu/runner.c"), prelude="")
        self.halted_by: list[BaseException] = []
        """What a command that runs in Python has raised."""
        self.entry: int | None = None
        """Held for good, since its library has threads running in it."""

    def link(self, kernels: list[tuple[int, KernelSource]]) -> Linked:
        """Compiles what is missing."""
        addresses = self.builder.build([*(source for _, source in kernels), self._source])
        self.entry = self.entry or addresses[self._source]
        positions = np.array([position for position, _ in kernels], np.intp)
        found = np.array([addresses[source] for _, source in kernels], np.int64)
        return Linked(positions, found, addresses)

    def prepare(self, buffer: CommandBuffer, linked: Linked, report: Report) -> Run:
        run = _BoundBuffer(self, buffer, linked, report).run
        # A brief run is one native call on memory that it holds, so a handler cannot disturb it.
        is_brief = not buffer.prepacks and not any(_costs(buffer.words.data))
        return run if is_brief else partial(SIGNALS.deferred, run, may_interrupt=True)


_struct = lru_cache(maxsize=256)(struct.Struct)


def _costs(words: Sequence[int]) -> Iterator[int]:
    position = 2
    for _ in range(words[1]):
        yield words[position + 1]
        position += 5 + 2 * words[position + 2]


class _BoundBuffer:
    """A command buffer whose kernels stay loaded for as long as `linked` is alive."""

    def __init__(self, runner: Runner, buffer: CommandBuffer, linked: Linked, report: Report):
        assert runner.entry is not None
        buffer.words[linked.positions] = linked.addresses
        self.enter, self.words = _ENTRY(runner.entry), buffer.words.tobytes()
        self.runner, self.buffer, self.linked, self.report = runner, buffer, linked, report
        self.pool, self.arena = runner.pool, runner.arena
        self.pack_frame = _struct(buffer.frame).pack
        self.arena_bytes, self.outputs = buffer.arena_bytes, buffer.outputs
        self.prepacks, self.appends = buffer.prepacks, buffer.appends
        self.overwritten = buffer.overwritten
        self.commands = int(buffer.words[1])

    def run(self, inputs: list[Any], commit: Commit) -> None:
        """Small plans spend most of their time here, where even an empty loop shows."""
        if BACKGROUND.run:
            BACKGROUND.wait()
        if SIGNALS.finish_run:
            SIGNALS.finish_run()
        # The arena is held, since a signal's handler may replace it.
        while (arena := self.arena.memory) is None or self.arena_bytes > arena.block.capacity:
            del arena
            self.arena.address(self.arena_bytes)
        if self.overwritten:
            for position in self.overwritten:
                if inputs[position].is_shared:
                    inputs[position] = unshared(inputs[position])
        frame, given = [arena.address], inputs
        if self.prepacks:
            given, slots, held = self.prepacks.look_up(inputs, arena.address, self._pack)
        for each in given:
            frame.append(each.address if isinstance(each, Memory) else each)
        results = []
        for position, capacity in self.outputs:
            memory = self.pool.take(capacity) if position < 0 else inputs[position]
            results.append(memory)
            frame.append(memory.address)
        if self.appends:
            for number, position, old, new in self.appends:
                results[number] = memory = appended(inputs[position], old, new)
                frame[number - len(results)] = memory.address
        if self.prepacks:
            frame += slots
            given += held
        if self.overwritten:
            for position in self.overwritten:
                inputs[position].prepacked = None
        times = SETTINGS.observer and (ctypes.c_int64 * self.commands)()
        progress, rest = Progress(), None
        arguments = self.words, self.pack_frame(*frame), byref(progress), times
        try:
            self.enter(*arguments)
            if (outcome := progress.outcome) == UNFINISHED:
                rest = self._continued(arguments, progress, inputs, given, results)
                outcome = rest.finish(partial(commit, results))
            if outcome == FINISHED:
                commit(results)
        except BaseException:
            rest = rest or self._continued(arguments, progress, inputs, given, results)
            if rest.leave(results):
                commit(results)
            raise
        COUNTERS.launches += self.commands
        if outcome != FINISHED:
            raise self._failure(progress)
        if times is not None:
            self.report(list(times))

    def _pack(self, prepack: Prepack, source: Memory, packed: Memory) -> None:
        """Ahead of the run, so that only one weight at a time is held twice."""
        words, position = self.buffer.words.data, prepack.position
        tasks_slot, end = words[position + 3], position + 5 + 2 * words[position + 2]
        command = struct.pack("2q", words[0], 1) + self.words[8 * position : 8 * end]
        frame = (ctypes.c_int64 * (tasks_slot + 1))()
        frame[1 + prepack.input] = source.address
        frame[tasks_slot - 1], frame[tasks_slot] = packed.address, prepack.tasks
        progress = Progress(is_resumed=True, stop=1)  # with no time limit
        self.enter(command, frame, byref(progress), None)
        if progress.outcome != FINISHED:
            raise self._failure(progress)

    def _continued(
        self, arguments: tuple[Any, ...], progress: Progress, *touched: object
    ) -> BackgroundRun:
        needs = touched, self.arena.memory, self.linked
        resume = partial(self.enter, *arguments)
        return BackgroundRun(resume, progress, self.buffer, needs)

    def _failure(self, progress: Progress) -> BaseException:
        if progress.check == HALTED:
            return self.runner.halted_by.pop() if self.runner.halted_by else KeyboardInterrupt()
        if progress.check:
            origin, what = self.buffer.checks[progress.check - 1]
            return CheckFailure(origin, what, progress.value, progress.size)
        assert progress.outcome == NO_SCRATCH
        return OutOfMemoryError("The cpu device cannot allocate its scratch memory.")


class _PendingMemory(Memory):
    """Stands for a result that a background run has yet to fill.

    Its address and block are unset until they are first read, which waits for that run.
    """

    __slots__ = ("_result", "is_shared")

    def __init__(self, result: Memory) -> None:
        self._result, self.pool, self.prepacked = result, result.pool, None
        self.is_shared = result.is_shared
        self.__del__ = partial(id, result)  # what owns the block is what the finaliser holds

    def __getattr__(self, name: str) -> Any:
        if name in ("address", "block"):
            BACKGROUND.wait()
            self.address, self.block = self._result.address, self._result.block
        return object.__getattribute__(self, name)


class BackgroundRun:
    """`resume` enters runner.c again, and `needs` is all that the kernels touch."""

    def __init__(
        self, resume: Callable[[], None], progress: Progress, buffer: CommandBuffer, needs: object
    ) -> None:
        self._resume, self._progress, self._needs = resume, progress, needs
        self._cancellable, self._commands = buffer.cancellable, int(buffer.words[1])
        self._may_overwrite: bool = progress.commands_begun > buffer.cancellable
        self._one_at_a_time = threading.Lock()
        self._arrived = threading.Event()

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
        """Stop waiting. Gives whether `results` are filled, now or later; it may replace them."""
        if self._progress.outcome != UNFINISHED:
            return bool(self._progress.outcome == FINISHED)
        if self._may_overwrite:
            results[:] = map(_PendingMemory, results)
        else:
            self._progress.is_cancelled = True
        BACKGROUND.run = self
        self._start()
        return self._may_overwrite

    def wait(self) -> None:
        # A signal that another thread receives would not end an endless wait.
        while not self._arrived.wait(0.1):
            pass

    def _start(self) -> None:
        """Resume as far as is allowed. Starting twice does no harm."""
        arrived, progress = threading.Event(), self._progress

        def resume_now() -> None:
            with self._one_at_a_time:
                if progress.outcome == UNFINISHED:
                    progress.stop = self._commands if self._may_overwrite else self._cancellable
                    progress.is_resumed = True
                    self._resume()
            arrived.set()

        self._arrived = arrived
        try:
            threading.Thread(target=resume_now, name="jitloom-background", daemon=True).start()
        except RuntimeError:  # no thread can be had, so Ctrl-C has to wait
            resume_now()


class _Background:
    run: BackgroundRun | None = None
    """One that was interrupted, and may still be running."""

    def wait(self) -> None:
        if run := self.run:
            run.wait()
            self.run = None


BACKGROUND = _Background()
os.register_at_fork(before=BACKGROUND.wait)
