"""Steps: what each region of a flush reads, stores and may overwrite, and the plan that it runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any, NamedTuple

from jitloom._engine.backends.base import Device
from jitloom._engine.ir.graph import Order
from jitloom._engine.runtime.executable import BoundPlan
from jitloom._engine.runtime.pending import PendingGraph, wire
from jitloom._engine.runtime.regions import FlushSite, Partition
from jitloom._engine.runtime.subgraphs import Signature, Subgraph, side_vector, subgraph_for
from jitloom._engine.runtime.value import Value

MAX_SHAPES = 4
"""A region that comes in no more shapes, as a network's stages do, has a plan for each."""

_TYPE = attrgetter("type")


class Step(NamedTuple):
    bound: BoundPlan
    calls: tuple[int, ...]
    inputs: tuple[int, ...]
    """These two are slots of the whole graph."""
    outputs: Sequence[int]
    """Positions in `calls`."""
    released: list[int]
    """The slots that no later step needs, which the flush lets go of so that memory is reused."""
    collectives: int


def still_reached(
    calls: Sequence[Value], external: Iterable[Value], stored: Collection[Value]
) -> set[Value]:
    """The values that can be reached after the flush, and so must not be overwritten."""
    live = set(external)
    for value in reversed(calls):
        if value in live and value not in stored:
            live.update(value.args)
    return live


def whole_subgraph(
    graph: PendingGraph, outputs: tuple[int, ...], live: Collection[Value], device: Device
) -> Subgraph:
    donated = [n for n, x in enumerate(graph.leaves) if x not in live and not x.type.weak]
    signature = Signature(graph.wiring, outputs, tuple(donated))
    return subgraph_for(graph, signature, tuple([leaf.order for leaf in graph.leaves]), device)


def plan_steps(
    whole: PendingGraph,
    wanted: Collection[Value],
    external: Collection[Value],
    device: Device,
    site: FlushSite,
) -> tuple[list[Step], set[Value]]:
    """A step for each region, and the values that stay reachable without being stored."""
    partition = Partition(whole.calls, wanted)
    graphs = list(map(wire, partition.regions))
    signatures, stored, live = _signatures(whole, graphs, wanted, external)
    if cold := site.cold_regions(signatures):
        graphs = [
            part
            for n, graph in enumerate(graphs)
            for part in (map(wire, partition.single_ops(n)) if signatures[n] in cold else (graph,))
        ]
        signatures, stored, live = _signatures(whole, graphs, wanted, external)

    slots = dict(zip(whole.calls, count())) | dict(zip(whole.leaves, count(-1, -1)))
    orders: dict[Value, Order] = {leaf: leaf.order for leaf in whole.leaves}
    steps, variants = [], _variants(graphs, signatures, site)
    for graph, (signature, alike) in zip(graphs, variants, strict=True):
        calls, leaves, _ = graph
        subgraph = subgraph_for(graph, signature, (*map(orders.__getitem__, leaves),), device)
        bound = subgraph.bound(graph, map(side_vector, alike))
        orders.update(
            zip(map(calls.__getitem__, signature.outputs), bound.plan.orders, strict=True)
        )
        own, inputs = (*map(slots.__getitem__, calls),), (*map(slots.__getitem__, leaves),)
        collectives = sum([each.call.start is not None for each in calls])  # type: ignore[union-attr]
        steps.append(Step(bound, own, inputs, signature.outputs, [], collectives))

    last_step = {n: step for step in steps for n in step.inputs + step.calls}
    for n, value in enumerate(whole.calls):
        if value not in live and not value.call.checks:  # type: ignore[union-attr]
            last_step[n].released.append(n)
    return steps, live - stored


def _signatures(
    whole: PendingGraph,
    graphs: list[PendingGraph],
    wanted: Collection[Value],
    external: Collection[Value],
) -> tuple[list[Signature], set[Value], set[Value]]:
    """Also the values that the regions store, and those that are still reached afterwards."""
    last_reader = {leaf: graph for graph in graphs for leaf in graph.leaves}
    stored = {*wanted, *last_reader}
    live = still_reached(whole.calls, external, stored)
    signatures = []
    for graph in graphs:
        outputs = compress(count(), map(stored.__contains__, graph.calls))
        dying = [
            last_reader[x] is graph and x not in live and not x.type.weak for x in graph.leaves
        ]
        signatures.append(Signature(graph.wiring, (*outputs,), (*compress(count(), dying),)))
    return signatures, stored, live


def _variants(
    graphs: list[PendingGraph], signatures: list[Signature], site: FlushSite
) -> list[tuple[Signature, list[PendingGraph]]]:
    """Each region's signature with its `variant`, and the regions that will share its plan."""
    groups: dict[Signature, dict[Any, list[int]]] = {}
    for n, (graph, signature) in enumerate(zip(graphs, signatures, strict=True)):
        groups.setdefault(signature, {}).setdefault((*map(_TYPE, graph.leaves),), []).append(n)
    found: list[Any] = [None] * len(graphs)
    for signature, by_shapes in groups.items():
        classes = [*by_shapes.values()]
        if len(classes) > MAX_SHAPES:
            site.polymorphic.add(signature)
        if len(classes) > 1 and (signature in site.polymorphic or site.is_irregular):
            classes = [[n for members in classes for n in members]]
        for variant, members in enumerate(classes):
            shared = signature._replace(variant=variant), [graphs[n] for n in members]
            for n in members:
                found[n] = shared
    return found
