"""Instruction selection: a `reindex_reduce` becomes a library call or a gather, if it can."""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.graph_passes.contraction import match_contraction
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.scatter_to_gather import as_gather
from jitloom._engine.compiler.graph_passes.simplify import readers_of
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import ADD, CAST
from jitloom._engine.ir.expr import product
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import Reindex, ReindexReduce
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce


def select_library_calls(graph: Graph, target: Target) -> Graph:
    """Nodes are visited in order, so a device sees the layouts that its operands will have."""
    layouts = Layouts(graph.inputs)
    readers = readers_of(graph)

    def rule(node: Node, old: Node) -> Node:
        primitive = node.primitive
        if isinstance(primitive, PrefixReduce | ArgSort):
            return Node(primitive, (stored(node.args[0], row_major(node.type)),), node.type)
        if not isinstance(primitive, ReindexReduce):
            return node
        is_sum = primitive.op == "add" and len(node.args) == 1
        if is_sum and (found := match_contraction(node.args[0], primitive.map)):
            contraction, output_map = found
            if product(output_map.space) == node.type.size:
                contraction = replace(contraction, rounded_to=_common_rounding(readers[old]))
                if len(readers[old]) == 1 and _adds_bias(biased := readers[old][0], old):
                    contraction = replace(contraction, biased_to=_common_rounding(readers[biased]))
            if (result := target.claim(contraction, layouts)) is not None:
                node = Node(ReindexReduce("add", output_map), (result,), node.type)
        return as_gather(node, target)

    return graph.rewritten(rule)


def without_library_calls(graph: Graph, target: Target) -> Graph:
    return select_library_calls(graph, replace(target, claim=lambda *_: None))


def _adds_bias(reader: Node, total: Node) -> bool:
    return reader.primitive is ADD and any(
        isinstance(arg.primitive, Reindex) and arg.args[0].ndim < total.ndim for arg in reader.args
    )


def _common_rounding(readers: list[Node]) -> DType | None:
    dtype = readers[0].dtype
    alike = all(reader.primitive is CAST and reader.dtype is dtype for reader in readers)
    return dtype if alike and dtype is not dtype.working else None
