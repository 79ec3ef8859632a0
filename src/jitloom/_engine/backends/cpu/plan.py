"""A CPU plan: its launches, and the `Walk` that they make at any sizes.

Large plans on disk, so that a program's second run does not plan them again.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from jitloom import _engine
from jitloom._engine.backends.base import KernelText, Plan, Run
from jitloom._engine.backends.compiled import LITERAL, Argument, CompiledPlan, Shifted
from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.cpu.launch import Launch
from jitloom._engine.backends.cpu.prepack import LEAST_KEPT_SIZE, Form
from jitloom._engine.backends.cpu.runner import CommandBuffer, Linked, Runner
from jitloom._engine.backends.kernel_cache import KernelSource, digest, kernel_cache
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.timing import report_timings
from jitloom._engine.compiler.pipeline import LoopProgram
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import SYMBOL_MARK, Expr, Index, hint
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.sizes import compile_sizes

CHUNK_WORK = 1 << 16
"""The least work that is worth handing to another thread."""


class CpuPlan(CompiledPlan):
    def __init__(self, runner: Runner, graph: Graph, program: LoopProgram, launches: list[Launch]):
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

    def walk(self, sizes: Sequence[int]) -> CommandBuffer:
        words, kernels = self._encoded
        numbers = [(number, name, evaluate(sizes)) for number, name, evaluate in self._forms]
        return CommandBuffer(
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


MIN_STORED_NODES = 200
"""A smaller graph is planned in a few hundredths of a second."""


def stored_or_planned(graph: Graph, runner: Runner, plan: Callable[[Graph], CpuPlan]) -> Plan:
    """A graph with symbolic sizes is always planned, since planning leaves guards on them."""
    key = _key(graph) if len(graph.nodes) >= MIN_STORED_NODES else None
    if key is None:
        return plan(graph)
    if path := kernel_cache().find(key):
        with suppress(OSError):  # another process may have pruned the cache
            return _StoredPlan(*_decoded(path.read_bytes()), runner, lambda: plan(graph))
    planned = plan(graph)
    walk = planned.walk(())
    kernel_cache().store([key], _encoded(walk, planned.orders))
    stored = _StoredPlan(walk, planned.orders, runner, lambda: plan(graph))
    stored.planned = planned
    return stored


class _StoredPlan(Plan):
    """It runs from its `Walk` alone, and is planned only if someone looks inside."""

    def __init__(
        self, walk: CommandBuffer, orders: list[Order], runner: Runner, plan: Callable[[], CpuPlan]
    ) -> None:
        self.orders = orders
        self._walk, self._runner, self._plan = walk, runner, plan

    @cached_property
    def planned(self) -> CpuPlan:
        return self._plan()

    @property
    def kernels(self) -> list[KernelText]:
        return self.planned.kernels

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        return self._walk.arena_bytes

    def bind(self, sizes: Sequence[int]) -> Run:
        vars(self).pop("planned", None)  # its nests take megabytes, and seldom does anyone look
        walk, linked = self._walk, self._runner.link(self._walk.kernels)
        return self._runner.prepare(walk, linked, lambda t: report_timings(self.planned, sizes, t))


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
    spelled = {each: repr(each) for each in {node.primitive for node in graph.nodes}}
    nodes = [
        (spelled[n.primitive], n.extents, n.dtype, n.origin, [numbers[arg] for arg in n.args])
        for n in graph.nodes
    ]
    inputs = [
        (i.node.extents, i.node.dtype, i.node.type.weak, *i.order, i.donated) for i in graph.inputs
    ]
    text = repr((nodes, inputs, [numbers[output] for output in graph.outputs]))
    host = repr((instruction_set(), thread_count(), SETTINGS.plan_key))
    return None if SYMBOL_MARK in text else digest(_compiler_version(), host, text)


def _encoded(walk: CommandBuffer, orders: list[Order]) -> bytes:
    texts: dict[str, int] = {}
    kernels = [
        (position, *(texts.setdefault(text, len(texts)) for text in (source.text, source.prelude)))
        for position, source in walk.kernels
    ]
    content = list(texts), orders, walk._asdict() | {"kernels": kernels}
    return zlib.compress(json.dumps(content).encode(), 1)


def _decoded(content: bytes) -> tuple[CommandBuffer, list[Order]]:
    texts, orders, fields = json.loads(zlib.decompress(content))
    fields["kernels"] = [(at, KernelSource(texts[a], texts[b])) for at, a, b in fields["kernels"]]
    fields["prepacked"] = [Form(*form) for form in fields["prepacked"]]
    return CommandBuffer(**fields), list(map(tuple, orders))
