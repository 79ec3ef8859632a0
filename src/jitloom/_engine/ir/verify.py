"""The graph verifier: nodes are in order, types follow from arguments, and maps stay in range.

Symbolic extents are compared at their hints, since two spellings may be equal only under a guard.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from jitloom._engine.ir.algebra import NEVER
from jitloom._engine.ir.dtypes import BOOL, INT64, DType
from jitloom._engine.ir.elementwise import CAST, WHERE, CheckIndex, Elementwise
from jitloom._engine.ir.expr import Index, Lookup, atoms_in, axes_of, evaluate, hint
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import Node, Parameter, Stored
from jitloom._engine.ir.reindex import IndexMap, Reduce, Reindex, ReindexReduce
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce


class InvalidIRError(AssertionError):
    """A bug in a pass, or in a composite that built its nodes by hand."""


def expect(holds: object, problem: str, *details: object) -> None:
    if not holds:
        raise InvalidIRError(problem % details)


def verify_graph(graph: Graph) -> None:
    inputs, defined = {each.node for each in graph.inputs}, set[Node]()
    for each in graph.inputs:
        is_permutation = tuple(sorted(each.order)) == row_major(each.node.type)
        expect(is_permutation, "%s has the layout %s", each.node, each.order)
    for node in graph.nodes:
        expect(node not in defined, "%s is listed twice", node)
        expect(defined.issuperset(node.args), "%s comes before its arguments", node)
        expect(node in inputs or not isinstance(node.primitive, Parameter), "%s is no input", node)
        extents, dtype = _inferred_type(node)
        is_right = dtype is node.dtype and _same(extents, node.extents)
        expect(is_right, "%s should be a %s%s", node, dtype, list(extents))
        defined.add(node)
    expect(defined.issuperset(graph.outputs), "an output is not among the nodes")


def _same(a: Iterable[Index], b: Iterable[Index]) -> bool:
    return a == b or list(map(hint, a)) == list(map(hint, b))


def _inferred_type(node: Node) -> tuple[tuple[Index, ...], DType]:
    """Sources, library calls and collectives declare their own types."""
    match node.primitive, node.args:
        case Elementwise() | CheckIndex() as op, (first, *_):
            expect(all(_same(x.extents, first.extents) for x in node.args), "%s mixes shapes", node)
            if op is CAST or isinstance(op, CheckIndex):
                return first.extents, node.dtype if op is CAST else first.dtype
            dtype = node.args[-1].dtype
            wanted = [BOOL if op is WHERE else dtype] + [dtype] * (len(node.args) - 1)
            expect([x.dtype for x in node.args] == wanted, "%s mixes dtypes", node)
            return first.extents, BOOL if op.compares else dtype
        case Reindex(map=map), (x, *_):
            expect(_same(map.target, x.extents), "%s reads an array of another shape", node)
            _verify_map(map)
            return map.space, x.dtype
        case ReindexReduce(map=map), (x, *_):
            expect(_same(map.space, x.extents), "%s reads an array of another shape", node)
            _verify_map(map)
            return map.target, x.dtype
        case Reduce(count=count), (x,):
            return x.extents[: x.ndim - count], x.dtype
        case Stored() | PrefixReduce() | ArgSort() as op, (x,):
            return x.extents, INT64 if isinstance(op, ArgSort) else x.dtype
    return node.extents, node.dtype


@lru_cache(maxsize=4096)
def _verify_map(map: IndexMap) -> None:
    """A map may be in range for reasons that no analysis finds, so its corners are evaluated."""
    expressions = (*map.index, *map.mask)
    expect(len(map.index) == len(map.target), "%s has the wrong rank", map)
    expect(axes_of(*expressions) <= set(map.axes), "%s has an unbound axis", map)
    reads_data = any(isinstance(atom, Lookup) for each in expressions for atom in atoms_in(each))
    if map.mask == NEVER or reads_data:
        return
    axes = sorted(axes_of(*expressions), key=str)[:10]  # any others stay at 0
    ends = np.ix_(*([0, hint(axis.extent) - 1] for axis in axes))
    corners: dict[object, object] = dict(zip(axes, ends, strict=True))
    values = [evaluate(each, lambda atom: corners.get(atom, hint(atom))) for each in expressions]
    is_masked = sum(condition < 0 for condition in values[len(map.index) :]) > 0
    for index, extent in zip(values, map.target, strict=False):
        expect(np.all(is_masked | (index >= 0) & (index < hint(extent))), "%s is out of range", map)
