"""Run a stage at once, on a plan that is already bound, with nothing recorded or gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from sys import getrefcount
from time import perf_counter
from typing import Any, NamedTuple

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Device, Fault, Plan, Run
from jitloom._engine.devices.pool import Memory
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.specialize import SizeCache
from jitloom._engine.runtime.collector import collecting_only_the_young
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import in_turns, waiting_values
from jitloom._engine.runtime.value import Value
from jitloom._engine.runtime.watching import WATCHERS, PlanRun, watched
from jitloom.static._program.instructions import Array
from jitloom.static._program.numbers import Nature
from jitloom.static._replay.errors import Abandoned, Mismatch
from jitloom.static._replay.expanding import graph_of
from jitloom.static._replay.stages import Stage
from jitloom.static._tracing.shapes import DynamicType, call_at, with_sizes

MAX_BINDINGS = 256
MAX_PLANS = 16

_ORDER = attrgetter("order")
_IN_THE_LIST = (lambda values: getrefcount(values[0]))([object()])


@dataclass
class Clock:
    seconds: float = 0.0


class _Bound(NamedTuple):
    run: Run
    layouts: list[tuple[ArrayType, Order]]
    described: PlanRun


class Direct:
    """`overwritten` inputs are held by a cell that is about to be given another value. If it is
    None, no input may be written over.
    """

    def __init__(
        self, stage: Stage, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.stage, self.device, self.clock = stage, device, clock
        self._site = stage.steps[-1].site
        self._origins = [(step.call, step.site) for step in stage.steps]
        bulks = {_bulk(array) for array in stage.outputs}
        self._spare = [
            (n, _IN_THE_LIST + (array in overwritten))
            for n, array in enumerate(stage.arrays)
            if overwritten is not None and array in stage.spent and _bulk(array) in bulks
        ]
        """The inputs that an output might be written over, and their counts if they are free."""
        self._plans: SizeCache[Plan] = SizeCache(MAX_PLANS)
        self._bound: BoundedCache[Any, _Bound] = BoundedCache(MAX_BINDINGS)
        self._unsuited: BoundedCache[tuple[int, ...], str] = BoundedCache(MAX_BINDINGS)

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], done: list[Value]
    ) -> list[Value]:
        """Fill `done` with the outputs, as soon as an input may have been overwritten."""
        if self.stage.collectives:
            flush(waiting_values())
        try:
            orders = tuple(map(_ORDER, values))
        except AttributeError:  # only a computed value has one
            flush(values)
            orders = tuple(map(_ORDER, values))
        spare, device, site = self._spare, self.device, self._site
        free = tuple([n for n, count in spare if getrefcount(values[n]) == count]) if spare else ()
        key = orders, free, SETTINGS.plan_key, sizes
        run, layouts, described = self._bound.get(key) or self._bound.put(key, self._bind(*key))

        def commit(results: list[Memory]) -> None:
            made = []
            for n, (type, order) in enumerate(layouts):
                made.append(value := Value(None, (), type, device, site))
                value.memory, value.order = results[n], order
            done[:] = made  # all or nothing, since an interrupt makes the device call again

        COUNTERS.flushes += 1
        if WATCHERS.of_runs:
            run = watched(run, described)
        try:
            run(
                [x.memory if x.device is device else move(x, device) for x in values] + numbers,
                commit,
            )
        except Fault as fault:
            raise Abandoned(f"an {fault}") from None
        return done

    @contextmanager
    def tracing_at(self, sizes: tuple[int, ...]) -> Iterator[None]:
        """Gives up the replay if the stage's ops cannot be traced as they were captured."""
        if sizes not in self._unsuited:
            try:
                yield
            except (ArithmeticError, IndexError, ValueError) as error:
                if not sizes:
                    raise
                self._unsuited.put(sizes, f"its sizes do not suit the capture: {error}")
            else:
                return
        is_known = all(size.nature is not Nature.VARYING for size in self.stage.sizes)
        raise (Mismatch if is_known else Abandoned)(self._unsuited[sizes])

    def _bind(
        self,
        orders: tuple[Order, ...],
        free: tuple[int, ...],
        settings: Any,
        sizes: tuple[int, ...],
    ) -> _Bound:
        start, stage, size_of = perf_counter(), self.stage, self.stage.size_of(sizes)
        expand = partial(graph_of, stage, orders, free)
        with self.tracing_at(sizes), collecting_only_the_young():
            plan, symbols = self._plans.lookup((orders, free, settings), sizes, expand, self._plan)
        run = plan.bind(symbols)
        if stage.collectives:
            turns = [(call_at(step.call, size_of), step.site) for step in stage.collectives]
            run = in_turns(run, turns, self.device)
        types = [with_sizes(array.type, size_of) for array in stage.outputs]
        layouts = list(zip(types, plan.orders, strict=True))
        self.clock.seconds += perf_counter() - start
        return _Bound(run, layouts, PlanRun(self.device, plan, symbols, self._origins))

    def _plan(self, graph: Graph) -> Plan:
        COUNTERS.plans += 1
        return self.device.plan(graph)


def _bulk(array: Array) -> tuple[int, object]:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    return type.dtype.itemsize, None if isinstance(type, DynamicType) else type.size
