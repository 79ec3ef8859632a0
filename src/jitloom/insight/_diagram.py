"""A plan as a graph of the user's ops, boxed by the kernels that they are fused into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.pending import PendingGraph
from jitloom._engine.runtime.value import TupleItem, Value
from jitloom._engine.runtime.watching import PlanRun
from jitloom.insight import _origins
from jitloom.insight._buffers import traffic_in

MAX_OUTPUTS = 2


class Vertex(NamedTuple):
    name: str
    result: str
    line: str
    is_input: bool


class Spot(NamedTuple):
    box: int
    vertex: int


@dataclass
class Box:
    """A kernel. An op appears in every kernel that does a part of it, or repeats it."""

    title: str
    vertices: list[Vertex]
    written_bytes: int | None
    edges: list[tuple[Spot, Spot]] = field(default_factory=list)
    """Those that end in this box."""


def diagram(run: PlanRun, pending: PendingGraph) -> list[Box]:
    traffic = traffic_in(run)
    boxes: list[Box] = []
    members: list[list[Value]] = []
    for number, fused in enumerate(_origins.fused_in(run)):
        ops = [pending.calls[n] for n in fused.numbers]
        if traffic:
            inputs = [pending.leaves[n] for n in traffic[number].inputs]
            feeders = [each.writer for each in traffic[number].reads]
        else:
            inputs = [x for op in ops for x in op.args if x.call is None]
            feeders = _feeders_by_op(ops, members)
        values = [*dict.fromkeys(x for x in inputs if not x.type.weak), *ops]
        members.append(values)
        written = sum(each.nbytes for each in traffic[number].writes) if traffic else None
        title = _origins.signature(fused.leading) if fused.leading else "copy"
        title = f"{fused.routine} for {title}" if fused.routine else title
        boxes.append(Box(title, [_vertex(value) for value in values], written))
        for feeder in dict.fromkeys([*feeders, number]):
            pairs = _links(members[feeder], values, within=feeder == number)
            boxes[-1].edges += [(Spot(feeder, a), Spot(number, b)) for a, b in pairs]
    return boxes


def _operands(value: Value) -> list[Value]:
    """An op with several outputs is one vertex."""
    return [arg.args[0] if isinstance(arg.call, TupleItem) else arg for arg in value.args]


def _feeders_by_op(ops: Sequence[Value], earlier: Sequence[list[Value]]) -> list[int]:
    """With no buffers to go by: the last kernel of each of the ops, and of each that they read."""
    wanted = {x for op in ops for x in (op, *_operands(op)) if x.call is not None}
    last = {x: n for n, values in enumerate(earlier) for x in values if x in wanted}
    return sorted(last.values())


def _links(sources: list[Value], targets: list[Value], *, within: bool) -> list[tuple[int, int]]:
    """The edges from the vertices of one kernel to those of another, or of the same."""
    pairs = [
        (a, b)
        for b, target in enumerate(targets)
        for a, source in enumerate(sources)
        if source in _operands(target) and (within or (source.call and source not in targets))
    ]
    ops = [b for b, target in enumerate(targets) if target.call is not None]
    if not ops or not sources:
        return pairs
    if within:  # an input may be read through a view that needs no work
        linked = {a for a, _ in pairs}
        return pairs + [(a, ops[0]) for a in range(ops[0]) if a not in linked]
    continued = [(sources.index(targets[b]), b) for b in ops if targets[b] in sources]
    return pairs or continued[-1:] or [(len(sources) - 1, ops[0])]


def _vertex(value: Value) -> Vertex:
    line = _origins.line_of(value.site)
    if not isinstance(value.call, Call):
        return Vertex("input", str(value.type), line, is_input=True)
    types = [str(type) for type in value.call.outputs if type is not None]
    result = ", ".join(types[:MAX_OUTPUTS] + ["…"] * (len(types) > MAX_OUTPUTS))
    return Vertex(value.call.op.name, result, line, is_input=False)
