"""A CPU plan, and its commands for any sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from jitloom._engine.backends.base import Run
from jitloom._engine.backends.compiled import LITERAL, CompiledPlan, report_timings
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import Launch, Pack, Unpack
from jitloom._engine.backends.cpu.prepack import Prepack
from jitloom._engine.backends.cpu.runner import CommandBuffer, Linked, Runner
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import capacity_for
from jitloom._engine.compiler.codegen.writer import Argument, Shifted
from jitloom._engine.compiler.loop_passes.rounds import cursor_slots
from jitloom._engine.compiler.nest import Kernel, LoopProgram
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Expr, Index
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""

PrepackTemplate: TypeAlias = tuple[int, str, int, Unpack | None, list[Index]]
"""As a `Prepack`, with its kernel's name for the key, and its numbers followed by the kernel's."""


@dataclass
class CommandTemplate:
    """A `CommandBuffer` whose sizes may be symbolic. It is all that a run needs of a plan."""

    words: list[Index]
    kernels: list[tuple[int, KernelSource]]
    frame: str
    arena_bytes: Index
    outputs: list[tuple[int, Index]]
    prepacks: list[PrepackTemplate]
    checks: list[tuple[int, str]]
    cancellable: int

    @cached_property
    def _evaluate(self) -> Callable[[Sequence[int]], list[int]]:
        outputs = [nbytes for _, nbytes in self.outputs]
        prepacks = [each for *_, numbers in self.prepacks for each in numbers]
        return compile_sizes([*self.words, self.arena_bytes, *outputs, *prepacks])

    def at(self, sizes: Sequence[int]) -> CommandBuffer:
        values = self._evaluate(sizes)
        words, rest = values[: len(self.words)], iter(values[len(self.words) :])
        arena_bytes = next(rest)
        outputs = [(position, capacity_for(next(rest))) for position, _ in self.outputs]
        prepacks = []
        for number, name, position, inverse, symbolic in self.prepacks:
            nbytes, tasks, offset, *given = [next(rest) for _ in symbolic]
            key, unpack = f"{name}{given}", partial(inverse, given) if inverse else None
            prepacks.append(Prepack(number, key, position, unpack, nbytes, tasks, offset))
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
        packed = [k.writes[0] for k in program.kernels if (pack := _pack_of(k)) and pack.weight]
        self._slots = {buffer: self.frame.size // 8 + 2 * n for n, buffer in enumerate(packed)}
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
        words, kernels, prepacks = self._encoded()
        overwrites = map(self.program.overwrites_input, self.program.kernels)
        return CommandTemplate(
            words,
            kernels,
            f"{self.frame.format}{2 * len(self._slots)}q{8 * cursor_slots(self.program)}x",
            self.program.memory.arena_bytes,
            [(self.overwritten(each), each.nbytes) for each in self.program.outputs],
            prepacks,
            [(check.origin, check.what) for check in self.checks],
            next((n for n, does in enumerate(overwrites) if does), len(self.launches)),
        )

    def _encoded(self) -> tuple[list[Index], list[tuple[int, KernelSource]], list[PrepackTemplate]]:
        words: list[Index] = [thread_count(), len(self.launches)]
        kernels, prepacks = [], []
        for kernel, launch in zip(self.program.kernels, self.launches, strict=True):
            kernels.append((len(words), launch.source))
            if (slot := self._slots.get(kernel.writes[0])) is not None:
                prepacks.append(self._prepack(kernel, launch, len(words)))
            words += 0, floordiv(launch.work, CHUNK_WORK), len(launch.arguments)
            words += (LITERAL, launch.tasks) if slot is None else (slot + 1, 0)
            for each in launch.arguments:
                if isinstance(each, KernelSource):
                    kernels.append((len(words) + 1, each))
                words += self.locate(0 if isinstance(each, KernelSource) else each)
        return words, kernels, prepacks

    def _prepack(self, kernel: Kernel, launch: Launch, position: int) -> PrepackTemplate:
        pack, places = _pack_of(kernel), self.program.memory.places
        (source,), (result,) = kernel.reads, kernel.writes
        assert pack
        assert pack.weight
        assert places[source].region == "input"
        offset = places[result].offset if pack.weight.is_repeated else -1
        given = [x.elements if isinstance(x, Shifted) else x for x in launch.arguments]
        numbers = [pack.size * result.dtype.itemsize, launch.tasks, offset]
        numbers += [each for each in given if isinstance(each, int | Expr)]
        inverse = pack.inverse(source.size) if pack.weight.is_alone else None
        return places[source].number, launch.source.name, position, inverse, numbers


def _pack_of(kernel: Kernel) -> Pack | None:
    call = kernel.extern and kernel.extern.primitive
    return call if isinstance(call, Pack) else None


def _sources(launch: Launch) -> list[KernelSource]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, KernelSource))]
