"""Appending in place: what grows by concatenation, as a decoder's cache does, is not copied.

With the growing axis outermost, the old array is a prefix of the new one. So both can lie in one
block that has spare capacity, and each stays right for as long as it is held.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.launch import SIGNATURE, CpuLibraryCall, Launch
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Memory, Pool
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import indices
from jitloom._engine.ir.expr import Expr, Index, hint
from jitloom._engine.ir.graph import Graph, Input
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import IndexMap, Reindex, ReindexReduce, index_map, reindex

MIN_SLICE = 64
"""In elements. An array with smaller slices is not worth a layout of its own."""
MIN_CACHE_RANK = 3
MAX_GROWTH = 1.5

_APPEND = f"""{SIGNATURE} {{
    char *to = (char *)args[0];
    for (const index_t *part = args + 2; part < args + 2 + 2 * args[1]; to += part[1], part += 2)
        if (to != (char *)part[0]) __builtin_memcpy(to, (char *)part[0], part[1]);
}}
"""


@dataclass(frozen=True)
class Append(CpuLibraryCall):
    """Its operands' bytes, one after another. The first may lie there already."""

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        arguments = result, len(reads), *[word for each in reads for word in (each, each.nbytes)]
        return Launch(KernelSource(_APPEND, header("cpu/base.h")), arguments, tasks=1, work=0)


def append_in_place(graph: Graph) -> Graph:
    """Make an `Append` of each output that joins new parts to an input that grows."""
    inputs, appends, grown = {each.node: each for each in graph.inputs}, {}, set()
    for output in graph.outputs:
        if (found := _concatenated(output)) and (old := inputs.get(found[1][0])):
            axis, parts = found
            if _is_growing(old, axis, output.extents[axis]):
                order = axis, *[n for n in old.order if n != axis]
                type = ArrayType([output.extents[n] for n in order], output.dtype)
                joined = Node(Append(), tuple([stored(x, order) for x in parts]), type)
                axes = indices(*output.extents)
                appends[output] = reindex(joined, axes, [axes[n] for n in order], in_bounds=True)
                grown.add(old.node)
    if not appends:
        return graph
    kept = [replace(each, donated=False) if each.node in grown else each for each in graph.inputs]
    return replace(graph, inputs=tuple(kept)).replaced(appends)


def _concatenated(node: Node) -> tuple[int, list[Node]] | None:
    """The axis and the parts, if it pads the first part and writes the others over the padding."""
    extents, updates = node.extents, list[tuple[Node, IndexMap]]()
    while isinstance(update := node.primitive, ReindexReduce) and update.onto:
        if update.op != "set" or len(node.args) != 2:
            return None
        updates.insert(0, (node.args[0], update.map))
        node = node.args[1]
    if not (updates and isinstance(node.primitive, Reindex) and len(node.args) == 1):
        return None
    (first,), axes = node.args, indices(*extents)
    if first.ndim != len(axes) or node.primitive.map != index_map(axes, first.extents, axes):
        return None
    axis = next((n for n, extent in enumerate(extents) if first.extents[n] != extent), 0)
    parts, end = [first, *[part for part, _ in updates]], first.extents[axis]
    around = extents[:axis], extents[axis + 1 :]
    if any((x.extents[:axis], x.extents[axis + 1 :]) != around for x in parts):
        return None
    for part, map in updates:
        at = [own + end if n == axis else own for n, own in enumerate(map.axes)]
        if part.ndim != len(axes) or map != index_map(map.axes, extents, at, in_bounds=True):
            return None
        end += part.extents[axis]
    return (axis, parts) if end == extents[axis] else None


def _is_growing(old: Input, axis: int, new_length: Index) -> bool:
    length = old.node.extents[axis]
    if length in (0, 1) or old.node.type.size == 0:
        return False
    added, is_outermost = new_length - length, old.order[0] == axis
    if not (is_outermost or hint(old.node.type.size) >= MIN_SLICE * hint(length)):
        return False
    if isinstance(length, Expr):
        return isinstance(added, int) or hint(new_length) <= MAX_GROWTH * hint(length)
    # A first step lays it out for the later ones.
    return added == 1 and not is_outermost and old.node.ndim >= MIN_CACHE_RANK


class AppendableMemory(Memory):
    """Several values may each have a prefix of it, so nothing may overwrite it."""

    __slots__ = ("filled",)
    is_shared = True

    def __init__(self, pool: Pool, filled: int, capacity: int) -> None:
        own = pool.allocate(capacity)
        super().__init__(own.block, pool, partial(id, own))  # the finaliser holds the block's owner
        self.filled = filled
        """The bytes of the longest value. Only that one can be appended to."""


def appended(source: Memory, old_bytes: int, new_bytes: int) -> AppendableMemory:
    """The memory for the result of an `Append`: that of its first operand, if there is room."""
    if type(source) is not AppendableMemory or source.filled != old_bytes:
        return AppendableMemory(source.pool, new_bytes, new_bytes)
    if new_bytes > source.block.capacity:
        return AppendableMemory(source.pool, new_bytes, int(MAX_GROWTH * new_bytes))
    source.filled = new_bytes
    return source


def unshared(memory: Memory) -> Memory:
    """A copy, which may be overwritten."""
    count = memory.block.capacity
    copy = memory.pool.allocate(count)
    copy.block.owner[:count] = memory.block.owner[:count]
    return copy
