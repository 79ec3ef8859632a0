"""Algebraic simplifications, which make the later passes simpler."""

from __future__ import annotations

from jitloom._engine.compiler.graph_passes.contraction import find_factors
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import NEVER, mask_of
from jitloom._engine.ir.elementwise import ADD
from jitloom._engine.ir.expr import Axis, axes_of, hint, product
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Constant, Node, Parameter, Stored
from jitloom._engine.ir.reindex import IndexMap, Reindex, ReindexReduce, identity_of


def drop_empty_work(graph: Graph, target: Target) -> Graph:
    """Make constants of the nodes that read nothing, so that no later loop has zero steps."""
    if all(_without_work(node) is node for node in graph.nodes):
        return graph
    return graph.rewritten(lambda node, _: _without_work(node))


def _without_work(node: Node) -> Node:
    primitive = node.primitive
    is_void = isinstance(primitive, Reindex | ReindexReduce) and primitive.map.mask == NEVER
    # What is stored keeps its buffer, since a custom op takes even an empty operand's address.
    if not (is_void or node.type.size == 0) or isinstance(primitive, Parameter | Constant | Stored):
        return node
    if not isinstance(primitive, ReindexReduce):
        return Node(Constant(node.dtype.convert(0)), (), node.type)
    if primitive.onto:
        return node.args[-1]
    return Node(Constant(identity_of(primitive.op, node.dtype)), (), node.type)


def merge_sums(graph: Graph, target: Target) -> Graph:
    """Join `product.sum(a).sum(b)` into one sum, so that it can be seen as one contraction.

    Only sums over axes that both factors share are joined; others would multiply the work.
    A sparse scatter stays apart, for `accumulate_in_place` to find.
    """
    if not any(plain_sum(node) and plain_sum(node.args[0]) for node in graph.nodes):
        return graph
    readers = graph.readers()

    def rule(node: Node, old: Node) -> Node:
        outer = plain_sum(node)
        inner = outer and len(readers[old.args[0]]) == 1 and plain_sum(node.args[0])
        if not outer or not inner or _is_sparse(node, target):
            return node
        terms = node.args[0].args[0]
        factors = find_factors(terms)
        if factors is None:
            return node
        index, mask = outer.at(inner.index)
        summed: frozenset[Axis] = axes_of(*inner.index) - axes_of(*index)
        if not all(summed <= factor.axes for factor in factors):
            return node
        map = IndexMap(inner.space, outer.target, index, mask_of(inner.mask + mask))
        return Node(ReindexReduce("add", map), (terms,), node.type)

    return graph.rewritten(rule)


def accumulate_in_place(graph: Graph, target: Target) -> Graph:
    """Add a sparse scatter, such as a slice's gradient, onto the other addend instead of zeros."""
    sparse = {node for node in graph.nodes if _is_sparse(node, target)}
    if not sparse:
        return graph
    readers = graph.readers()

    def rule(node: Node, old: Node) -> Node:
        for side in (1, 0) if node.primitive is ADD else ():
            scatter, map = node.args[side], plain_sum(node.args[side])
            if map and old.args[side] in sparse and len(readers[old.args[side]]) == 1:
                args = scatter.args[0], node.args[1 - side]
                return Node(ReindexReduce("add", map, onto=True), args, node.type)
        return node

    return graph.rewritten(rule)


def _is_sparse(node: Node, target: Target) -> bool:
    map = plain_sum(node)
    return bool(map and target.sparse_ratio * hint(product(map.space)) <= hint(node.type.size))


def plain_sum(node: Node) -> IndexMap | None:
    """The map of a sum that starts from zero and has no index operands."""
    primitive = node.primitive
    if isinstance(primitive, ReindexReduce) and primitive.op == "add" and len(node.args) == 1:
        return primitive.map
    return None
