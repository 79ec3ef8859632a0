"""The plan cache: from the pending calls, and who else refers to them, to something runnable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitloom._engine.backends.base import Device, Plan, Run
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.collector import collecting_only_the_young
from jitloom._engine.runtime.pending import Pending, expand, structure_of
from jitloom._engine.runtime.value import JOINT, Value, is_virtual


@dataclass(frozen=True)
class Binding:
    """A plan for exact sizes, with the positions of the calls that it stores and leaves behind."""

    plan: Plan
    sizes: list[int]
    outputs: list[int]
    survivors: list[tuple[int, tuple[_Saved, int]]]
    """Each call that is computed but stays pending and reachable, and the history it gets."""


class Wiring:
    """All that follows from a `Pending.key` alone."""

    def __init__(self, pending: Pending) -> None:
        self.slots = pending.wiring()
        self.structure, self.vector = structure_of(pending, self.slots)
        self.inner_references = [0] * (len(pending.calls) + len(pending.leaves))
        """For the calls, and from the end for the leaves: how many of the calls refer to it."""
        for slots in self.slots:
            for slot in slots:
                self.inner_references[slot] += 1
        calls = enumerate(pending.calls)
        self.tied = [n for n, value in calls if value.type is JOINT and hasattr(value, "outputs")]
        """The calls whose outputs are best computed together."""
        self.saved = _SAVED.get(self.structure) or _SAVED.put(self.structure, _Saved())
        self.runs: BoundedCache[Any, tuple[Binding, Run]] = BoundedCache(16)

    def bind(
        self, pending: Pending, device: Device, wanted: Sequence[int], reached: Sequence[int]
    ) -> Binding:
        """`wanted` calls are stored; something outside refers to the `reached` values."""
        _note_recomputation(pending.calls)
        outputs = sorted({*wanted, *self.saved.intersection(reached)})
        alive, stored = set(reached), set(outputs)
        for n in reversed(range(len(self.slots))):
            if n in alive and n not in stored:
                alive.update(self.slots[n])
        leaves = enumerate(pending.leaves)
        donated = [n for n, leaf in leaves if ~n not in alive and not leaf.type.weak]

        def plan(graph: Graph) -> Plan:
            COUNTERS.plans += 1
            return device.plan(graph)

        with collecting_only_the_young():
            found, sizes = _PLANS.lookup(
                (device, SETTINGS.plan_key, self.structure, tuple(outputs), tuple(donated)),
                self.vector,
                lambda vector: expand(pending, self.slots, vector, outputs, donated),
                plan,
            )
        left = [n for n in alive - stored if n >= 0 and pending.calls[n].type is not JOINT]
        survivors = [(n, (self.saved, n)) for n in left if not is_virtual(pending.calls[n])]
        return Binding(found, sizes, outputs, survivors)


class _Saved(set[int]):
    """The calls of one structure that a later flush once had to compute again."""

    def __bool__(self) -> bool:
        return True


WIRINGS: BoundedCache[tuple[Any, ...], Wiring] = BoundedCache(128)
_PLANS: SizeCache[Plan] = SizeCache(capacity=512)
_SAVED: BoundedCache[object, _Saved] = BoundedCache(512)


def _note_recomputation(calls: Sequence[Value]) -> None:
    """Where newer calls read what a flush once dropped, have that flush keep it from now on."""
    for value in calls:
        for arg in value.args if value.history is None else ():
            if arg.call is not None and isinstance(arg.history, tuple):
                saved, position = arg.history
                saved.add(position)


def clear_plans() -> None:
    for cache in (WIRINGS, _PLANS, _SAVED):
        cache.clear()
