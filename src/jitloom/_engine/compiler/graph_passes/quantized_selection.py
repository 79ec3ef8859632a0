"""Instruction selection for quantised products, and the place of the decoding that remains."""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.quantized import decoded_nodes, match_quantized
from jitloom._engine.compiler.graph_passes.selection import as_gather
from jitloom._engine.compiler.graph_passes.simplify import plain_sum
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.elementwise import Elementwise
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node, topological
from jitloom._engine.ir.reindex import IndexValue, Reindex, ReindexReduce, index_map


def select_quantized(graph: Graph, target: Target) -> Graph:
    """Offer the device each sum of products with a factor that is decoded from bytes.

    It may scale the sum of a group instead of its terms, which changes only the rounding.
    """
    decoded = decoded_nodes(graph)
    if not decoded or not any(plain_sum(node) and node.args[0] in decoded for node in graph.nodes):
        return graph
    if (claim := target.claim_quantized) is None:
        return _decode_late(graph)

    def without_joins(node: Node, old: Node) -> Node:
        is_join = isinstance(node.primitive, ReindexReduce) and node.primitive.op == "set"
        return as_gather(node, target) if is_join and old in decoded else node

    if any(isinstance(node.primitive, ReindexReduce) for node in decoded):
        graph = graph.rewritten(without_joins)
        decoded = decoded_nodes(graph)
    layouts = Layouts(graph.inputs)

    def rule(node: Node, old: Node) -> Node:
        if old in decoded:
            decoded.add(node)
        if (map := plain_sum(node)) is None or node.args[0] not in decoded:
            return node
        for found in match_quantized(node.args[0], map, decoded):
            if (result := claim(found, layouts)) is not None:
                placed = index_map(found.result_axes, map.target, found.output, in_bounds=True)
                return Node(ReindexReduce("add", placed), (result,), node.type)
        return node

    return _decode_late(graph.rewritten(rule))


def _decode_late(graph: Graph) -> Graph:
    """Move what is computed element by element from the inputs alone to its first reader.

    A forward and a backward pass share a weight's decoding. If only the second stores the result,
    and did so in the place of the first, all of a model's weights would be decoded at once.
    """
    movable: set[Node] = set()
    for node in graph.nodes:
        is_pointwise = isinstance(node.primitive, Elementwise | IndexValue | Reindex)
        if not node.args or (is_pointwise and movable.issuperset(node.args)):
            movable.add(node)
    late = (movable & decoded_nodes(graph)) - set(graph.outputs)
    roots = [node for node in graph.nodes if node not in late or not node.args]
    return replace(graph, nodes=topological(roots))
