"""Give each `reindex_reduce` to the best thing that can do it: a routine, a gather, a scatter."""

from __future__ import annotations

from jitloom._engine.compiler.contraction import recognise
from jitloom._engine.compiler.invert import as_gather
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.ordered import ArgSort, Scan
from jitloom._engine.ir.reindex import ReindexReduce


def select_routines(graph: Graph, target: Target) -> Graph:
    """Nodes are visited in order, so a device sees the layouts that its operands will have."""
    layouts = Layouts(graph.inputs)

    def rule(node: Node, _: Node) -> Node:
        primitive = node.primitive
        if isinstance(primitive, Scan | ArgSort):
            return Node(primitive, (stored(node.args[0], row_major(node.type)),), node.type)
        if not isinstance(primitive, ReindexReduce):
            return node
        is_sum = primitive.op == "add" and len(node.args) == 1
        found = recognise(node.args[0], primitive.map) if is_sum else None
        result = target.claim(found[0], layouts) if found else None
        if found and result is not None:
            node = Node(ReindexReduce("add", found[1]), (result,), node.type)
        return as_gather(node)

    return graph.rewritten(rule)
