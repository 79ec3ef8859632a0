"""A `Loop`'s body is compiled once, as a program of its own, and inlined between two markers.

The closing marker jumps back until the rounds are done. A buffer that lies elsewhere in each round
has a cursor, which the markers move, so that every round runs the same kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.nest import ExternCall, Kernel, LoopProgram, MemoryPlan, Place
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import mod
from jitloom._engine.ir.autodiff import Projection
from jitloom._engine.ir.dtypes import INT64, UINT8
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.loop import Loop, RoundGraph, Stacked, results_of_loops, round_graph
from jitloom._engine.ir.node import ArrayType, Node, Primitive, stored
from jitloom._engine.ir.reindex import axes_over, reindex


@dataclass(frozen=True, eq=False, repr=False)
class PlannedLoop(Primitive):
    """Its own result is the body's arena. Projections give the `extras`."""

    loop: Loop
    body: LoopProgram
    """Its last outputs are those that only need computing once."""
    carries: int
    slices: int
    is_stacked: tuple[bool, ...]
    """For each other output: whether it has a slot for every round, or else two that alternate."""
    extras: tuple[ArrayType, ...]

    def __repr__(self) -> str:
        return f"Loop(count={self.loop.count}, {len(self.body.kernels)} kernels)"


class Cursor(NamedTuple):
    """The addresses of a buffer, each as an array and an offset in elements."""

    first: tuple[Buffer, Index]
    second: tuple[Buffer, Index]
    step: Index
    """In bytes, for each round after the second."""
    alternates: bool
    """Whether every other step leads back."""


@dataclass(frozen=True, eq=False, repr=False)
class LoopMarker(Primitive):
    """Its buffer is the slot of the round's number, and the cursors' slots follow that."""

    count: Index
    cursors: Sequence[Cursor]
    jump: int = 0
    """Of the closing marker: how many kernels a round has, itself included."""

    def __repr__(self) -> str:
        return (
            f"repeat the last {self.jump - 1} kernels" if self.jump else f"loop {self.count} times"
        )


BodyCompiler = Callable[[Graph, Callable[[LoopProgram], LoopProgram]], LoopProgram]
"""Runs the passes up to the schedules, and the given one before memory is planned."""


def plan_loops(graph: Graph, target: Target, compile_body: BodyCompiler) -> Graph:
    """Compile each loop for the results that are used."""
    results = results_of_loops(graph.nodes)
    if not results:
        return graph
    layouts = Layouts(graph.inputs)
    outputs: dict[Node, dict[Primitive, int]] = {}

    def rule(node: Node, old: Node) -> Node:
        if isinstance(node.primitive, Loop):
            each = round_graph(node, results[old], layouts.order)
            outputs[old] = each.outputs
            return _planned(node.primitive, each, compile_body)
        if not (node.args and isinstance(planned := node.args[0].primitive, PlannedLoop)):
            return node
        position, loop = outputs[old.args[0]][node.primitive], planned.loop
        slots = Node(Projection(position), node.args, planned.extras[position])
        if isinstance(node.primitive, Stacked):
            return slots
        last = 0 if loop.reverse else loop.count - 1
        last = last if planned.is_stacked[position] else mod(loop.count - 1, 2)
        space = axes_over(*node.extents)
        return reindex(slots, space, (last, *space), in_bounds=True)

    return graph.rewritten(rule)


def _planned(loop: Loop, each: RoundGraph, compile_body: BodyCompiler) -> Node:
    graph, moving = each.graph, each.carries + each.slices
    outputs = tuple([stored(x, row_major(x.type)) for x in graph.outputs])
    for output in outputs:
        output.origin = output.args[0].origin
    graph = Graph(graph.inputs, [*graph.nodes, *outputs], outputs)
    body = compile_body(graph, lambda program: _with_invariants_first(program, moving))
    stacked = {n for result, n in each.outputs.items() if isinstance(result, Stacked)}
    is_stacked = tuple([n in stacked for n in range(len(outputs))])
    extras = [
        ArrayType((loop.count if has_all else 2, *x.extents), x.dtype)
        for x, has_all in zip(outputs, is_stacked, strict=True)
    ]
    extras += [ArrayType([x.size], x.dtype) for x in body.outputs[len(outputs) :]]
    operands = [
        stored(x, row_major(x.type) if n < moving else graph.inputs[n].order)
        for n, x in enumerate(each.operands)
    ]
    planned = PlannedLoop(loop, body, each.carries, each.slices, is_stacked, tuple(extras))
    return Node(planned, tuple(operands), ArrayType([body.memory.arena_bytes], UINT8))


