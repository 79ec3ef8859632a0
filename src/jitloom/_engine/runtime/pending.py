"""The recorded calls that a flush needs, and how they expand into a graph of primitives."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.call import Call, erase_shape, restore_shape
from jitloom._engine.ir.composite import Body
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input
from jitloom._engine.ir.node import Node, Parameter
from jitloom._engine.runtime.value import Pick, Value

_SERIAL = attrgetter("serial")


class Pending(NamedTuple):
    """An argument is wired as a position in `calls`, or as `~position` in `leaves`."""

    calls: list[Value]
    """In the order of recording."""
    leaves: list[Value]
    key: tuple[Any, ...]
    """Equal only for the same calls, wired alike, on leaves of the same types and layouts."""

    def wiring(self) -> list[tuple[int, ...]]:
        slots = {value: n for n, value in enumerate(self.calls)}
        slots |= {leaf: ~n for n, leaf in enumerate(self.leaves)}
        return [tuple([slots[arg] for arg in value.args]) for value in self.calls]


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The pending values that `roots` depend on, themselves included, in the order of recording."""
    seen = set(roots)
    found = list(seen)
    for value in found:
        for arg in value.args:
            if arg.call is not None and arg not in seen:
                seen.add(arg)
                found.append(arg)
    found.sort(key=_SERIAL)
    return found


def gather(roots: Iterable[Value]) -> Pending:
    calls = reachable(roots)
    slots = dict(zip(calls, count()))
    leaves: list[Value] = []
    key: list[Any] = []
    for value in calls:
        key.append(value.call)
        for arg in value.args:
            slot = slots.get(arg)
            if slot is None:
                slot = slots[arg] = ~len(leaves)
                leaves.append(arg)
                key += arg.type, arg.order
            key.append(slot)
    return tuple.__new__(Pending, (calls, leaves, tuple(key)))  # quicker than its constructor


def structure_of(pending: Pending, wiring: Sequence[tuple[int, ...]]) -> tuple[Hashable, list[int]]:
    """The key without its sizes, and those as a side vector."""
    vector = [extent for leaf in pending.leaves for extent in leaf.type.shape]
    calls: list[Hashable] = []
    for value in pending.calls:
        if isinstance(value.call, Call):
            vector += value.call.sizes
        calls.append(getattr(value.call, "structure", value.call))
    leaves = tuple([(erase_shape(leaf.type), leaf.order) for leaf in pending.leaves])
    return (tuple(calls), tuple(wiring), leaves), vector


def expand(
    pending: Pending,
    wiring: Sequence[tuple[int, ...]],
    vector: Sequence[int],
    outputs: Sequence[int],
    donated: Sequence[int],
) -> Graph:
    """Inline every composite's body, with the sizes in `vector`, which may be symbolic."""
    builder, sizes = GraphBuilder(), iter(vector)
    nodes: dict[int, Any] = {}
    inputs = []
    overwritable = set(donated)
    for n, leaf in enumerate(pending.leaves):
        type = restore_shape(erase_shape(leaf.type), sizes)
        assert type is not None
        nodes[~n] = builder.add(Parameter(n), (), type, -1)
        inputs.append(Input(nodes[~n], leaf.order, n in overwritable))

    bodies: dict[Hashable, Body] = {}
    for n, (value, slots) in enumerate(zip(pending.calls, wiring, strict=True)):
        call = value.call
        if isinstance(call, Pick):
            nodes[n] = nodes[slots[0]][call.position]
            continue
        assert call is not None
        op, erased, outlines, used = call.structure
        operands: dict[int, Node] = {p: nodes[slot] for p, slot in zip(used, slots, strict=True)}
        own = [next(sizes) for _ in call.sizes]
        signature = (
            call.structure,
            *[getattr(size, "expr", size) for size in own],
            *[node.type for node in operands.values()],
        )
        if signature not in bodies:
            remaining = iter(own)
            attributes = op.with_sizes(erased, remaining)
            types = [
                operands[p].type if p in operands else restore_shape(each, remaining)
                for p, each in enumerate(outlines)
            ]
            COUNTERS.traces += 1
            bodies[signature] = op.trace(tuple(types), attributes)
        results = builder.inline(bodies[signature], operands, n)
        nodes[n] = results if call.returns_tuple else results[0]
    return builder.finish(tuple(inputs), tuple([nodes[n] for n in outputs]))
