"""Sparse updates: compute an element-wise update only in the rows that a scatter touches.

An embedding's gradient is a scatter into zeros. Constant propagation shows that `p - grad * lr` is
`p` in every other row, so the touched rows are gathered, updated and written back in place.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import coordinates, indices
from jitloom._engine.ir.dtypes import INT32, INT64
from jitloom._engine.ir.elementwise import (
    ABS,
    ADD,
    AND,
    CAST,
    DIV,
    MUL,
    NEG,
    OR,
    SUB,
    WHERE,
    CheckIndex,
    Elementwise,
    full_like,
    where,
)
from jitloom._engine.ir.expr import Index, Lookup, axes_of, hint, total
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import (
    ArrayType,
    Constant,
    Node,
    Parameter,
    Stored,
    stored,
    topological,
)
from jitloom._engine.ir.reindex import (
    IndexMap,
    Reindex,
    ReindexReduce,
    broadcast_to,
    index,
    reindex,
    reindex_reduce,
    reshape,
)
from jitloom._engine.ir.sizes import as_size


class _Background(NamedTuple):
    """What a node holds in the rows that no scatter touches, apart from the sign of a zero."""

    value: Node | float
    """An input of the graph, or a constant."""
    factors: tuple[tuple[Elementwise, Node], ...] = ()
    """The scalars that a zero was multiplied or divided by. If one gives NaN, so does the node."""

    @property
    def is_zero(self) -> bool:
        return self.value == 0

    @property
    def is_constant(self) -> bool:
        return not (isinstance(self.value, Node) or self.factors)


def sparse_updates(graph: Graph, target: Target) -> Graph:
    """Each touched row sums its terms in the same order as before, so no result changes."""
    scatters = {node for node in graph.nodes if _is_sparse(node, target)}
    if not scatters:
        return graph
    backgrounds: dict[Node, _Background | None] = {}
    sources: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        args = _row_args(node)
        backgrounds[node] = background = _background(node, [backgrounds[arg] for arg in args])
        sources[node] = tuple(dict.fromkeys(each for arg in args for each in sources[arg]))
        if node in scatters and background and background.is_zero:
            sources[node] += (node,)
        elif isinstance(node.primitive, ReindexReduce):
            backgrounds[node], sources[node] = None, ()

    updates = {
        node: background
        for node in graph.outputs
        if sources[node] and (background := backgrounds[node]) is not None
        if isinstance(background.value, Node) and background.value.type is node.type
    }
    new: dict[Node, Node] = {}

    def rule(node: Node, old: Node) -> Node:
        new[old] = node
        if old not in updates:
            return node
        rows = _TouchedRows([_positions(new[each]) for each in sources[old]], old.extents[0])
        return rows.write(rows.compacted(old, sources[old], new), _swept(updates[old], new))

    return graph.rewritten(rule) if updates else graph


def _is_sparse(node: Node, target: Target) -> bool:
    """Whether it is a scatter that looks up a small share of its rows."""
    if not (isinstance(node.primitive, ReindexReduce) and node.ndim):
        return False
    row = node.primitive.map.index[0]
    if not isinstance(row, Lookup) or not (
        node.primitive.onto or node.primitive.op in ("add", "or")
    ):
        return False
    return target.sparse_ratio * hint(_positions(node).type.size) <= hint(node.extents[0])


def _positions(scatter: Node) -> Node:
    """The rows that it may touch."""
    assert isinstance(scatter.primitive, ReindexReduce)
    row = scatter.primitive.map.index[0]
    assert isinstance(row, Lookup)
    node = scatter.args[1 + row.operand]
    return node.args[0] if isinstance(node.primitive, CheckIndex) else node


def _row_args(node: Node) -> tuple[Node, ...]:
    """The arguments that each row of `node` reads in that same row only."""
    match node.primitive:
        case Elementwise() | Stored():
            return node.args
        case Reindex(map=map) if len(node.args) == 1 and node.ndim and map.index and not map.mask:
            row = map.axes[0]
            keeps_rows = map.index[0] == row and row.extent == map.target[0]
            return node.args if keeps_rows and row not in axes_of(*map.index[1:]) else ()
        case ReindexReduce(onto=True):
            return node.args[-1:]
    return ()


def _scalar(node: Node) -> Node | None:
    """The one element that `node` is a broadcast of."""
    while isinstance(node.primitive, Reindex) and len(node.args) == 1 and node.type.size != 1:
        if node.primitive.map.mask:
            return None
        (node,) = node.args
    return node if node.type.size == 1 else None


def _background(node: Node, args: list[_Background | None]) -> _Background | None:
    match node.primitive:
        case Parameter():
            return _Background(node)
        case Elementwise() as op:
            return _propagated(op, node, args)
        case Stored():
            return args[0]
        case ReindexReduce(onto=onto):
            return args[0] if onto else _Background(0)
    if args:
        return args[0] if args[0] and not isinstance(args[0].value, Node) else None
    scalar = _scalar(node)
    source = (node if scalar is None else scalar).primitive
    if isinstance(source, Constant) and source.value in (0, 1):
        return _Background(source.value)
    return None


def _propagated(op: Elementwise, node: Node, args: list[_Background | None]) -> _Background | None:
    first, last = args[0], args[-1]
    if op is WHERE:
        return args[1 if first.value else 2] if first and first.is_constant else None
    if op is CAST and first:
        if isinstance(first.value, Node):
            return first if node.dtype in (first.value.dtype, first.value.dtype.working) else None
        return first if node.dtype.is_float or not first.factors else None
    if op.compares and first and last and first.is_constant and last.is_constant:
        return _Background(op.evaluate(first.value, last.value).item())
    sides = [(0, 1), (1, 0)] if op in (ADD, OR, MUL, AND) else [(1, 0) if op is SUB else (0, -1)]
    for zero, other, operand in ((args[a], args[b], node.args[b]) for a, b in sides):
        if zero is None or not zero.is_zero:
            continue
        if op in (NEG, ABS, AND):
            return zero
        if op in (ADD, SUB, OR) and other is not None:
            return _Background(other.value, other.factors + zero.factors)
        if op in (MUL, DIV) and other and (other.value == 1 or (other.is_zero and op is MUL)):
            return _Background(0, other.factors + zero.factors)
        if op in (MUL, DIV) and node.dtype.is_float and (scalar := _scalar(operand)) is not None:
            return _Background(0, (*zero.factors, (op, scalar)))
    return None


def _swept(background: _Background, new: dict[Node, Node]) -> Node:
    """The input itself, unless a factor such as an infinite learning rate makes it all NaN."""
    assert isinstance(background.value, Node)
    base = new[background.value]
    if not background.factors:
        return base
    zero = reduce(ADD, [op(0, reshape(new[scalar], ())) for op, scalar in background.factors])
    at, nans = coordinates(indices(*base.extents)), full_like(base, math.nan)
    flag, is_set = stored(zero.ne(zero).cast(INT64)), [Lookup(0) - 1]
    return reindex_reduce("set", nans, base.extents, at, onto=base, where=is_set, lookups=[flag])


class _TouchedRows:
    """Gives each row that is named a slot in a compact array: the last position that names it."""

    def __init__(self, positions: list[Node], count: Index) -> None:
        parts = [reshape(x.cast(INT64), (x.type.size,)) for x in dict.fromkeys(positions)]
        (slot,) = self.slots = indices(total(part.type.size for part in parts))
        rows, start = reindex(parts[0], self.slots, [slot]), parts[0].type.size
        for part in parts[1:]:
            rows += reindex(part, self.slots, [slot - start])
            start += part.type.size
        numbers = index(self.slots, slot, INT32 if as_size(slot.extent) < 1 << 31 else INT64)
        at = [Lookup(0, *coordinates(self.slots))]
        self.slot_of_row = reindex_reduce("set", numbers, [count], at, lookups=[rows])
        is_last = reindex(self.slot_of_row, self.slots, at, lookups=[rows]).eq(numbers)
        self.row_of_slot = stored(where(is_last, rows, -1))

    def compacted(self, root: Node, scatters: tuple[Node, ...], new: dict[Node, Node]) -> Node:
        """`root`, with a row for each slot. `new` has the present form of each node."""

        def row_args(node: Node) -> tuple[Node, ...]:
            is_opaque = isinstance(node.primitive, ReindexReduce) and node not in scatters
            return () if is_opaque else _row_args(node)

        compact: dict[Node, Node] = {}
        for node in topological([root], row_args):
            args = tuple([compact[arg] for arg in row_args(node)])
            type = ArrayType((self.slots[0].extent, *node.extents[1:]), node.dtype)
            if node in scatters:
                compact[node] = self._scattered(new[node], args, type)
            elif not args:
                compact[node] = self._gathered(new[node], type)
            elif isinstance(node.primitive, Reindex):
                row, *_ = space = indices(*type.extents)
                compact[node] = reindex(args[0], space, (row, *node.primitive.map.index[1:]))
            else:
                is_stored = isinstance(node.primitive, Stored)
                compact[node] = args[0] if is_stored else Node(node.primitive, args, type)
        return compact[root]

    def _gathered(self, node: Node, type: ArrayType) -> Node:
        if (scalar := _scalar(node)) is not None:
            return broadcast_to(reshape(scalar, ()), type.extents)
        slot, *rest = coordinates(space := indices(*type.extents))
        return reindex(node, space, (Lookup(0, slot), *rest), lookups=[self.row_of_slot])

    def _scattered(self, node: Node, base: tuple[Node, ...], type: ArrayType) -> Node:
        scatter = node.primitive
        assert isinstance(scatter, ReindexReduce)
        source, *lookups = node.args[: len(node.args) - len(base)]
        row, *rest = scatter.map.index
        assert isinstance(row, Lookup)
        positions = lookups[row.operand]
        space = indices(*positions.extents)
        at = [Lookup(0, *coordinates(space))]
        slots = reindex(self.slot_of_row, space, at, lookups=[positions])
        slot = Lookup(len(lookups), *row.args)
        map = IndexMap(scatter.map.space, type.extents, (slot, *rest), scatter.map.mask)
        return Node(replace(scatter, map=map), (source, *lookups, slots, *base), type)

    def write(self, rows: Node, base: Node) -> Node:
        """The rows are stored first, so that `base` can be overwritten."""
        slot, *rest = coordinates(indices(*rows.extents))
        at, lookups = (Lookup(0, slot), *rest), [self.row_of_slot]
        return reindex_reduce("set", stored(rows), base.extents, at, onto=base, lookups=lookups)
