"""Subgraphs: pending calls as a structure without sizes, and the plans that are bound to them.

A subgraph is a whole flush or one of its regions. Calls that it has run before find their bound
plan by one lookup. New sizes cost a test of the guards, and a binding.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.call import erase_shape, restore_shape
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.executable import BoundPlan, CallGraph, CallNode, Executable, Use
from jitloom._engine.runtime.pending import PendingGraph
from jitloom._engine.runtime.value import TupleItem

SMALL = 128
"""In calls. What is kept for larger graphs takes more memory, so fewer of them are kept."""
POSITION_BIAS = 2
"""Added to the positions of a subscript, since sizes of 0 and 1 would each get a plan."""
FAR_POSITION = 4
"""A smaller one may be a fixed coordinate or channel."""

call_of = attrgetter("call")


class Signature(NamedTuple):
    wiring: tuple[Any, ...]
    outputs: tuple[int, ...]
    """The slots of the calls that it stores."""
    donated: tuple[int, ...]
    variant: Hashable = None
    """Keeps apart subgraphs that are alike but for shapes, so each is tuned to its own."""


class Subgraph:
    """It refers to no value."""

    def __init__(
        self, example: PendingGraph, signature: Signature, orders: tuple[Order, ...], device: Device
    ) -> None:
        self._signature, self._orders = signature, orders
        self._inputs = [erase_shape(leaf.type) for leaf in example.leaves]
        self._positions = dict(_positions(example))
        self._executable = Executable(self._call_graph, device, SizeCache(capacity=16))
        self._bound = _BOUND[len(example.calls) > SMALL]

    def plan(self, graph: PendingGraph, others: Iterable[list[int]] = ()) -> BoundPlan:
        """For the sizes of `graph`. Those in which `others` differ are symbols at once."""
        return self.plan_at(side_vector(graph), others)

    def plan_at(self, vector: list[int], others: Iterable[list[int]] = ()) -> BoundPlan:
        sizes, donated = self._biased(vector), self._signature.donated
        upcoming = lambda: chain(map(self._biased, others), self._moved(sizes))  # noqa: E731
        return self._executable.plan(sizes, self._orders, donated, upcoming)

    def bound(self, graph: PendingGraph, others: Iterable[list[int]] = ()) -> BoundPlan:
        """`plan`, remembered. It has yet to be loaded."""
        key = self, *map(call_of, graph.calls)
        return self._bound.get(key) or self._bound.put(key, self.plan(graph, others))

    def _biased(self, vector: list[int]) -> list[int]:
        sizes = vector.copy()
        for slot in self._positions:
            sizes[slot] += POSITION_BIAS
        return sizes

    def _moved(self, sizes: list[int]) -> Iterator[list[int]]:
        """A region that picks far along an axis will come again with other positions."""
        if self._signature.variant is not None:
            moved = sizes.copy()
            for slot, is_pick in self._positions.items():
                if is_pick and moved[slot] >= FAR_POSITION + POSITION_BIAS:
                    moved[slot] = max(moved) + 1
            yield moved

    def _call_graph(self, vector: list[int]) -> CallGraph:
        vector = vector.copy()
        for slot in self._positions:
            vector[slot] -= POSITION_BIAS
        sizes, wiring, nodes = iter(vector), iter(self._signature.wiring), {}
        inputs: list[Any] = [restore_shape(each, sizes) for each in self._inputs]
        uses = {~n: Use(~n) for n in range(len(inputs))}
        for slot, call in enumerate(wiring):
            if type(call) is TupleItem:
                uses[slot] = Use(next(wiring), call.position)
                continue
            op, attributes = call.op, call.attributes
            attributes = op.with_sizes(attributes, sizes) if op.sizes else attributes
            operands = [
                uses[next(wiring)] if position in call.used else restore_shape(erased, sizes)
                for position, erased in enumerate(call.operands)
            ]
            uses[slot] = tuple.__new__(Use, (slot, 0, False))  # quicker than their constructors
            nodes[slot] = tuple.__new__(CallNode, (op, attributes, operands, ()))
        return CallGraph(inputs, nodes, [uses[slot] for slot in self._signature.outputs])


def side_vector(graph: PendingGraph) -> list[int]:
    sizes: list[int] = []
    for leaf in graph.leaves:
        sizes += leaf.type.shape
    for value in graph.calls:
        sizes += value.call.sizes  # type: ignore[union-attr]
    return sizes


def _positions(graph: PendingGraph) -> Iterator[tuple[Any, bool]]:
    """Where its side vector has the positions (True) and the starts (False) of subscripts."""
    offset = sum(len(leaf.type.shape) for leaf in graph.leaves)
    for call in map(call_of, graph.calls):
        if call.sizes and "key" in call.op.sizes:
            key = dict(call.op.with_sizes(call.structure.attributes, count(offset)))["key"]
            for entry in key:
                if isinstance(entry, int | tuple):
                    yield (entry[0], False) if type(entry) is tuple else (entry, True)
        offset += len(call.sizes)


_SUBGRAPHS: BoundedCache[Hashable, Subgraph] = BoundedCache(1024)
_BOUND: Sequence[BoundedCache[Hashable, BoundPlan]] = BoundedCache(8192), BoundedCache(128)


def subgraph_for(
    graph: PendingGraph, signature: Signature, orders: tuple[Order, ...], device: Device
) -> Subgraph:
    key = signature, orders, device, SETTINGS.plan_key
    return _SUBGRAPHS.get(key) or _SUBGRAPHS.put(key, Subgraph(graph, signature, orders, device))


def clear_subgraphs() -> None:
    _SUBGRAPHS.clear()
    for cache in _BOUND:
        cache.clear()
