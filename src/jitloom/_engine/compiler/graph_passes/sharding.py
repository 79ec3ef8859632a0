"""Sharding a loop: where a batch's samples never meet, a thread takes some through all rounds.

Threads that shared each small kernel instead would spend the time passing data to each other. The
count depends on sizes only, never on threads, so every thread count gives the same bits.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import coordinates, floordiv, indices
from jitloom._engine.ir.elementwise import CheckIndex, Elementwise
from jitloom._engine.ir.expr import Index, axes_of, hint
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input, row_major
from jitloom._engine.ir.node import ArrayType, Constant, Node, Parameter, Primitive, topological
from jitloom._engine.ir.reindex import IndexMap, Reindex, ReindexReduce, index_map
from jitloom._engine.ir.sizes import as_size


class Shards(NamedTuple):
    shards: int
    graph: Graph
    """For one shard."""
    cut: set[Node]
    """The nodes of the whole body that a shard has only a part of. It has all of the others."""


class _MixingError(Exception):
    """A sample's result may depend on the others."""


def shard_body(body: Graph, carries: int, target: Target) -> Shards:
    """The samples lie along the first axis of the largest output."""
    whole, largest = Shards(1, body, set()), max(body.outputs, key=lambda x: hint(x.type.size))
    if not (target.max_shards and (batch := largest.extents[:1])):
        return whole
    try:
        axes = _sample_axes(body, carries, batch)
    except _MixingError:
        return whole
    count = _shard_count(body, axes, batch[0], target)
    if count == 1:
        return whole
    rows, builder, new = floordiv(batch[0], count), GraphBuilder(), dict[Node, Node]()
    for node in topological([*(each.node for each in body.inputs), *body.outputs]):
        primitive, type = node.primitive, node.type
        if (axis := axes.get(node)) is not None:
            type = ArrayType(_with_extent(node.extents, axis, rows), node.dtype)
            primitive = _narrowed(node, axis, axes, rows)
        new[node] = builder.add(primitive, tuple([new[x] for x in node.args]), type, node.origin)
    cut = {node for node, axis in axes.items() if axis is not None}
    inputs = [
        Input(x := new[each.node], row_major(x.type), is_invariant=False)
        if each.node in cut
        else replace(each, node=new[each.node])
        for each in body.inputs
    ]
    return Shards(count, builder.finish(tuple(inputs), tuple([new[x] for x in body.outputs])), cut)


def _shard_count(body: Graph, axes: dict[Node, int | None], batch: Index, target: Target) -> int:
    """Sharing a kernel is better where it is large, or its weights overflow a core's cache."""
    shared = (each.node for each in body.inputs if axes.get(each.node) is None)
    if sum(hint(x.type.size) * x.dtype.itemsize for x in shared) > target.max_shared_bytes:
        return 1
    samples, count = as_size(batch), 2
    if samples < 2 * target.min_shard_rows or samples % 2 != 0:
        return 1
    while isinstance(batch, int) and count < target.max_shards and batch % (2 * count) == 0:
        if batch // (2 * count) < target.usual_shard_rows:
            break
        count *= 2
    largest = as_size(max((node.type.size for node in body.nodes), key=hint))
    return count if largest <= count * target.max_shard_points else 1


def _sample_axes(body: Graph, carries: int, batch: tuple[Index, ...]) -> dict[Node, int | None]:
    """The axis along which each node is cut, or None if a shard needs all of it."""
    axes: dict[Node, int | None] = {}

    def need(node: Node, axis: int | None) -> None:
        is_strided = isinstance(node.primitive, Parameter) and axis not in (0, None)
        if axes.setdefault(node, axis) != axis or is_strided:
            raise _MixingError

    for node in (*body.outputs, *(each.node for each in body.inputs[:carries])):
        need(node, 0 if node.extents[:1] == batch else None)
    for node in reversed(body.nodes):
        for arg, axis in zip(node.args, _axes_of_args(node, axes[node]), strict=True):
            need(arg, axis)
    return axes


def _axes_of_args(node: Node, axis: int | None) -> list[int | None]:
    match node.primitive:
        case _ if axis is None:
            return [None] * len(node.args)
        case Elementwise() | CheckIndex() | Constant() | Parameter():
            return [axis] * len(node.args)
        case Reindex(map=map) if len(node.args) == 1:
            return [_position_in_target(map, axis)]
        case ReindexReduce(map=map, onto=onto) if len(node.args) == 1 + onto:
            sources = [n for n, each in enumerate(map.axes) if each == map.index[axis]]
            if sources and _position_in_target(map, sources[0]) == axis:
                return [sources[0], axis] if onto else [sources[0]]
    raise _MixingError


def _position_in_target(map: IndexMap, number: int) -> int | None:
    """Of an axis of its space that is passed on unchanged, or None if the map ignores it."""
    axis = map.axes[number]
    uses = [n for n, each in enumerate((*map.index, *map.mask)) if axis in axes_of(each)]
    if not uses:
        return None
    position, *others = uses
    if (
        others
        or map.index[position : position + 1] != (axis,)
        or map.target[position] != axis.extent
    ):
        raise _MixingError
    return position


def _with_extent(extents: tuple[Index, ...], axis: int | None, extent: Index) -> tuple[Index, ...]:
    return tuple([extent if n == axis else each for n, each in enumerate(extents)])


def _narrowed(node: Node, axis: int, axes: dict[Node, int | None], rows: Index) -> Primitive:
    op = node.primitive
    if not isinstance(op, Reindex | ReindexReduce):
        return op
    own, source = axis, axes[node.args[0]]
    in_space, in_target = (own, source) if isinstance(op, Reindex) else (source, own)
    space = indices(*_with_extent(op.map.space, in_space, rows))
    index, mask = op.map.at(coordinates(space))
    target = _with_extent(op.map.target, in_target, rows)
    return replace(op, map=index_map(space, target, index, where=mask, in_bounds=True))
