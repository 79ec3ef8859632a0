"""What the plans of the compiling devices share: where each argument of a kernel comes from.

A run fills a frame of 8-byte slots: the arena's address, each input's address (or the number
itself, for a weak input), and each output's address. The last slots hold the cursors of loops,
which the run itself moves. An argument is a source plus an offset.
"""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

from jitloom._engine.backends.base import CheckFailure, KernelText, Plan
from jitloom._engine.backends.memory import capacity_for
from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.compiler.codegen.writer import Argument, FrameSlot, Shifted
from jitloom._engine.compiler.loop_passes.rounds import Fork, launches_per_run, marker_of
from jitloom._engine.compiler.nest import Kernel, LoopProgram, Nest
from jitloom._engine.compiler.terms import Accumulator, Apply, Buffer, Check, Term
from jitloom._engine.ir.expr import Index, product, total
from jitloom._engine.ir.external import External, ExternalFunction
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import LibraryCall
from jitloom._engine.ir.sizes import compile_sizes

LITERAL, IN_FRAME, FAULT = -1, -2, -3
"""The sources that are no slot: zero, the frame's own address, and that of the fault record."""


@cache
def header(*names: str) -> str:
    """C files of this package, joined into one text."""
    return "\n".join((Path(__file__).parent / name).read_text("utf-8") for name in names)


class CompiledPlan(Plan):
    def __init__(self, graph: Graph, program: LoopProgram) -> None:
        self.program = program
        self.orders = program.orders
        self.input_types = [input.node.type for input in graph.inputs]
        codes = "".join("d" if t.weak and t.dtype.is_float else "q" for t in self.input_types)
        self.frame = struct.Struct(f"q{codes}{len(program.outputs)}q")
        inputs, outputs = len(self.input_types), len(program.outputs)
        self.first_slots = {"arena": 0, "input": 1, "output": 1 + inputs}
        self.first_slots["cursor"] = 1 + inputs + outputs
        self.checks: list[Check] = []

    @abstractmethod
    def texts(self) -> list[str]:
        """The source of each kernel."""

    @property
    def kernels(self) -> list[KernelText]:
        return [
            KernelText(text, each.origins, each.schedule, each.extern and each.extern.primitive)
            for text, each in zip(self._sources(), self.program.kernels, strict=True)
        ]

    def _sources(self) -> list[str]:
        pairs = zip(map(_external, self.program.kernels), self.texts(), strict=True)
        return [function.source if function else text for function, text in pairs]

    @cached_property
    def profile(self) -> tuple[list[tuple[str, str]], Callable[[Sequence[int]], list[int]]]:
        """Each kernel's name and source, and a function that gives three counts for each."""
        kernels = self.program.kernels
        runs = zip(kernels, launches_per_run(kernels), strict=True)
        counts = compile_sizes([count * n for kernel, n in runs for count in _counts(kernel)])
        return list(zip(map(_name, kernels), self._sources(), strict=True)), counts

    @cached_property
    def _bytes(self) -> Callable[[Sequence[int]], list[int]]:
        outputs = [output.nbytes for output in self.program.outputs]
        return compile_sizes([self.program.memory.arena_bytes, *outputs])

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        return self._bytes(sizes)[0]

    def overwritten(self, output: Buffer) -> int:
        """The input in whose memory it lies, or else -1."""
        place = self.program.memory.places[output]
        return place.number if place.region == "input" else -1

    def output_blocks(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """For each output, the input that it overwrites or else -1, and the capacity it needs."""
        pairs = zip(self.program.outputs, self._bytes(sizes)[1:], strict=True)
        return [(self.overwritten(output), capacity_for(nbytes)) for output, nbytes in pairs]

    def locate(self, argument: Argument) -> tuple[int, Index]:
        """The argument's source and offset."""
        match argument:
            case Shifted(buffer, elements):
                source, offset = self.locate(buffer)
                return source, offset + elements * buffer.dtype.itemsize
            case Buffer():
                region, number, offset = self.program.memory.places[argument]
                if region == "input" and self.input_types[number].weak:
                    return IN_FRAME, 8 * (1 + number)
                return self.first_slots[region] + number, offset
            case FrameSlot(buffer):
                return IN_FRAME, 8 * self.locate(buffer)[0]
            case Check():
                self.checks.append(argument)
                return LITERAL, len(self.checks)
            case type():
                return FAULT, 0
        return LITERAL, argument

    def fault(self, check: int, value: int, size: int) -> CheckFailure:
        """The error for a fault record's three words."""
        failed = self.checks[check - 1]
        return CheckFailure(failed.origin, failed.what, value, size)


def report_timings(plan: CompiledPlan, sizes: Sequence[int], nanoseconds: Sequence[int]) -> None:
    labels, counts = plan.profile
    figures, nanoseconds = counts(sizes), _without_forks(plan.program.kernels, nanoseconds)
    timings = [
        KernelTiming(name, source, elapsed, *figures[3 * n : 3 * n + 3])
        for n, ((name, source), elapsed) in enumerate(zip(labels, nanoseconds, strict=True))
    ]
    if SETTINGS.observer is not None:
        SETTINGS.observer(timings)


def _without_forks(kernels: Sequence[Kernel], nanoseconds: Sequence[int]) -> list[int]:
    """A fork's time is divided among its kernels as that of its first shard was."""
    times = list(nanoseconds)
    for number, kernel in enumerate(kernels):
        if kernel.extern and isinstance(fork := kernel.extern.primitive, Fork):
            own = slice(number + 1, number + 1 + fork.kernels)
            scale, times[number] = times[number] / max(sum(times[own]), 1), 0
            times[own] = [round(each * scale) for each in times[own]]
    return times


def _counts(kernel: Kernel) -> list[Index]:
    if marker_of(kernel):
        return [0, 0, 0]
    traffic = [total(b.nbytes for b in set(each)) for each in (kernel.reads, kernel.writes)]
    return [*traffic, _operations(kernel)]


def _external(kernel: Kernel) -> ExternalFunction | None:
    primitive = kernel.extern and kernel.extern.primitive
    return primitive.function if isinstance(primitive, External) else None


def _name(kernel: Kernel) -> str:
    """The library call, and the distinct ops of the nest."""
    if function := _external(kernel):
        return function.name
    names = [type(kernel.extern.primitive).__name__] if kernel.extern else []
    for term in kernel.nest.terms if kernel.nest else ():
        if isinstance(term, Apply | Accumulator):
            names.append(f"reduce_{term.op}" if isinstance(term, Accumulator) else term.op.name)
    return " ".join(dict.fromkeys(names)) or "copy"


def _operations(kernel: Kernel) -> Index:
    count: Index = 0
    if kernel.extern and isinstance(kernel.extern.primitive, LibraryCall):
        count += kernel.extern.primitive.operations
    if kernel.nest:
        count += total(_evaluations(term, kernel.nest) for term in kernel.nest.terms)
    return count


def _evaluations(term: Term, nest: Nest) -> Index:
    """How often arithmetic is done: once for each point of the loops that it depends on."""
    if isinstance(term, Accumulator):
        return nest.points
    if not isinstance(term, Apply):
        return 0
    return product(axis.extent for axis in term.axes if axis != nest.split)
