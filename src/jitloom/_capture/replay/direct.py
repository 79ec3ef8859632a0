"""Run a stage at once, on a plan that is already bound, with nothing recorded or gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from sys import getrefcount
from time import perf_counter
from typing import Any, TypeAlias

from jitloom._capture.program.instructions import Array
from jitloom._capture.program.numbers import Nature
from jitloom._capture.program.shapes import DynamicType, call_at, with_sizes
from jitloom._capture.replay.errors import Abandoned, Mismatch
from jitloom._capture.replay.expanding import graph_of
from jitloom._capture.replay.stages import Stage
from jitloom._engine.backends.base import CheckFailure, Commit, Device, Plan, Run
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.collector import collecting_only_the_young
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.transfer import from_numpy, move
from jitloom._engine.runtime.turns import in_turns, waiting_values
from jitloom._engine.runtime.value import Value
from jitloom._engine.runtime.watching import WATCHERS, PlanRun, watched

MAX_BINDINGS = 256
MAX_PLANS = 16

_IN_THE_LIST = (lambda values: getrefcount(values[0]))([object()])


@dataclass
class Clock:
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Bound:
    """A stage's plan for certain sizes and layouts."""

    run: Run
    layouts: list[tuple[int, ArrayType, Order]]
    """Of each output, with its position."""
    described: PlanRun
    free: tuple[int, ...]
    """The inputs that it may write over."""


Receipt: TypeAlias = list[Any]
"""Gets the `Bound` that is run, and then the outputs' memory as soon as that is filled."""


class Direct:
    """An output may take the memory of an input that nothing else holds, or only a cell which is
    about to be `overwritten`. If that is None, no input is written over.
    """

    def __init__(
        self, stage: Stage, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.stage, self.device, self.clock = stage, device, clock
        self._has_collectives = bool(stage.collectives)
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
        self._bound: BoundedCache[Any, Bound] = BoundedCache(MAX_BINDINGS)
        self._latest: tuple[object, Any] = None, None
        self._unsuited: BoundedCache[tuple[int, ...], str] = BoundedCache(MAX_BINDINGS)

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], receipt: Receipt
    ) -> list[Value]:
        """The outputs. Every replay passes through here, so it is written for speed."""
        if self._has_collectives:
            flush(waiting_values())
        device, inputs = self.device, []
        key: list[Any] = [sizes, SETTINGS.plan_key, ()]  # becomes the arguments of `_bind`
        for value in values:
            if value.call is not None:
                flush(values)
            key.append(value.order)
            inputs.append(value.memory if value.device is device else move(value, device))
        if numbers:
            inputs += numbers
        if self._spare:
            del value  # which would count as a holder
            key[2] = _free_among(values, self._spare)
        latest, bound = self._latest
        if key != latest:  # which is quicker than hashing it
            if (bound := self._bound.get(tuple(key))) is None:
                bound = self._bound.put(tuple(key), SIGNALS.deferred(self._bind, *key))
            self._latest = key, bound
        COUNTERS.flushes += 1
        run = watched(bound.run, bound.described) if WATCHERS.of_runs else bound.run
        receipt.append(bound)
        try:
            run(inputs, receipt.append)
        except CheckFailure as fault:
            raise Abandoned(f"a check has failed: {fault}") from None
        return self.outputs(receipt)

    def outputs(self, receipt: Receipt) -> list[Value]:
        """Also those of a run that was interrupted after it had overwritten an input."""
        memories, outputs = receipt[1], []
        for position, type, order in receipt[0].layouts:
            value = Value(None, (), type, self.device, self._site)
            value.memory, value.order = memories[position], order
            outputs.append(value)
        return outputs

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
        self, sizes: tuple[int, ...], settings: object, free: tuple[int, ...], *orders: Order
    ) -> Bound:
        start, stage, size_of = perf_counter(), self.stage, self.stage.size_of(sizes)
        expand = partial(graph_of, stage, orders, free)
        with self.tracing_at(sizes), collecting_only_the_young():
            plan, symbols = self._plans.lookup((orders, free, settings), sizes, expand, self._plan)
        run = plan.bind(symbols) if stage.outputs else _run_nothing
        if stage.collectives:
            turns = [(call_at(step.call, size_of), step.site) for step in stage.collectives]
            run = in_turns(run, turns, self.device)
        types = [with_sizes(array.type, size_of) for array in stage.outputs]
        layouts = list(zip(range(len(types)), types, plan.orders, strict=True))
        self.clock.seconds += perf_counter() - start
        return Bound(run, layouts, PlanRun(self.device, plan, symbols, self._origins), free)

    def _plan(self, graph: Graph) -> Plan:
        COUNTERS.plans += 1
        return self.device.plan(graph)


def renew_stragglers(bound: Bound, values: list[Value], successors: tuple[Any, ...]) -> None:
    """Another thread may have taken a handle's old value while it was being written over.

    That thread then gets a copy of the new one, as if it had come a moment later.
    """
    for n in bound.free:
        if getrefcount(values[n]) > _IN_THE_LIST and successors[n] is not None:
            old = values[n]
            copy = from_numpy(successors[n]._read(), old.type.dtype, old.device)
            old.memory, old.order = copy.memory, copy.order


def _run_nothing(inputs: list[Any], commit: Commit) -> None:
    """For a stage that is there only to have its shapes checked."""
    commit([])


def _free_among(values: list[Value], spare: list[tuple[int, int]]) -> tuple[int, ...]:
    """The positions of the `spare` inputs that have no other holder in this call."""
    return tuple([n for n, count in spare if getrefcount(values[n]) == count])


def _bulk(array: Array) -> tuple[int, object]:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    return type.dtype.itemsize, None if isinstance(type, DynamicType) else type.size
