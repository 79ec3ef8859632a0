"""The plan cache of lazy flushes: from a pending graph to its executable."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitloom._engine.backends.base import Device, Plan
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.call import Call, erase_shape, restore_shape
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.executable import BoundPlan, CallGraph, CallNode, Executable, Use
from jitloom._engine.runtime.pending import PendingGraph
from jitloom._engine.runtime.value import TUPLE, TupleItem, Value, is_virtual


class _Recomputed(set[int]):
    """The calls of one structure that a later flush had to compute again, and so are now stored."""

    def __bool__(self) -> bool:
        return True


class _Entry(NamedTuple):
    bound: BoundPlan
    outputs: list[int]
    """The slots of the calls that it stores."""
    dropped: list[tuple[int, tuple[_Recomputed, int]]]
    """Each call that is computed but stays pending and reachable, and the status that it gets."""


class _Topology:
    """All that follows from a `PendingGraph.key` alone. It refers to no value."""

    def __init__(self, pending: PendingGraph) -> None:
        calls, leaves, _ = pending
        slot_of = {value: n for n, value in enumerate(calls)}
        slot_of |= {leaf: ~n for n, leaf in enumerate(leaves)}
        self.args = tuple([tuple([slot_of[arg] for arg in value.args]) for value in calls])
        self.use_counts = [0] * len(slot_of)
        """By slot, how many of the calls refer to the value."""
        for slots in self.args:
            for slot in slots:
                self.use_counts[slot] += 1
        self.tied = [n for n, x in enumerate(calls) if x.type is TUPLE and hasattr(x, "outputs")]
        """The calls whose outputs are best computed together."""
        self.calls: list[Any] = [value.call for value in calls]
        self.inputs = tuple([erase_shape(leaf.type) for leaf in leaves])
        self.orders = tuple([leaf.order for leaf in leaves])
        self.sizes = [extent for leaf in leaves for extent in leaf.type.shape]
        self.sizes += [n for call in self.calls if isinstance(call, Call) for n in call.sizes]
        ops = tuple([getattr(call, "structure", call) for call in self.calls])
        self.structure: Hashable = ops, self.args, self.inputs, self.orders
        """The key without its `sizes`."""
        known = _RECOMPUTED.get(self.structure)
        self.recomputed = known or _RECOMPUTED.put(self.structure, _Recomputed())
        self.entries: BoundedCache[Any, _Entry] = BoundedCache(16)

    def plan(
        self, pending: PendingGraph, device: Device, wanted: Sequence[int], shared: Sequence[int]
    ) -> _Entry:
        """`wanted` and `shared` are what `_external_uses` gives."""
        _note_recomputation(pending.calls)
        live = {n if n < len(self.calls) else n - len(self.use_counts) for n in shared}
        stored = {*wanted, *(self.recomputed & live)}
        for n in reversed(range(len(self.args))):
            if n in live and n not in stored:
                live.update(self.args[n])
        donated = [n for n, x in enumerate(pending.leaves) if ~n not in live and not x.type.weak]
        outputs = sorted(stored)
        graph_at, structure = partial(self._call_graph, outputs), (self.structure, *outputs)
        executable = Executable(graph_at, device, _PLANS, structure)
        bound = executable.plan(self.sizes, self.orders, tuple(donated))
        left = [n for n in live - stored if n >= 0 and pending.calls[n].type is not TUPLE]
        dropped = [(n, (self.recomputed, n)) for n in left if not is_virtual(pending.calls[n])]
        return _Entry(bound, outputs, dropped)

    def _call_graph(self, outputs: list[int], vector: list[int]) -> CallGraph:
        sizes, nodes = iter(vector), {}
        inputs: list[Any] = [restore_shape(each, sizes) for each in self.inputs]
        uses = {~n: Use(~n) for n in range(len(inputs))}
        is_exact = all(type(size) is int for size in vector)  # so each call's own sizes serve
        for slot, (call, args) in enumerate(zip(self.calls, self.args, strict=True)):
            if type(call) is TupleItem:
                uses[slot] = Use(args[0], call.position)
                continue
            attributes, operands = call.attributes, list(call.operands)
            if call.sizes and not is_exact:
                _, erased, types, used = call.structure
                attributes = call.op.with_sizes(erased, sizes)
                operands = [
                    None if n in used else restore_shape(x, sizes) for n, x in enumerate(types)
                ]
            for position, arg in zip(call.used, args, strict=True):
                operands[position] = uses[arg]
            uses[slot], nodes[slot] = Use(slot), CallNode(call.op, attributes, operands)
        return CallGraph(inputs, nodes, [uses[slot] for slot in outputs])


_TOPOLOGIES: BoundedCache[tuple[Any, ...], _Topology] = BoundedCache(128)
_PLANS: SizeCache[Plan] = SizeCache(capacity=512)
_RECOMPUTED: BoundedCache[Hashable, _Recomputed] = BoundedCache(512)


def _note_recomputation(calls: Sequence[Value]) -> None:
    """Where newer calls read what a flush once dropped, have that flush store it from now on."""
    for value in calls:
        for arg in value.args if value.status is None else ():
            if arg.call is not None and isinstance(arg.status, tuple):
                recomputed, slot = arg.status
                recomputed.add(slot)


def clear_plans() -> None:
    for cache in (_TOPOLOGIES, _PLANS, _RECOMPUTED):
        cache.clear()
