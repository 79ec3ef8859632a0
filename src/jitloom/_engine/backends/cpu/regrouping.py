"""Choices about the CPU's routines that need to see all of them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from jitloom._engine.backends.cpu.gemm import Gemm
from jitloom._engine.backends.cpu.launch import Prepackable, size_of
from jitloom._engine.backends.cpu.prepack import LEAST_KEPT_SIZE
from jitloom._engine.backends.cpu.row_ops import sort_partly
from jitloom._engine.compiler.graph_passes.simplify import reader_counts
from jitloom._engine.ir.elementwise import ADD
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import ArrayType, Node, Stored
from jitloom._engine.ir.reindex import Reindex

MOST_PRODUCTS = 64
MOST_REPEATS = 3


def regroup(graph: Graph) -> Graph:
    return sort_partly(pack_beforehand(join_products(graph)))


def join_products(graph: Graph) -> Graph:
    """Make one product of a sum of shallow ones, such as an unrolled loop's weight gradients."""
    if sum(map(_is_shallow, graph.nodes)) < 2:
        return graph
    readers = reader_counts(graph)
    shared: set[Node] = set()

    def joined(a: Node, b: Node) -> Node | None:
        first, second = a.primitive, b.primitive
        if a in shared or b in shared or a is b or a.type is not b.type:
            return None
        if isinstance(first, Reindex) and first == second and len(a.args) == 1:
            inner = joined(a.args[0], b.args[0])
            return None if inner is None else Node(first, (inner,), a.type)
        if not (isinstance(first, Gemm) and isinstance(second, Gemm) and _is_shallow(a)):
            return None
        both = replace(first, starts=first.starts + second.starts)
        fits = replace(second, starts=both.starts) == both and len(both.starts) <= 2 * MOST_PRODUCTS
        return Node(both, a.args + b.args, a.type) if fits else None

    def summed(a: Node, b: Node) -> Node | None:
        result = joined(a, b)
        if result is None and a.primitive is ADD and a not in shared:
            last = joined(a.args[1], b)
            return None if last is None else Node(ADD, (a.args[0], last), a.type)
        return result

    def rule(node: Node, old: Node) -> Node:
        result = summed(*node.args) if node.primitive is ADD else None
        result = node if result is None else result
        if readers[old] > 1:
            shared.add(result)
        return result

    return graph.rewritten(rule)


def _is_shallow(node: Node) -> bool:
    """Whether its factors are smaller than its result, so that keeping them longer costs little."""
    routine = node.primitive
    if not isinstance(routine, Gemm):
        return False
    _, rows, columns = map(hint, routine.epilogue_space)
    return hint(size_of(routine.left.depth)) * (rows + columns) <= rows * columns


def pack_beforehand(graph: Graph) -> Graph:
    """Give packing a step of its own where its result serves many blocks, routines or runs."""
    packers = {
        node: parts
        for node in graph.nodes
        if isinstance(node.primitive, Prepackable) and (parts := node.primitive.packer(node.dtype))
    }
    repeats: Counter[object] = Counter()
    for node, (pack, _) in packers.items():
        repeats[pack, node.args[1]] += node.primitive.repeats  # type: ignore[attr-defined]
    lasting = {input.node for input in graph.inputs if not input.donated}

    def pays(node: Node) -> bool:
        (pack, size), source = packers[node], node.args[1]
        may_be_kept = isinstance(source.primitive, Stored) and source.args[0] in lasting
        return repeats[pack, source] > MOST_REPEATS or (
            may_be_kept and hint(size) >= LEAST_KEPT_SIZE
        )

    chosen = set(filter(pays, packers))

    def rule(node: Node, old: Node) -> Node:
        if old not in chosen:
            return node
        pack, size = packers[old]
        packed = Node(pack, node.args[1:], ArrayType([size], node.dtype))
        return Node(node.primitive, (*node.args, packed), node.type)

    return graph.rewritten(rule) if chosen else graph
