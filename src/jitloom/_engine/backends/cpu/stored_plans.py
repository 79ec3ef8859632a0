"""Large plans on disk, so that a program's second run does not plan them again."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from jitloom import _engine
from jitloom._engine.backends.base import KernelText, Plan, Run
from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.cpu.kept import Form
from jitloom._engine.backends.cpu.plan import CpuPlan
from jitloom._engine.backends.cpu.walk import Runner, Walk
from jitloom._engine.backends.kernel_cache import KernelSource, digest, kernel_cache
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.timing import report_timings
from jitloom._engine.ir.expr import SYMBOL_MARK
from jitloom._engine.ir.graph import Graph, Order

LEAST_NODES = 200
"""A smaller graph is planned in a few hundredths of a second."""


def stored_or_planned(graph: Graph, runner: Runner, plan: Callable[[Graph], CpuPlan]) -> Plan:
    """A graph with symbolic sizes is always planned, since planning leaves guards on them."""
    key = _key(graph) if len(graph.nodes) >= LEAST_NODES else None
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
        self, walk: Walk, orders: list[Order], runner: Runner, plan: Callable[[], CpuPlan]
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


def _encoded(walk: Walk, orders: list[Order]) -> bytes:
    texts: dict[str, int] = {}
    kernels = [
        (position, *(texts.setdefault(text, len(texts)) for text in (source.text, source.prelude)))
        for position, source in walk.kernels
    ]
    content = list(texts), orders, walk._asdict() | {"kernels": kernels}
    return zlib.compress(json.dumps(content).encode(), 1)


def _decoded(content: bytes) -> tuple[Walk, list[Order]]:
    texts, orders, fields = json.loads(zlib.decompress(content))
    fields["kernels"] = [(at, KernelSource(texts[a], texts[b])) for at, a, b in fields["kernels"]]
    fields["forms"] = [Form(*form) for form in fields["forms"]]
    return Walk(**fields), list(map(tuple, orders))
