"""Plans on disk, which spare a program's next run all planning.

The key is all that the passes read, the hints of symbolic sizes included. So a plan from disk is
the one that would have been made, with the same guards, and gives the same bits.
"""

from __future__ import annotations

import os
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from pathlib import Path

from jitloom import _engine
from jitloom._engine.backends.base import KernelText, Plan, Run
from jitloom._engine.backends.compiled import report_timings
from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.cpu.plan import CommandTemplate, CpuPlan
from jitloom._engine.backends.cpu.runner import Linked, Runner
from jitloom._engine.backends.kernel_cache import digest, kernel_cache
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.pipeline import parse_options
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import Elementwise
from jitloom._engine.ir.expr import Expr
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import add_guards, collect_guards

_WATCHING = "time", "print", "verify"
"""The words of `debug_passes` that ask to see the passes run."""


def stored_or_planned(graph: Graph, runner: Runner, plan: Callable[[Graph], CpuPlan]) -> Plan:
    key = _key(graph) if parse_options(SETTINGS.debug_passes).isdisjoint(_WATCHING) else None
    if key is None:
        return plan(graph)
    planned = None
    if content := kernel_cache().read_plan(key):
        template, orders, guards = pickle.loads(zlib.decompress(content))
    else:
        with collect_guards() as guards:
            planned = plan(graph)
            template, orders = planned.template, planned.orders
        kernel_cache().store_plan(key, zlib.compress(pickle.dumps((template, orders, guards)), 1))
    add_guards(guards)
    stored = _StoredPlan(template, orders, runner, lambda: plan(graph))
    if planned is not None:
        stored.planned = planned
    return stored


@dataclass(eq=False, repr=False)
class _StoredPlan(Plan):
    """It runs from its template alone, and is planned only if someone looks inside."""

    template: CommandTemplate
    orders: list[Order]
    runner: Runner
    plan: Callable[[], CpuPlan]

    @cached_property
    def planned(self) -> CpuPlan:
        with collect_guards():  # those that were stored
            return self.plan()

    @property
    def kernels(self) -> list[KernelText]:
        return self.planned.kernels

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        return self.template.at(sizes).arena_bytes

    def bind(self, sizes: Sequence[int]) -> Run:
        return self.runner.prepare(
            self.template.at(sizes), self._linked, lambda t: report_timings(self.planned, sizes, t)
        )

    @cached_property
    def _linked(self) -> Linked:
        vars(self).pop("planned", None)  # its nests take megabytes, and seldom does anyone look
        return self.runner.link(self.template.kernels)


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


class _OpaqueError(Exception):
    """A primitive holds something, such as a function, that means nothing to another process."""


def _key(graph: Graph) -> str | None:
    host = repr((instruction_set(), thread_count(), SETTINGS.plan_key))
    try:
        return digest(_compiler_version(), host, _graph_text(graph))
    except _OpaqueError:
        return None


def _graph_text(graph: Graph) -> str:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    distinct: dict[object, int] = {}
    nodes = [
        (
            distinct.setdefault(node.primitive, len(distinct)),
            distinct.setdefault(node.type, len(distinct)),
            node.origin,
            *[numbers[arg] for arg in node.args],
        )
        for node in graph.nodes
    ]
    inputs = [
        (distinct.setdefault(each.node.type, len(distinct)), each.order, each.donated)
        for each in graph.inputs
    ]
    return repr((_text(tuple(distinct)), nodes, inputs, [numbers[x] for x in graph.outputs]))


def _text(value: object) -> str:
    """Unlike a `repr`, it leaves out nothing that equality looks at."""
    if value is None or isinstance(value, int | Expr | str | float | DType):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_text, value))})"
    if isinstance(value, ArrayType):
        return repr((value.extents, value.dtype, value.weak))
    if isinstance(value, Elementwise):
        return value.name
    if isinstance(value, Graph):
        return _graph_text(value)
    if is_dataclass(value):
        compared = [getattr(value, each.name) for each in fields(value) if each.compare]
        return type(value).__name__ + _text(compared)
    raise _OpaqueError
