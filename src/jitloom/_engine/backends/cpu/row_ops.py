"""Launches of the scans in scan.h and the sorts in sort.h, and the pass that shortens sorts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import CpuLibraryCall, Launch, calling, defines
from jitloom._engine.backends.cpu.tiles import around, laid_out_call, lanes_of, tiled_source
from jitloom._engine.compiler.codegen.writer import short_name
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import Bound, bounds, ceildiv, floordiv, maximum, minimum
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import CAST
from jitloom._engine.ir.expr import Index, hint, product
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import Reindex
from jitloom._engine.ir.row_ops import ArgSort

LONG_ROW = 1 << 15
"""From this length on a row is dealt into buckets first, which threads can share."""
MAX_PARTS = 8
COLUMN_BLOCK = 512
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


def sort_launch(extern: ExternCall, sort: ArgSort) -> Launch:
    (source,), (*leading, length) = extern.reads, extern.node.extents
    rows, dtype = product(leading), source.dtype
    wanted = getattr(sort, "first", 0), getattr(sort, "last", length - 1)
    idle_threads = max(min(thread_count(), MAX_PARTS) // max(hint(rows), 1), 1)
    parts = minimum(floordiv(length, LONG_ROW) + 1, idle_threads)
    prelude = header("cpu/base.h", "index.h") + defines(
        element=f"{short_name(dtype)}_t",
        sort_key=f"u{max(8 * dtype.itemsize, 32)}_t",
        IS_FLOAT=int(dtype.is_float),
        IS_DESCENDING=int(sort.descending),
        LONG_ROW=LONG_ROW,
    )
    arguments = [source, extern.buffer, rows, length, *wanted, parts]
    kernel = calling("argsort", prelude + header("cpu/sort.h"))
    return Launch(kernel, arguments, rows * parts, source.size * 32)


@dataclass(frozen=True)
class Scan(CpuLibraryCall):
    """A prefix reduction along the middle axis of [outer, length, inner]."""

    op: str
    outer: Index
    length: Index
    inner: Index

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        dtype, lanes = result.dtype, lanes_of(FLOAT64)
        total = short_name(FLOAT64 if dtype.is_float and self.op in ("add", "mul") else dtype)
        if self.inner == 1:
            function, lines, tasks = "scan_rows", self.outer, ceildiv(self.outer, lanes)
        else:
            blocks = ceildiv(self.inner, COLUMN_BLOCK)
            function, lines, tasks = "scan_columns", self.inner, self.outer * blocks
        macros = {"accumulator": f"{total}_t", "accumulators": total, "OP": self.op}
        source = tiled_source("scan.h", function, dtype, lanes, COLUMN_BLOCK=COLUMN_BLOCK, **macros)
        return Launch(source, [*reads, result, lines, self.length], tasks, result.size * 4)


def claim_scan(x: Node, op: str, layouts: Layouts) -> Node:
    """The prefix reduction of `x` where it lies, with a result in the same layout."""
    axis, order = x.ndim - 1, layouts.order(x)
    if axis not in order:
        return x
    outer, inner = around(axis, order, x.extents)
    call = Scan(op, outer, x.extents[axis], inner)
    return laid_out_call(call, [stored(x, order)], x.type, order)