def _with_invariants_first(body: LoopProgram, moving: int) -> LoopProgram:
    """Hoist the kernels that read only invariants, such as those that prepack a weight."""
    invariant = set(body.inputs[moving:])
    rewritten = {k.nest.base for k in body.kernels if k.nest}.union(body.outputs)
    before, within = [], []
    for kernel in body.kernels:
        is_hoisted = invariant.issuperset(kernel.reads) and rewritten.isdisjoint(kernel.writes)
        if is_hoisted and not planned_loop(kernel):
            invariant.update(kernel.writes)
            before.append(kernel)
        else:
            within.append(kernel)
    lasting = [buffer for kernel in before for buffer in kernel.writes]
    return body._replace(kernels=before + within, outputs=body.outputs + lasting)


def planned_loop(kernel: Kernel) -> PlannedLoop | None:
    primitive = kernel.extern and kernel.extern.primitive
    return primitive if isinstance(primitive, PlannedLoop) else None


def marker_of(kernel: Kernel) -> LoopMarker | None:
    primitive = kernel.extern and kernel.extern.primitive
    return primitive if isinstance(primitive, LoopMarker) else None


def inline_loops(program: LoopProgram, target: Target) -> LoopProgram:
    """Put each body's kernels in the place of its loop, and its buffers in the program's memory."""
    if not any(map(planned_loop, program.kernels)):
        return program
    places, kernels = dict(program.memory.places), []
    for kernel in program.kernels:
        loop = planned_loop(kernel)
        kernels += _inlined(loop, kernel, places) if loop else [kernel]
    return program._replace(kernels=kernels, memory=MemoryPlan(places, program.memory.arena_bytes))


def _inlined(loop: PlannedLoop, kernel: Kernel, places: dict[Buffer, Place]) -> list[Kernel]:
    """Adds to `places`. A body's own loops have the lowest slots, so its places keep them."""
    body, call = loop.body, kernel.extern
    assert call is not None
    counter = cursor_slots(body)
    slots = (Place("cursor", n) for n in count(counter + 1))
    moving, written = loop.carries + loop.slices, len(loop.is_stacked)
    regions = {
        "arena": [places[call.buffer]],
        "cursor": [Place("cursor", n) for n in range(counter)],
        "input": [next(slots) if n < moving else places[x] for n, x in enumerate(call.reads)],
        "output": [next(slots) if n < written else places[x] for n, x in enumerate(call.extras)],
    }
    for buffer, (region, number, offset) in body.memory.places.items():
        outer = regions[region][number]
        places[buffer] = outer._replace(offset=outer.offset + offset)
        buffer.is_aligned = outer.region != "cursor"

    hoisted = set(body.outputs[written:])
    before = [each for each in body.kernels if not hoisted.isdisjoint(each.writes)]
    within, cursors = body.kernels[len(before) :], list(_cursors(loop, call))

    def marker(jump: int, reads: list[Buffer], writes: Sequence[Buffer]) -> Kernel:
        slot, op = Buffer(INT64, 1), LoopMarker(loop.loop.count, cursors, jump)
        places[slot] = Place("cursor", counter)
        node = Node(op, (), ArrayType((), INT64), call.node.origin)
        return Kernel(None, ExternCall(slot, node, reads, tuple(writes)), kernel.origins)

    results = call.extras[:written]
    closing = marker(len(within) + 1, [*call.reads, *results], ())
    return [*before, marker(0, call.reads, results), *within, closing]


def _cursors(loop: PlannedLoop, call: ExternCall) -> Iterator[Cursor]:
    """Those of the carries, of the slices and of the outputs."""
    body, last, reverse = loop.body, loop.loop.count - 1, loop.loop.reverse

    def through(array: Buffer, part: Buffer) -> Cursor:
        start, step = (last * part.size, -part.size) if reverse else (0, part.size)
        return Cursor((array, start), (array, start + step), step * part.dtype.itemsize, False)

    outputs = [
        through(array, x) if has_all else Cursor((array, 0), (array, x.size), -x.nbytes, True)
        for array, x, has_all in zip(call.extras, body.outputs, loop.is_stacked, strict=False)
    ]
    for init, update in zip(call.reads[: loop.carries], outputs, strict=False):
        step = -update.step if update.alternates else update.step
        yield Cursor((init, 0), update.first, step, update.alternates)
    for n in range(loop.carries, loop.carries + loop.slices):
        yield through(call.reads[n], body.inputs[n])
    yield from outputs


def cursor_slots(program: LoopProgram) -> int:
    """How many its loops need at once."""
    places = program.memory.places
    markers = ((kernel, marker) for kernel in program.kernels if (marker := marker_of(kernel)))
    return max((places[k.writes[0]].number + 1 + len(x.cursors) for k, x in markers), default=0)


def launches_per_run(kernels: Sequence[Kernel]) -> list[Index]:
    """How often each runs."""
    counts: list[Index] = [1] * len(kernels)
    for end, kernel in enumerate(kernels, 1):
        if marker := marker_of(kernel):
            counts[end - marker.jump : end] = [
                n * marker.count for n in counts[end - marker.jump : end]
            ]
    return counts
