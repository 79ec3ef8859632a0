"""A CPU plan: its launches encoded as the flat program that runner.c walks in one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jitloom._engine.compiler.pipeline import Program
from jitloom._engine.compiler.terms import Buffer, Check
from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Commit, Fault, KernelText, Plan, Run
from jitloom._engine.devices.building import Source
from jitloom._engine.devices.cpu.host import thread_count
from jitloom._engine.devices.cpu.launch import FaultRecord, Launch, LaunchArgument, Shifted
from jitloom._engine.devices.cpu.toolchain import CBuilder, header
from jitloom._engine.devices.pool import Memory, Pool, capacity_for
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.devices.timing import report_timings
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import compile_sizes

LITERAL, IN_FRAME, FAULT = -1, -2, -3
CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""

_WALK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_Status = ctypes.c_int64 * 4


class Runner:
    """What all plans share. Flushes take turns, so one arena serves them all."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.builder = CBuilder()
        self._arena: Memory | None = None
        self._arena_bytes = -1

    @cached_property
    def source(self) -> Source:
        return Source(header("runner.c"), prelude="")

    def arena(self, nbytes: int) -> int:
        if self._arena is None or nbytes > self._arena_bytes:
            self.drop_arena()
            self._arena = self.pool.allocate(nbytes)
            self._arena_bytes = self._arena.block.capacity
        return self._arena.address

    def drop_arena(self) -> None:
        if self._arena is not None:
            self._arena = None
            self.pool.release()


class CpuPlan(Plan):
    """The frame that a run passes holds the arena's address, then the inputs, then the outputs."""

    def __init__(self, runner: Runner, graph: Graph, program: Program, launches: list[Launch]):
        self.runner = runner
        self.program = program
        self.launches = launches
        self.orders = program.orders
        self.input_types = [input.node.type for input in graph.inputs]
        self.checks: list[Check] = []

    @property
    def kernels(self) -> list[KernelText]:
        return [
            KernelText("\n".join(s.named_text for s in _sources(launch)), kernel.origins)
            for launch, kernel in zip(self.launches, self.program.kernels, strict=True)
        ]

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        return compile_sizes([self.program.memory.arena_bytes])(sizes)[0]

    @cached_property
    def _compiled(self) -> tuple[Any, Callable[[Sequence[int]], list[int]]]:
        """The native entry point, and the byte counts followed by the program's words."""
        sources = [source for launch in self.launches for source in _sources(launch)]
        addresses = self.runner.builder.build([*sources, self.runner.source])
        words: list[Index] = [self.program.memory.arena_bytes]
        words += [output.nbytes for output in self.program.outputs]
        words += [thread_count(), len(self.launches)]
        for launch in self.launches:
            chunks = floordiv(launch.work, CHUNK_WORK)
            words += [addresses[launch.source], launch.tasks, chunks, len(launch.arguments)]
            for argument in launch.arguments:
                words += self._encode(argument, addresses)
        return _WALK(addresses[self.runner.source]), compile_sizes(words)

    def _encode(self, argument: LaunchArgument, addresses: dict[Source, int]) -> tuple[int, Index]:
        match argument:
            case Shifted(buffer, elements):
                source, offset = self._encode(buffer, addresses)
                return source, offset + elements * buffer.dtype.itemsize
            case Buffer():
                region, number, offset = self.program.memory.places[argument]
                if region == "input" and self.input_types[number].weak:
                    return IN_FRAME, 8 * (1 + number)
                first = {"arena": 0, "input": 1, "output": 1 + len(self.input_types)}[region]
                return first + number, offset
            case Source():
                return LITERAL, addresses[argument]
            case Check():
                self.checks.append(argument)
                return LITERAL, len(self.checks)
        return (FAULT, 0) if argument is FaultRecord else (LITERAL, argument)  # type: ignore[return-value]

    def bind(self, sizes: Sequence[int]) -> Run:
        walk, evaluate = self._compiled
        outputs, places = self.program.outputs, self.program.memory.places
        arena_bytes, *words = evaluate(sizes)
        capacities = [capacity_for(nbytes) for nbytes in words[: len(outputs)]]
        program = struct.pack(f"{len(words) - len(outputs)}q", *words[len(outputs) :])
        reused = [places[b].number if places[b].region == "input" else -1 for b in outputs]
        wanted = list(zip(reused, capacities, strict=True))
        codes = "".join("d" if t.weak and t.dtype.is_float else "q" for t in self.input_types)
        pack_frame = struct.Struct(f"q{codes}{len(outputs)}q").pack
        take, arena, launches = self.runner.pool.take, self.runner.arena, len(self.launches)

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
            if status[3] != 1:
                raise self._failure(status)
            if times is not None:
                report_timings(self.program.kernels, self.kernels, sizes, list(times))

        return run

    def _failure(self, status: Any) -> Exception:
        if status[3] < 0:
            return OutOfMemoryError("The cpu device cannot allocate its scratch memory.")
        check = self.checks[status[0] - 1]
        return Fault(check.origin, check.what, status[1], status[2])


def _sources(launch: Launch) -> list[Source]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, Source))]
