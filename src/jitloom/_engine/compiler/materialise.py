"""Decide which nodes get a stage of their own. All others are computed inside their readers."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.compiler.invert import unrolled_length
from jitloom._engine.ir.elementwise import CAST, DEAR, CheckIndex, Elementwise
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Constant, Node
from jitloom._engine.ir.reindex import IndexValue, Reindex

MAX_DEPTH = 48
MAX_TERMS = 128
MAX_TANGLES = 3
EXPANSION = 4
"""A node this many times larger than all it reads is a product of broadcasts: never stored."""
LARGEST_TABLE = 1 << 22
"""Unless it is dear, read again and again, and of at most this many bytes."""
LOOKUP_REPEATS = 4
"""A gather goes element by element, so one that is read so many times over is stored."""


@dataclass(frozen=True)
class _Price:
    """What it takes to compute one element of a node in place."""

    reads: dict[object, int]
    """The bytes of each distinct pass over a stored array."""
    cost: int = 0
    terms: int = 1
    depth: int = 1
    tangles: int = 0
    """The most tangled maps that one of its indices passes through."""


def choose_stages(graph: Graph, forced: set[Node], recompute_limit: int) -> set[Node]:
    """`forced`, the nodes that cannot be inlined, and those that are cheaper stored."""
    readers, repeats = _demand(graph)
    stages = set(forced)
    prices: dict[Node, _Price] = {}
    for node in graph.nodes:
        inlinable = unrolled_length(node) or isinstance(
            node.primitive, Elementwise | CheckIndex | Reindex | IndexValue | Constant
        )
        nbytes = hint(node.type.size) * node.dtype.itemsize
        if inlinable and node not in stages:
            prices[node] = price = _price(node, [prices[arg] for arg in node.args], nbytes)
            demand = readers[node], repeats.get(node, 1)
            if not _is_worth_storing(node, price, nbytes, *demand, recompute_limit):
                continue
        stages.add(node)
        prices[node] = _Price({node: nbytes} if node.type.size != 1 else {})
    return stages


def _demand(graph: Graph) -> tuple[dict[Node, int], dict[Node, float]]:
    """How many nodes read each node, and how often each element is read, seen through views."""
    readers: dict[Node, int] = dict.fromkeys(graph.outputs, 1)
    repeats: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        is_view = isinstance(node.primitive, Reindex)
        for arg in set(node.args):
            readers[arg] = readers.get(arg, 0) + (readers[node] if is_view else 1)
            if is_view:
                growth = hint(node.type.size) / max(hint(arg.type.size), 1)
                repeats[arg] = max(repeats.get(arg, 1), repeats.get(node, 1) * growth)
    return readers, repeats


def _price(node: Node, args: list[_Price], nbytes: int) -> _Price:
    reads = {key: size for arg in args for key, size in arg.reads.items()}
    primitive = node.primitive
    if isinstance(primitive, Reindex):
        reads = {(key, node): min(size, nbytes) for key, size in reads.items()}
    own = 0 if primitive is CAST else getattr(primitive, "cost", 0)
    own += DEAR * isinstance(primitive, CheckIndex)
    if node.args and node.args[0].type.size == 1 and isinstance(primitive, Reindex):
        # What is the same for every element is computed once, outside the loops.
        return _Price(reads, 0, args[0].terms, args[0].depth + 1)
    if length := unrolled_length(node):
        (each,) = args
        cost, terms = (each.cost + 1) * length, (each.terms + 1) * length
        return _Price(reads, cost, terms, each.depth + length, each.tangles)
    distinct = list({id(arg): arg for arg in args}.values())
    return _Price(
        reads,
        own + sum(arg.cost for arg in distinct),
        1 + sum(arg.terms for arg in distinct),
        1 + max((arg.depth for arg in args), default=0),
        max((arg.tangles for arg in args), default=0)
        + (isinstance(primitive, Reindex) and primitive.map.is_tangled),
    )


def _is_worth_storing(
    node: Node, price: _Price, nbytes: int, readers: int, repeats: float, recompute_limit: int
) -> bool:
    traffic = sum(price.reads.values())
    is_expanded = 0 < traffic * EXPANSION < nbytes
    slack = 4 if is_expanded or isinstance(node.primitive, Reindex) else 1
    if price.depth > MAX_DEPTH * min(slack, 2) or price.terms > MAX_TERMS * slack:
        return True
    if price.tangles >= MAX_TANGLES + is_expanded:
        return True
    is_table = repeats >= 2 and price.cost >= DEAR and nbytes <= LARGEST_TABLE
    if isinstance(node.primitive, Reindex) and len(node.args) > 1:
        return repeats >= LOOKUP_REPEATS and nbytes <= LARGEST_TABLE
    if (is_expanded and not is_table) or isinstance(node.primitive, Reindex):
        return False
    if repeats >= 2 and price.cost >= (DEAR if node.type.size == 1 else 1):
        return True
    is_dear = price.cost >= recompute_limit
    return readers > 1 and (is_dear or readers * traffic >= traffic + (1 + readers) * nbytes)
