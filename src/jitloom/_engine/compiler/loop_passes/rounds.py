"""A `Loop`'s body is compiled once, as a program of its own, and inlined between two markers.

The closing marker jumps back until the rounds are done. A buffer that lies elsewhere in each round
has a cursor, which the markers move, so that every round runs the same kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.sharding import shard_body
from jitloom._engine.compiler.nest import ExternCall, Kernel, LoopProgram, MemoryPlan, Place
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import mod
from jitloom._engine.ir.autodiff import Projection
from jitloom._engine.ir.dtypes import INT64, UINT8
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.graph import Graph, Input, row_major
from jitloom._engine.ir.loop import Loop, RoundGraph, Stacked, results_of_loops, round_graph
from jitloom._engine.ir.node import ArrayType, Node, Primitive, stored
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reindex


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
    shards: int
    is_cut: list[bool]
    """For each slice and invariant, by operand: whether a shard gets only its part."""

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
    shard_step: Index
    """In bytes. Without a fork it must be 0, since nothing then sets the shard's number."""


@dataclass(frozen=True, eq=False, repr=False)
class LoopMarker(Primitive):
    """Its buffer is the slot of the round's number. The shard's number and the cursors follow."""

    count: Index
    cursors: Sequence[Cursor]
    jump: int = 0
    """Of the closing marker: how many kernels a round has, itself included."""

    def __repr__(self) -> str:
        return (
            f"repeat the last {self.jump - 1} kernels" if self.jump else f"loop {self.count} times"
        )


@dataclass(frozen=True, eq=False)
class Fork(Primitive):
    """Each shard runs the next `kernels` by itself. Its buffer is the shard number's slot."""

    shards: int
    kernels: int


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
            return _planned(node.primitive, each, target, compile_body)
        if not (node.args and isinstance(planned := node.args[0].primitive, PlannedLoop)):
            return node
        position, loop = outputs[old.args[0]][node.primitive], planned.loop
        slots = Node(Projection(position), node.args, planned.extras[position])
        is_stack = isinstance(node.primitive, Stacked)
        if slots.ndim > node.ndim + (not is_stack):  # each shard has a copy
            slot, _, *others = axes_over(*slots.extents)
            slots = reindex(slots, (slot, *others), (slot, 0, *others), in_bounds=True)
        if is_stack:
            return slots
        last = 0 if loop.reverse else loop.count - 1
        last = last if planned.is_stacked[position] else mod(loop.count - 1, 2)
        space = axes_over(*node.extents)
        return reindex(slots, space, (last, *space), in_bounds=True)

    return graph.rewritten(rule)


def _planned(loop: Loop, each: RoundGraph, target: Target, compile_body: BodyCompiler) -> Node:
    shards, graph, cut = shard_body(each.graph, each.carries, target)
    outputs = tuple([stored(x, row_major(x.type)) for x in graph.outputs])
    for output in outputs:
        output.origin = output.args[0].origin
    graph = Graph(graph.inputs, [*graph.nodes, *outputs], outputs)
    body = compile_body(graph, lambda program: _with_invariants_first(program, graph.inputs))
    stacked = {n for result, n in each.outputs.items() if isinstance(result, Stacked)}
    is_stacked = tuple([n in stacked for n in range(len(outputs))])

    def for_all_shards(x: Node) -> tuple[Index, ...]:
        return x.extents if shards == 1 or x in cut else (shards, *x.extents)

    extras = [
        ArrayType((loop.count if has_all else 2, *for_all_shards(x)), x.dtype)
        for x, has_all in zip(each.graph.outputs, is_stacked, strict=True)
    ]
    extras += [ArrayType([x.size], x.dtype) for x in body.outputs[len(outputs) :]]
    operands, inputs = list(each.operands), [input.node for input in each.graph.inputs]
    for n in range(each.carries):
        operands[n] = broadcast_to(operands[n], for_all_shards(inputs[n]))
    is_cut = [x in cut for x in inputs]
    operands = [
        stored(x, input.order if input.is_invariant else row_major(x.type))
        for x, input in zip(operands, graph.inputs, strict=True)
    ]
    planned = PlannedLoop(
        loop, body, each.carries, each.slices, is_stacked, tuple(extras), shards, is_cut
    )
    return Node(planned, tuple(operands), ArrayType([shards * body.memory.arena_bytes], UINT8))


