"""Launches of the prefix reductions and sorts in row_ops.h, and the pass that shortens sorts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.launch import SIGNATURE, Launch, LaunchArgument
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import INFIX, short_name
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.algebra import Bound, bounds, maximum, minimum
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import CAST
from jitloom._engine.ir.expr import Index, product
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import Reindex
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

MAX_VIEWS = 8


@dataclass(frozen=True)
class PartialSort(ArgSort):
    """Only the positions from `first` to `last` are sorted. The rest are in any order."""

    first: Index
    last: Index


def partial_sort(graph: Graph) -> Graph:
    """Where only a slice of a sort is read, as for the top k or a median, sort no more than it."""
    if not any(isinstance(node.primitive, ArgSort) for node in graph.nodes):
        return graph
    readers = graph.readers()

    def range_read(node: Node, axis: int, depth: int) -> tuple[Index, Index]:
        last = node.extents[axis] - 1
        spans = [range_read_by(reader, node, axis, depth) for reader in readers[node]]
        first = reduce(minimum, [0 if low is None else low for low, _ in spans])
        final = reduce(maximum, [last if high is None else high for _, high in spans])
        return maximum(first, 0), minimum(final, last)

    def range_read_by(reader: Node, node: Node, axis: int, depth: int) -> tuple[Bound, Bound]:
        view = reader.primitive
        if reader is node or depth == MAX_VIEWS or node in reader.args[1:]:
            return None, None
        if view is CAST:
            return range_read(reader, axis, depth + 1)
        if not isinstance(view, Reindex):
            return None, None
        index = view.map.index[axis]
        if index in view.map.axes:
            return range_read(reader, view.map.axes.index(index), depth + 1)
        return bounds(index)

    def rule(node: Node, old: Node) -> Node:
        if not isinstance(node.primitive, ArgSort):
            return node
        part = PartialSort(node.primitive.descending, *range_read(old, old.ndim - 1, 0))
        return Node(part, node.args, node.type)

    return graph.rewritten(rule)


def row_op_launch(extern: ExternCall, primitive: PrefixReduce | ArgSort) -> Launch:
    (source,), (*rows, length) = extern.reads, extern.node.extents
    arguments: list[LaunchArgument] = [source, extern.buffer, length]
    if isinstance(primitive, PrefixReduce):
        defines, work = _prefix_defines(source.dtype, primitive), source.size * 16
    else:
        defines, work = _sort_defines(source.dtype, primitive), source.size * 128
        arguments += getattr(primitive, "first", 0), getattr(primitive, "last", length - 1)
    element = f"typedef {short_name(source.dtype)}_t element;\n"
    text = f"{SIGNATURE} {{\n    row_op(args, begin, end);\n}}\n"
    prelude = header("cpu/base.h") + element + defines + header("cpu/row_ops.h")
    return Launch(KernelSource(text, prelude), arguments, product(rows), work)


def _prefix_defines(dtype: DType, prefix: PrefixReduce) -> str:
    accumulator = "f64_t" if dtype.is_float else "element"
    return f"typedef {accumulator} accumulator;\n#define COMBINE {INFIX[prefix.op]}\n"


def _sort_defines(dtype: DType, sort: ArgSort) -> str:
    return (
        f"typedef u{max(8 * dtype.itemsize, 32)}_t sort_key;\n"
        f"#define IS_FLOAT {dtype.is_float:d}\n#define IS_DESCENDING {sort.descending:d}\n"
    )
