"""A CPU plan, and its commands for any sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from jitloom._engine.backends.base import Run
from jitloom._engine.backends.compiled import LITERAL, CompiledPlan, report_timings
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import Launch
from jitloom._engine.backends.cpu.prepack import MIN_CACHED_SIZE, Prepack
from jitloom._engine.backends.cpu.runner import CommandBuffer, Linked, Runner
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import capacity_for
from jitloom._engine.compiler.codegen.writer import Argument, Shifted
from jitloom._engine.compiler.loop_passes.rounds import cursor_slots
from jitloom._engine.compiler.nest import LoopProgram
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Expr, Index, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""


@dataclass
class CommandTemplate:
    """A `CommandBuffer` whose sizes may be symbolic. It is all that a run needs of a plan."""

    words: list[Index]
    kernels: list[tuple[int, KernelSource]]
    frame: str
    arena_bytes: Index
    outputs: list[tuple[int, Index]]
    prepacks: list[tuple[int, str, list[Index]]]
    """For each: its input, its kernel, and a `Prepack`'s numbers followed by the kernel's."""
    checks: list[tuple[int, str]]
    cancellable: int

    @cached_property
    def _evaluate(self) -> Callable[[Sequence[int]], list[int]]:
        outputs = [nbytes for _, nbytes in self.outputs]
        prepacks = [each for _, _, numbers in self.prepacks for each in numbers]
        return compile_sizes([*self.words, self.arena_bytes, *outputs, *prepacks])

    def at(self, sizes: Sequence[int]) -> CommandBuffer:
        values = self._evaluate(sizes)
        words, rest = values[: len(self.words)], iter(values[len(self.words) :])
        arena_bytes = next(rest)
        outputs = [(position, capacity_for(next(rest))) for position, _ in self.outputs]
        prepacks = []
        for number, name, symbolic in self.prepacks:
            numbers = [next(rest) for _ in symbolic]
            prepacks.append(Prepack(number, f"{name}{numbers[3:]}", *numbers[:3]))
        return CommandBuffer(
            words,
            self.kernels,
            self.frame,
            arena_bytes,
            outputs,
            prepacks,
            self.checks,
            self.cancellable,
        )


class CpuPlan(CompiledPlan):
    def __init__(self, runner: Runner, graph: Graph, program: LoopProgram, launches: list[Launch]):
        super().__init__(graph, program)
        self.runner = runner
        self.launches = launches
        self._cacheable: dict[Buffer, tuple[int, Launch]] = {}
        for kernel, launch in zip(program.kernels, launches, strict=True):
            if launch.is_prepack and hint(kernel.writes[0].size) >= MIN_CACHED_SIZE:
                region, number, _ = program.memory.places[kernel.reads[0]]
                if region == "input" and not graph.inputs[number].donated:
                    self._cacheable[kernel.writes[0]] = number, launch
        self._slots = {b: self.frame.size // 8 + 2 * n for n, b in enumerate(self._cacheable)}
        self.first_slots["cursor"] += 2 * len(self._slots)

    def texts(self) -> list[str]:
        return ["\n".join(s.named_text for s in _sources(launch)) for launch in self.launches]

    def locate(self, argument: Argument) -> tuple[int, Index]:
        if isinstance(argument, Buffer) and argument in self._slots:
            return self._slots[argument], 0
        return super().locate(argument)

    def bind(self, sizes: Sequence[int]) -> Run:
        report = partial(report_timings, self, sizes)
        return self.runner.prepare(self.template.at(sizes), self._linked, report)

    @cached_property
    def _linked(self) -> Linked:
        return self.runner.link(self.template.kernels)

    @cached_property
    def template(self) -> CommandTemplate:
        words, kernels = self._encoded()
        overwrites = map(self.program.overwrites_input, self.program.kernels)
        return CommandTemplate(
            words,
            kernels,
            f"{self.frame.format}{2 * len(self._cacheable)}q{8 * cursor_slots(self.program)}x",
            self.program.memory.arena_bytes,
            [(self.overwritten(each), each.nbytes) for each in self.program.outputs],
            self._prepacks(),
            [(check.origin, check.what) for check in self.checks],
            next((n for n, does in enumerate(overwrites) if does), len(self.launches)),
        )

    def _encoded(self) -> tuple[list[Index], list[tuple[int, KernelSource]]]:
        words: list[Index] = [thread_count(), len(self.launches)]
        kernels = []
        for kernel, launch in zip(self.program.kernels, self.launches, strict=True):
            kernels.append((len(words), launch.source))
            words += 0, floordiv(launch.work, CHUNK_WORK), len(launch.arguments)
            slot = self._slots.get(kernel.writes[0])
            words += (LITERAL, launch.tasks) if slot is None else (slot + 1, 0)
            for each in launch.arguments:
                if isinstance(each, KernelSource):
                    kernels.append((len(words) + 1, each))
                words += self.locate(0 if isinstance(each, KernelSource) else each)
        return words, kernels

    def _prepacks(self) -> list[tuple[int, str, list[Index]]]:
        prepacks = []
        for buffer, (number, launch) in self._cacheable.items():
            given = [x.elements if isinstance(x, Shifted) else x for x in launch.arguments]
            numbers = [buffer.nbytes, launch.tasks, self.program.memory.places[buffer].offset]
            numbers += [each for each in given if isinstance(each, int | Expr)]
            prepacks.append((number, launch.source.name, numbers))
        return prepacks


def _sources(launch: Launch) -> list[KernelSource]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, KernelSource))]