def _with_invariants_first(body: LoopProgram, inputs: Sequence[Input]) -> LoopProgram:
    """Hoist the kernels that read only invariants, such as those that prepack a weight."""
    invariant = {x for x, each in zip(body.inputs, inputs, strict=True) if each.is_invariant}
    rewritten = {k.own(k.nest.base) for k in body.kernels if k.nest and k.nest.base}
    rewritten.update(body.outputs)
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
    counter, cursors = cursor_slots(body), list[Cursor]()

    def place(array: Buffer, cursor: Cursor | None) -> Place:
        if cursor is None:
            return places[array]
        cursors.append(cursor)
        return Place("cursor", counter + 1 + len(cursors))

    outputs = _output_cursors(loop, call.extras)
    own_arena = _fixed(call.buffer, body.memory.arena_bytes) if loop.shards > 1 else None
    regions = {
        "arena": [place(call.buffer, own_arena)],
        "cursor": [Place("cursor", n) for n in range(counter)],
        "input": [*map(place, call.reads, _input_cursors(loop, call.reads, outputs))],
        "output": [place(*each) for each in zip_longest(call.extras, outputs)],
    }
    for buffer, (region, number, offset) in body.memory.places.items():
        outer = regions[region][number]
        places[buffer] = outer._replace(offset=outer.offset + offset)
        buffer.is_aligned = outer.region != "cursor"

    def control(op: Primitive, slot: int, reads: Sequence[Buffer], *writes: Buffer) -> Kernel:
        places[buffer := Buffer(INT64, 1)] = Place("cursor", slot)
        node = Node(op, (), ArrayType((), INT64), call.node.origin)
        return Kernel(None, ExternCall(buffer, node, list(reads), writes), kernel.origins)

    hoisted, results = set(body.outputs[len(outputs) :]), call.extras[: len(outputs)]
    before = [each for each in body.kernels if not hoisted.isdisjoint(each.writes)]
    within, opening = body.kernels[len(before) :], LoopMarker(loop.loop.count, cursors)
    if loop.shards > 1:
        before.append(control(Fork(loop.shards, len(within) + 2), counter + 1, ()))
    closing = control(replace(opening, jump=len(within) + 1), counter, [*call.reads, *results])
    return [*before, control(opening, counter, call.reads, *results), *within, closing]


def _fixed(array: Buffer, shard_step: Index) -> Cursor:
    return Cursor((array, 0), (array, 0), 0, False, shard_step)


def _through_slots(loop: PlannedLoop, array: Buffer, part: Buffer, is_cut: bool) -> Cursor:
    slot = part.size * (loop.shards if is_cut else 1)
    start, step = ((loop.loop.count - 1) * slot, -slot) if loop.loop.reverse else (0, slot)
    addresses = (array, start), (array, start + step)
    return Cursor(*addresses, step * part.dtype.itemsize, False, part.nbytes * is_cut)


def _output_cursors(loop: PlannedLoop, arrays: Sequence[Buffer]) -> list[Cursor]:
    cursors, is_cut = [], loop.shards > 1
    for array, part, is_stacked in zip(arrays, loop.body.outputs, loop.is_stacked, strict=False):
        second, step = (array, loop.shards * part.size), loop.shards * part.nbytes
        alternating = Cursor((array, 0), second, -step, True, part.nbytes * is_cut)
        cursors.append(_through_slots(loop, array, part, is_cut) if is_stacked else alternating)
    return cursors


def _input_cursors(
    loop: PlannedLoop, arrays: Sequence[Buffer], outputs: Sequence[Cursor]
) -> Iterator[Cursor | None]:
    for n, (array, part) in enumerate(zip(arrays, loop.body.inputs, strict=True)):
        if n < loop.carries:  # a round behind its output
            update = outputs[n]
            step = -update.step if update.alternates else update.step
            yield update._replace(first=(array, 0), second=update.first, step=step)
        elif n < loop.carries + loop.slices:
            yield _through_slots(loop, array, part, loop.is_cut[n])
        else:
            yield _fixed(array, part.nbytes) if loop.is_cut[n] else None


def cursor_slots(program: LoopProgram) -> int:
    """How many its loops need at once."""
    places = program.memory.places
    markers = ((kernel, marker) for kernel in program.kernels if (marker := marker_of(kernel)))
    return max((places[k.writes[0]].number + 2 + len(x.cursors) for k, x in markers), default=0)


def launches_per_run(kernels: Sequence[Kernel]) -> list[Index]:
    """How often each runs."""
    counts: list[Index] = [1] * len(kernels)
    for end, kernel in enumerate(kernels, 1):
        match kernel.extern and kernel.extern.primitive:
            case LoopMarker(count=times, jump=jump):
                repeated = slice(end - jump, end)
            case Fork(shards=times, kernels=length):
                repeated = slice(end, end + length)
            case _:
                continue
        counts[repeated] = [times * each for each in counts[repeated]]
    return counts
