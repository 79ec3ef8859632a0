"""A CPU plan: its launches encoded as the flat program that runner.c walks in one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jitloom._engine.compiler.pipeline import Program
from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Commit, Run
from jitloom._engine.devices.building import Source
from jitloom._engine.devices.c_writer import header
from jitloom._engine.devices.compiled import LITERAL, CompiledPlan
from jitloom._engine.devices.cpu.host import thread_count
from jitloom._engine.devices.cpu.launch import Launch
from jitloom._engine.devices.cpu.toolchain import CBuilder
from jitloom._engine.devices.pool import Arena, Memory, Pool
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.devices.timing import report_timings
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""

_WALK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_Status = ctypes.c_int64 * 4


class Runner:
    """What all plans share."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.arena = Arena(pool)
        self.builder = CBuilder()

    @cached_property
    def source(self) -> Source:
        return Source(header("cpu/runner.c"), prelude="")


class CpuPlan(CompiledPlan):
    def __init__(self, runner: Runner, graph: Graph, program: Program, launches: list[Launch]):
        super().__init__(graph, program)
        self.runner = runner
        self.launches = launches

    def texts(self) -> list[str]:
        return ["\n".join(s.named_text for s in _sources(launch)) for launch in self.launches]

    @cached_property
    def _compiled(self) -> tuple[Any, Callable[[Sequence[int]], list[int]]]:
        """The native entry point, and the program's words."""
        sources = [source for launch in self.launches for source in _sources(launch)]
        addresses = self.runner.builder.build([*sources, self.runner.source])
        words: list[Index] = [thread_count(), len(self.launches)]
        for launch in self.launches:
            chunks = floordiv(launch.work, CHUNK_WORK)
            words += [addresses[launch.source], launch.tasks, chunks, len(launch.arguments)]
            for each in launch.arguments:
                words += (
                    (LITERAL, addresses[each]) if isinstance(each, Source) else self.locate(each)
                )
        return _WALK(addresses[self.runner.source]), compile_sizes(words)

    def bind(self, sizes: Sequence[int]) -> Run:
        walk, evaluate = self._compiled
        words = evaluate(sizes)
        program = struct.pack(f"{len(words)}q", *words)
        arena_bytes, wanted = self.temporary_bytes(sizes), self.output_blocks(sizes)
        pack_frame, launches = self.frame.pack, len(self.launches)
        take, arena = self.runner.pool.take, self.runner.arena.address

        def run(inputs: list[Any], commit: Commit) -> None:
            results = [inputs[n] if n >= 0 else take(capacity) for n, capacity in wanted]
            slots = [x.address if type(x) is Memory else x for x in inputs + results]
            frame, status = pack_frame(arena(arena_bytes), *slots), _Status()
            times = SETTINGS.observer and (ctypes.c_int64 * launches)()
            try:
                walk(program, frame, status, times)
            finally:
                if status[3] == 1:
                    commit(results)
            COUNTERS.launches += launches
            if status[3] < 0:
                raise OutOfMemoryError("The cpu device cannot allocate its scratch memory.")
            if status[0]:
                raise self.fault(*status[:3])
            if times is not None:
                report_timings(self.program.kernels, self.kernels, sizes, list(times))

        return run


def _sources(launch: Launch) -> list[Source]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, Source))]
