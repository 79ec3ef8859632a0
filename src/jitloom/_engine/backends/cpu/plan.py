"""A CPU plan, and the disk cache that spares a program's next run the planning of large ones."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from jitloom import _engine
from jitloom._engine.backends.base import KernelText, Plan, Run
from jitloom._engine.backends.compiled import LITERAL, CompiledPlan, report_timings
from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.cpu.launch import Launch
from jitloom._engine.backends.cpu.prepack import MIN_CACHED_SIZE, Prepack
from jitloom._engine.backends.cpu.runner import CommandBuffer, Linked, Runner
from jitloom._engine.backends.kernel_cache import KernelSource, digest, kernel_cache
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.codegen.writer import Argument, Shifted
from jitloom._engine.compiler.nest import LoopProgram
from jitloom._engine.compiler.pipeline import parse_options
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import SYMBOL_MARK, Expr, Index, hint
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""
MIN_STORED_NODES = 200
"""A smaller graph is planned in a few hundredths of a second."""
Evaluator = Callable[[Sequence[int]], list[int]]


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

    def texts(self) -> list[str]:
        return ["\n".join(s.named_text for s in _sources(launch)) for launch in self.launches]

    def locate(self, argument: Argument) -> tuple[int, Index]:
        if isinstance(argument, Buffer) and argument in self._slots:
            return self._slots[argument], 0
        return super().locate(argument)

    def bind(self, sizes: Sequence[int]) -> Run:
        report = partial(report_timings, self, sizes)
        return self.runner.prepare(self.command_buffer(sizes), self._linked, report)

    def command_buffer(self, sizes: Sequence[int]) -> CommandBuffer:
        words, kernels = self._encoded
        numbers = [(number, name, evaluate(sizes)) for number, name, evaluate in self._prepacks]
        return CommandBuffer(
            words(sizes),
            kernels,
            f"{self.frame.format}{2 * len(numbers)}q",
            self.temporary_bytes(sizes),
            self.output_blocks(sizes),
            [Prepack(number, f"{name}{each[3:]}", *each[:3]) for number, name, each in numbers],
            [(check.origin, check.what) for check in self.checks],
            self._cancellable,
        )

    @cached_property
    def _linked(self) -> Linked:
        return self.runner.link(self._encoded[1])

    @cached_property
    def _cancellable(self) -> int:
        overwrites = map(self.program.overwrites_input, self.program.kernels)
        return next((n for n, does in enumerate(overwrites) if does), len(self.launches))

    @cached_property
    def _encoded(self) -> tuple[Evaluator, list[tuple[int, KernelSource]]]:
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
    def _prepacks(self) -> list[tuple[int, str, Evaluator]]:
        """For each: its input, its kernel, and a `Prepack`'s numbers followed by the kernel's."""
        prepacks = []
        for buffer, (number, launch) in self._cacheable.items():
            given = [x.elements if isinstance(x, Shifted) else x for x in launch.arguments]
            numbers = [buffer.nbytes, launch.tasks, self.program.memory.places[buffer].offset]
            numbers += [each for each in given if isinstance(each, int | Expr)]
            prepacks.append((number, launch.source.name, compile_sizes(numbers)))
        return prepacks


def _sources(launch: Launch) -> list[KernelSource]:
    return [launch.source, *(each for each in launch.arguments if isinstance(each, KernelSource))]


def stored_or_planned(graph: Graph, runner: Runner, plan: Callable[[Graph], CpuPlan]) -> Plan:
    """A graph with symbolic sizes is always planned, since planning leaves guards on them."""
    is_watched = not parse_options(SETTINGS.debug_passes).isdisjoint(("time", "print"))
    key = _key(graph) if len(graph.nodes) >= MIN_STORED_NODES and not is_watched else None
    if key is None:
        return plan(graph)
    if path := kernel_cache().find(key):
        with suppress(OSError):  # another process may have pruned the cache
            return _StoredPlan(*_decoded(path.read_bytes()), runner, lambda: plan(graph))
    planned = plan(graph)
    commands = planned.command_buffer(())
    kernel_cache().store([key], _encoded(commands, planned.orders))
    stored = _StoredPlan(commands, planned.orders, runner, lambda: plan(graph))
    stored.planned = planned
    return stored


@dataclass(eq=False, repr=False)
class _StoredPlan(Plan):
    """It runs from its `CommandBuffer` alone, and is planned only if someone looks inside."""

    commands: CommandBuffer
    orders: list[Order]
    runner: Runner
    plan: Callable[[], CpuPlan]

    @cached_property
    def planned(self) -> CpuPlan:
        return self.plan()

    @property
    def kernels(self) -> list[KernelText]:
        return self.planned.kernels

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        return self.commands.arena_bytes

    def bind(self, sizes: Sequence[int]) -> Run:
        vars(self).pop("planned", None)  # its nests take megabytes, and seldom does anyone look
        buffer, linked = self.commands, self.runner.link(self.commands.kernels)
        return self.runner.prepare(buffer, linked, lambda t: report_timings(self.planned, sizes, t))


@cache
def _compiler_version() -> str:
    """Changes with any file of the engine, which imports nothing else of jitloom's.

    It reads no file. The ctime is there for installers that give every file one fixed mtime.
    """
    stamps = []
    for folder, subfolders, names in os.walk(_engine.__path__[0]):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        stats = (Path(folder, name).stat() for name in names)
        stamps += [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
    return digest(repr(sorted(stamps)))


def _key(graph: Graph) -> str | None:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    texts = {each: repr(each) for each in {node.primitive for node in graph.nodes}}
    nodes = [
        (texts[n.primitive], n.extents, n.dtype, n.origin, [numbers[arg] for arg in n.args])
        for n in graph.nodes
    ]
    inputs = [
        (i.node.extents, i.node.dtype, i.node.type.weak, *i.order, i.donated) for i in graph.inputs
    ]
    text = repr((nodes, inputs, [numbers[output] for output in graph.outputs]))
    host = repr((instruction_set(), thread_count(), SETTINGS.plan_key))
    return None if SYMBOL_MARK in text else digest(_compiler_version(), host, text)


def _encoded(commands: CommandBuffer, orders: list[Order]) -> bytes:
    texts: dict[str, int] = {}
    kernels = [
        (position, *(texts.setdefault(text, len(texts)) for text in (source.text, source.prelude)))
        for position, source in commands.kernels
    ]
    content = list(texts), orders, commands._asdict() | {"kernels": kernels}
    return zlib.compress(json.dumps(content).encode(), 1)


def _decoded(content: bytes) -> tuple[CommandBuffer, list[Order]]:
    texts, orders, fields = json.loads(zlib.decompress(content))
    fields["kernels"] = [(at, KernelSource(texts[a], texts[b])) for at, a, b in fields["kernels"]]
    fields["prepacks"] = [Prepack(*each) for each in fields["prepacks"]]
    return CommandBuffer(**fields), list(map(tuple, orders))
