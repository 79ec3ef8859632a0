"""A CPU plan: its launches encoded as the flat program that runner.c walks in one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jitloom._engine.compiler.pipeline import Program
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Commit, Run
from jitloom._engine.devices.building import Source
from jitloom._engine.devices.c_writer import header
from jitloom._engine.devices.compiled import LITERAL, Argument, CompiledPlan, Shifted
from jitloom._engine.devices.cpu.host import thread_count
from jitloom._engine.devices.cpu.kept import LEAST_KEPT_SIZE, Form, keep, place
from jitloom._engine.devices.cpu.launch import Launch
from jitloom._engine.devices.cpu.toolchain import CBuilder
from jitloom._engine.devices.pool import Arena, Memory, Pool
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.devices.timing import report_timings
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Expr, Index, hint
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
    """Its frame ends in two more slots for each step whose result may be kept: where that is, and
    how many of the step's tasks must run."""

    def __init__(self, runner: Runner, graph: Graph, program: Program, launches: list[Launch]):
        super().__init__(graph, program)
        self.runner = runner
        self.launches = launches
        self._keepable: dict[Buffer, tuple[int, Launch]] = {}
        for kernel, launch in zip(program.kernels, launches, strict=True):
            if launch.rearranges and hint(kernel.writes[0].size) >= LEAST_KEPT_SIZE:
                region, number, _ = program.memory.places[kernel.reads[0]]
                if region == "input" and not graph.inputs[number].donated:
                    self._keepable[kernel.writes[0]] = number, launch
        self._slots = {b: self.frame.size // 8 + 2 * n for n, b in enumerate(self._keepable)}
        self.frame = struct.Struct(f"{self.frame.format}{2 * len(self._slots)}q")

    def texts(self) -> list[str]:
        return ["\n".join(s.named_text for s in _sources(launch)) for launch in self.launches]

    def locate(self, argument: Argument) -> tuple[int, Index]:
        if isinstance(argument, Buffer) and argument in self._slots:
            return self._slots[argument], 0
        return super().locate(argument)

    @cached_property
    def _compiled(self) -> tuple[Any, Callable[[Sequence[int]], list[int]]]:
        """The native entry point, and the program's words."""
        sources = [source for launch in self.launches for source in _sources(launch)]
        addresses = self.runner.builder.build([*sources, self.runner.source])
        words: list[Index] = [thread_count(), len(self.launches)]
        for kernel, launch in zip(self.program.kernels, self.launches, strict=True):
            chunks, slot = floordiv(launch.work, CHUNK_WORK), self._slots.get(kernel.writes[0])
            words += addresses[launch.source], chunks, len(launch.arguments)
            words += (LITERAL, launch.tasks) if slot is None else (slot + 1, 0)
            for each in launch.arguments:
                words += (
                    (LITERAL, addresses[each]) if isinstance(each, Source) else self.locate(each)
                )
        return _WALK(addresses[self.runner.source]), compile_sizes(words)

    @cached_property
    def _forms(self) -> Callable[[Sequence[int]], list[Form]]:
        described = []
        for buffer, (number, launch) in self._keepable.items():
            numbers = [x.elements if isinstance(x, Shifted) else x for x in launch.arguments]
            words = [buffer.nbytes, launch.tasks, self.program.memory.places[buffer].offset]
            words += [each for each in numbers if isinstance(each, int | Expr)]
            described.append((number, launch.source.name, compile_sizes(words)))

        def forms(sizes: Sequence[int]) -> list[Form]:
            found = [(number, name, evaluate(sizes)) for number, name, evaluate in described]
            return [Form(number, f"{name}{w[3:]}", *w[:3]) for number, name, w in found]

        return forms

    def bind(self, sizes: Sequence[int]) -> Run:
        walk, evaluate = self._compiled
        words = evaluate(sizes)
        program = struct.pack(f"{len(words)}q", *words)
        arena_bytes, wanted = self.temporary_bytes(sizes), self.output_blocks(sizes)
        overwritten, forms = [n for n, _ in wanted if n >= 0], self._forms(sizes)
        pack_frame, launches = self.frame.pack, len(self.launches)
        take, arena_address = self.runner.pool.take, self.runner.arena.address

        def run(inputs: list[Any], commit: Commit) -> None:
            results = [inputs[n] if n >= 0 else take(capacity) for n, capacity in wanted]
            slots = [x.address if type(x) is Memory else x for x in inputs + results]
            arena = arena_address(arena_bytes)
            fresh: list[Memory | None] = []
            for form in forms:
                slots += place(form, inputs[form.input], arena, fresh)
            for n in overwritten:
                inputs[n].forms = None
            frame, status = pack_frame(arena, *slots), _Status()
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
            if any(fresh):
                keep(forms, inputs, fresh)
            if times is not None:
                report_timings(self, sizes, list(times))

        return run


def _sources(launch: Launch) -> list[Source]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, Source))]
