"""A CPU plan, and its commands for any sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from jitloom._engine.backends.base import Run
from jitloom._engine.backends.compiled import LITERAL, CompiledPlan, report_timings
from jitloom._engine.backends.cpu.append import Append
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import Launch, Pack, Unpack
from jitloom._engine.backends.cpu.prepack import Prepack, Prepacks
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
    appends: list[tuple[int, Index, Index]]
    """For each output that extends the input which `outputs` names: its number, and their bytes."""

    @cached_property
    def at(self) -> Callable[[Sequence[int]], CommandBuffer]:
        """A decoder binds new sizes for each token, so all that is fixed is worked out once."""
        symbols = {n: word for n, word in enumerate(self.words) if isinstance(word, Expr)}
        fixed = np.array([0 if n in symbols else x for n, x in enumerate(self.words)], np.int64)
        positions, distinct = np.array([*symbols], np.intp), dict[Index, int]()

        def number(size: Index) -> int:
            return distinct.setdefault(size, len(distinct))

        picks, arena = np.array([*map(number, symbols.values())], np.intp), number(self.arena_bytes)
        outputs = [(position, number(nbytes)) for position, nbytes in self.outputs]
        output_sizes = {n for _, n in outputs}
        appends = [
            (n, self.outputs[n][0], number(old), number(new)) for n, old, new in self.appends
        ]
        overwritten = [*{n for n, _ in outputs if n >= 0}.difference(each[1] for each in appends)]
        numbers = [[*map(number, each[-1])] for each in self.prepacks]
        used = sorted({n for each in numbers for n in each})
        evaluate = compile_sizes([*distinct])

        @lru_cache(maxsize=16)
        def prepacks_at(*given: int) -> Prepacks:
            values = dict(zip(used, given, strict=True))
            pairs = zip(self.prepacks, numbers, strict=True)
            return Prepacks([_prepack(*each[:-1], [values[n] for n in own]) for each, own in pairs])

        def at(sizes: Sequence[int]) -> CommandBuffer:
            values, words = evaluate(sizes), fixed.copy()
            if symbols:
                words[positions] = np.array(values, np.int64)[picks]
            capacities = {n: capacity_for(values[n]) for n in output_sizes}
            return CommandBuffer(
                words,
                self.kernels,
                self.frame,
                values[arena],
                [(position, capacities[n]) for position, n in outputs],
                prepacks_at(*[values[n] for n in used]) if used else None,
                self.checks,
                self.cancellable,
                [(n, position, values[old], values[new]) for n, position, old, new in appends],
                overwritten,
            )

        return at


def _prepack(*template: Any) -> Prepack:
    number, name, position, inverse, (nbytes, tasks, offset, *given) = template
    unpack = partial(inverse, given) if inverse else None
    return Prepack(number, f"{name}{given}", position, unpack, nbytes, tasks, offset)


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
        outputs = [(self.overwritten(each), each.nbytes) for each in self.program.outputs]
        appends = []
        for old, new in self._extensions():
            position, number = (self.program.memory.places[each].number for each in (old, new))
            if all(position != overwritten for overwritten, _ in outputs):
                outputs[number] = position, new.nbytes
                appends.append((number, old.nbytes, new.nbytes))
        return CommandTemplate(
            words,
            kernels,
            f"{self.frame.format}{2 * len(self._slots)}q{8 * cursor_slots(self.program)}x",
            self.program.memory.arena_bytes,
            outputs,
            prepacks,
            [(check.origin, check.what) for check in self.checks],
            next((n for n, does in enumerate(overwrites) if does), len(self.launches)),
            appends,
        )

    def _extensions(self) -> Iterator[tuple[Buffer, Buffer]]:
        """Each input that is appended to, and the output that results."""
        program = self.program
        for call in (kernel.extern for kernel in program.kernels):
            is_kept = call and isinstance(call.primitive, Append) and call.buffer in program.outputs
            if call and is_kept and call.reads[0] in program.inputs:
                yield call.reads[0], call.buffer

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
