"""Run a segment on its `Executable`, with nothing recorded or gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from sys import getrefcount
from time import perf_counter
from typing import Any, TypeAlias

from jitloom._capture.program.instructions import Array
from jitloom._capture.program.numbers import BindingTime, DynamicType, call_at, with_sizes
from jitloom._capture.replay.segments import Segment
from jitloom._engine.backends.base import CheckFailure, Device
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.collectives import (
    ExpectedCollective,
    collective_outputs,
    expected_collective,
)
from jitloom._engine.runtime.executable import BoundPlan, Executable
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import Value, from_numpy, move


class ReplayAborted(Exception):  # noqa: N818
    """A replay cannot go on. It has changed nothing, so the function can run lazily instead."""


class LateGuardMiss(ReplayAborted):
    """A guard on sizes or numbers that are known at the call has failed: capture again."""


MAX_BINDINGS = 256
MAX_PLANS = 16

_REFS_IN_A_LIST = (lambda values: getrefcount(values[0]))([object()])


@dataclass
class Clock:
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Binding:
    """A segment's plan for certain sizes and layouts."""

    plan: BoundPlan
    layouts: list[tuple[int, ArrayType, Order]]
    """Of each output, with its position."""
    collectives: list[ExpectedCollective]
    donated: tuple[int, ...]


RunState: TypeAlias = list[Any]
"""Gets the `Binding` that is run, and then the outputs' memory as soon as that is committed."""


class SegmentRunner:
    """An input is donated if nothing else holds it, or only a storage that is about to be
    `overwritten`. If that is None, no input is donated.
    """

    def __init__(
        self, segment: Segment, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.segment, self.device, self.clock = segment, device, clock
        self._has_collectives = bool(segment.collectives)
        self._site = segment.ops[-1].site
        self._ops = segment.ops
        size_classes = {_size_class(array) for array in segment.outputs}
        self._donatable = [
            (n, _REFS_IN_A_LIST + (array in overwritten))
            for n, array in enumerate(segment.arrays)
            if overwritten is not None
            and array in segment.dead
            and _size_class(array) in size_classes
        ]
        """The inputs that might be donated, and the reference count of each that allows it."""
        self._executable = Executable(segment.call_graph, device, SizeCache(MAX_PLANS))
        self._bindings: BoundedCache[Any, Binding] = BoundedCache(MAX_BINDINGS)
        self._latest: tuple[object, Any] = None, None
        self._unsupported: BoundedCache[tuple[int, ...], str] = BoundedCache(MAX_BINDINGS)

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], state: RunState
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
        if self._donatable:
            del value  # which would count as a holder
            for n, count in self._donatable:
                if getrefcount(values[n]) == count:
                    key[2] += (n,)
        latest, binding = self._latest
        if key != latest:  # which is quicker than hashing it
            if (binding := self._bindings.get(tuple(key))) is None:
                binding = self._bindings.put(tuple(key), SIGNALS.deferred(self._bind, *key))
            self._latest = key, binding
        state.append(binding)
        try:
            binding.plan.launch(inputs, state.append, self._ops, binding.collectives)
        except CheckFailure as failure:
            raise ReplayAborted(f"a check has failed: {failure}") from None
        return self.outputs(state)

    def outputs(self, state: RunState) -> list[Value]:
        """Also those of a run that was interrupted after it had overwritten an input."""
        memories, outputs = state[1], []
        for position, type, order in state[0].layouts:
            value = Value(None, (), type, self.device, self._site)
            value.memory, value.order = memories[position], order
            outputs.append(value)
        return outputs

    @contextmanager
    def tracing_at(self, sizes: tuple[int, ...]) -> Iterator[None]:
        """Aborts the replay if the segment's ops cannot be traced as they were captured."""
        if sizes not in self._unsupported:
            try:
                yield
            except (ArithmeticError, IndexError, ValueError) as error:
                if not sizes:
                    raise
                self._unsupported.put(sizes, f"its sizes do not suit the capture: {error}")
            else:
                return
        is_known = all(size.binding_time is not BindingTime.VARYING for size in self.segment.sizes)
        raise (LateGuardMiss if is_known else ReplayAborted)(self._unsupported[sizes])

    def _bind(
        self, sizes: tuple[int, ...], _settings: object, donated: tuple[int, ...], *orders: Order
    ) -> Binding:
        start, segment, size_of = perf_counter(), self.segment, self.segment.size_of(sizes)
        with self.tracing_at(sizes):
            bound = self._executable.plan(sizes, orders + ((),) * len(segment.numbers), donated)
        bound.load()
        collectives = [
            expected_collective(call_at(op.call, size_of), op.site, self.device)
            for op in segment.collectives
        ]
        types = [with_sizes(array.type, size_of) for array in segment.outputs]
        layouts = list(zip(range(len(types)), types, bound.plan.orders, strict=True))
        self.clock.seconds += perf_counter() - start
        return Binding(bound, layouts, collectives, donated)


def refresh_racing_readers(
    binding: Binding, values: list[Value], successors: tuple[Any, ...]
) -> None:
    """Another thread may have taken a tensor's old value while it was being overwritten.

    That thread then gets a copy of the new one, as if it had come a moment later.
    """
    for n in binding.donated:
        if getrefcount(values[n]) > _REFS_IN_A_LIST and successors[n] is not None:
            old = values[n]
            copy = from_numpy(successors[n]._read(), old.type.dtype, old.device)
            old.memory, old.order = copy.memory, copy.order


def _size_class(array: Array) -> tuple[int, object]:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    return type.dtype.itemsize, None if isinstance(type, DynamicType) else type.size
