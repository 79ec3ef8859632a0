"""A CPU plan: its launches, and the `Walk` that they make at any sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from jitloom._engine.backends.base import Run
from jitloom._engine.backends.compiled import LITERAL, Argument, CompiledPlan, Shifted
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.kept import LEAST_KEPT_SIZE, Form
from jitloom._engine.backends.cpu.launch import Launch
from jitloom._engine.backends.cpu.walk import Linked, Runner, Walk
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.timing import report_timings
from jitloom._engine.compiler.pipeline import Program
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Expr, Index, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""


class CpuPlan(CompiledPlan):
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

    def texts(self) -> list[str]:
        return ["\n".join(s.named_text for s in _sources(launch)) for launch in self.launches]

    def locate(self, argument: Argument) -> tuple[int, Index]:
        if isinstance(argument, Buffer) and argument in self._slots:
            return self._slots[argument], 0
        return super().locate(argument)

    def bind(self, sizes: Sequence[int]) -> Run:
        report = partial(report_timings, self, sizes)
        return self.runner.prepare(self.walk(sizes), self._linked, report)

    def walk(self, sizes: Sequence[int]) -> Walk:
        words, kernels = self._encoded
        numbers = [(number, name, evaluate(sizes)) for number, name, evaluate in self._forms]
        return Walk(
            words(sizes),
            kernels,
            f"{self.frame.format}{2 * len(numbers)}q",
            self.temporary_bytes(sizes),
            self.output_blocks(sizes),
            [Form(number, f"{name}{each[3:]}", *each[:3]) for number, name, each in numbers],
            [(check.origin, check.what) for check in self.checks],
            self._harmless_steps,
        )

    @cached_property
    def _linked(self) -> Linked:
        return self.runner.link(self._encoded[1])

    @cached_property
    def _harmless_steps(self) -> int:
        kernels, places = self.program.kernels, self.program.memory.places
        overwrite = (any(places[b].region == "input" for b in each.writes) for each in kernels)
        return next((n for n, does in enumerate(overwrite) if does), len(kernels))

    @cached_property
    def _encoded(
        self,
    ) -> tuple[Callable[[Sequence[int]], list[int]], list[tuple[int, KernelSource]]]:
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
        return compile_sizes(words), kernels

    @cached_property
    def _forms(self) -> list[tuple[int, str, Callable[[Sequence[int]], list[int]]]]:
        """For each: its input, its kernel, and a `Form`'s numbers followed by the kernel's."""
        forms = []
        for buffer, (number, launch) in self._keepable.items():
            given = [x.elements if isinstance(x, Shifted) else x for x in launch.arguments]
            numbers = [buffer.nbytes, launch.tasks, self.program.memory.places[buffer].offset]
            numbers += [each for each in given if isinstance(each, int | Expr)]
            forms.append((number, launch.source.name, compile_sizes(numbers)))
        return forms


def _sources(launch: Launch) -> list[KernelSource]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, KernelSource))]
