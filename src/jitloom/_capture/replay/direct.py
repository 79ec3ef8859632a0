"""Run a stage at once, on a plan that is already bound, with nothing recorded or gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from sys import getrefcount
from time import perf_counter
from typing import Any, TypeAlias

from jitloom._capture.program.instructions import Array
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.shapes import DynamicType, call_at, with_sizes
from jitloom._capture.replay.errors import LateGuardMiss, ReplayAborted
from jitloom._capture.replay.stages import Segment
from jitloom._engine.backends.base import CheckFailure, Device
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.executable import BoundPlan, Executable
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.transfer import from_numpy, move
from jitloom._engine.runtime.turns import (
    ExpectedCollective,
    collective_outputs,
    expected_collective,
)
from jitloom._engine.runtime.value import Value

MAX_BINDINGS = 256
MAX_PLANS = 16

_IN_THE_LIST = (lambda values: getrefcount(values[0]))([object()])


@dataclass
class Clock:
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Bound:
    """A segment's plan for certain sizes and layouts."""

    plan: BoundPlan
    layouts: list[tuple[int, ArrayType, Order]]
    """Of each output, with its position."""
    collectives: list[ExpectedCollective]
    donated: tuple[int, ...]


Receipt: TypeAlias = list[Any]
"""Gets the `Bound` that is run, and then the outputs' memory as soon as that is filled."""


class SegmentRunner:
    """An output may take the memory of an input that nothing else holds, or only a cell which is
    about to be `overwritten`. If that is None, no input is written over.
    """

    def __init__(
        self, stage: Segment, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.stage, self.device, self.clock = stage, device, clock
        self._has_collectives = bool(stage.collectives)
        self._site = stage.steps[-1].site
        self._steps = stage.steps
        bulks = {_bulk(array) for array in stage.outputs}
        self._spare = [
            (n, _IN_THE_LIST + (array in overwritten))
            for n, array in enumerate(stage.arrays)
            if overwritten is not None and array in stage.spent and _bulk(array) in bulks
        ]
        """The inputs that an output might be written over, and their counts if they are free."""
        self._executable = Executable(stage.call_graph, device, SizeCache(MAX_PLANS))
        self._bound: BoundedCache[Any, Bound] = BoundedCache(MAX_BINDINGS)
        self._latest: tuple[object, Any] = None, None
        self._unsuited: BoundedCache[tuple[int, ...], str] = BoundedCache(MAX_BINDINGS)

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], receipt: Receipt
    ) -> list[Value]:
        """The outputs. Every replay passes through here, so it is written for speed."""
        if self._has_collectives:
            flush(collective_outputs())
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
        receipt.append(bound)
        try:
            bound.plan.launch(inputs, receipt.append, self._steps, bound.collectives)
        except CheckFailure as fault:
            raise ReplayAborted(f"a check has failed: {fault}") from None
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
        is_known = all(size.binding_time is not BindingTime.VARYING for size in self.stage.sizes)
        raise (LateGuardMiss if is_known else ReplayAborted)(self._unsuited[sizes])

    def _bind(
        self, sizes: tuple[int, ...], _settings: object, donated: tuple[int, ...], *orders: Order
    ) -> Bound:
        start, stage, size_of = perf_counter(), self.stage, self.stage.size_of(sizes)
        with self.tracing_at(sizes):
            bound = self._executable.plan(sizes, orders + ((),) * len(stage.numbers), donated)
        bound.load()
        collectives = [
            expected_collective(call_at(step.call, size_of), step.site, self.device)
            for step in stage.collectives
        ]
        types = [with_sizes(array.type, size_of) for array in stage.outputs]
        layouts = list(zip(range(len(types)), types, bound.plan.orders, strict=True))
        self.clock.seconds += perf_counter() - start
        return Bound(bound, layouts, collectives, donated)


def renew_stragglers(bound: Bound, values: list[Value], successors: tuple[Any, ...]) -> None:
    """Another thread may have taken a handle's old value while it was being written over.

    That thread then gets a copy of the new one, as if it had come a moment later.
    """
    for n in bound.donated:
        if getrefcount(values[n]) > _IN_THE_LIST and successors[n] is not None:
            old = values[n]
            copy = from_numpy(successors[n]._read(), old.type.dtype, old.device)
            old.memory, old.order = copy.memory, copy.order


def _free_among(values: list[Value], spare: list[tuple[int, int]]) -> tuple[int, ...]:
    """The positions of the `spare` inputs that have no other holder in this call."""
    return tuple([n for n, count in spare if getrefcount(values[n]) == count])


def _bulk(array: Array) -> tuple[int, object]:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    return type.dtype.itemsize, None if isinstance(type, DynamicType) else type.size
