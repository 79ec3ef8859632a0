"""Instruction selection: a `reindex_reduce` becomes a library call or a gather, if it can.

It is a scatter, but where its map inverts it is also a gather and a plain reduction. Those have one
writer for each element, so they can be threaded, vectorised and fused with their readers.
"""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.graph_passes.contraction import match_contraction
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.simplify import plain_sum
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir import algebra
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import ADD, CAST, OPS, constant, where
from jitloom._engine.ir.expr import Axis, Index, affine, hint, product, total
from jitloom._engine.ir.fourier import Fourier
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import ArrayType, Node, Primitive, stored
from jitloom._engine.ir.reindex import (
    IndexMap,
    Reduce,
    Reindex,
    ReindexReduce,
    identity_of,
    index_map,
    mask_holds,
    reindex,
)
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

MIN_WEIGHT_SIZE = 1 << 14


def select_library_calls(graph: Graph, target: Target) -> Graph:
    """Nodes are visited in order, so a device sees the layouts that its operands will have."""
    layouts = Layouts(graph.inputs)
    readers = graph.readers()
    weights = _weights(graph, readers) if "prepack" in target.graph_passes else ()

    def rule(node: Node, old: Node) -> Node:
        primitive = node.primitive
        if isinstance(primitive, PrefixReduce | ArgSort | Fourier):
            if (result := target.claim_row_op(node, layouts)) is not None:
                return result
            if isinstance(primitive, Fourier):
                return node.args[0]
            return Node(primitive, (stored(node.args[0], row_major(node.type)),), node.type)
        if not isinstance(primitive, ReindexReduce):
            return node
        if plain_sum(node) and (found := match_contraction(node.args[0], primitive.map, weights)):
            contraction, output_map = found
            if product(output_map.space) == node.type.size:
                contraction = replace(contraction, rounded_to=_common_rounding(readers[old]))
                if len(readers[old]) == 1 and _adds_bias(biased := readers[old][0], old):
                    contraction = replace(contraction, biased_to=_common_rounding(readers[biased]))
            if (result := target.claim(contraction, layouts)) is not None:
                if isinstance(result.primitive, ReindexReduce):
                    result = as_gather(result, target)
                node = Node(ReindexReduce("add", output_map), (result,), node.type)
        return as_gather(node, target)

    return graph.rewritten(rule)


def _weights(graph: Graph, readers: dict[Node, list[Node]]) -> set[Primitive]:
    """The large inputs that outlive the run, and are read once."""
    lasting = (each.node for each in graph.inputs if each.is_lasting)
    large = (node for node in lasting if hint(node.type.size) >= MIN_WEIGHT_SIZE)
    return {node.primitive for node in large if len(readers.get(node, ())) == 1}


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


def as_gather(node: Node, target: Target) -> Node:
    """The same values without a scatter, or `node` itself."""
    primitive = node.primitive
    assert isinstance(primitive, ReindexReduce)
    source, op = node.args[0], primitive.op
    inverse = _invert(primitive.map) if len(node.args) == 1 + primitive.onto else None
    if inverse is None:
        return node
    count = len(inverse.space) - node.ndim
    unavoidable = source.type.size + (0 if primitive.onto else node.type.size)
    is_sparse = hint(product(inverse.space)) >= target.sparse_ratio * hint(unavoidable)
    if is_sparse or (count and op == "set"):
        return node

    identity = identity_of(op, node.dtype)
    fill = constant(identity, node.dtype) if identity else None
    result = reindex(
        source, inverse.axes, inverse.index, where=inverse.mask, fill=fill, in_bounds=True
    )
    if count:
        result = Node(Reduce(op, count), (result,), ArrayType(node.extents, node.dtype))
    if not primitive.onto:
        return result
    if op != "set":
        return OPS[op](node.args[-1], result)
    return where(mask_holds(inverse.axes, inverse.mask), result, node.args[-1])


class _Solver:
    """Solves `index(source axes) == target axes`, one equation at a time."""

    def __init__(self, unknowns: list[Axis]) -> None:
        self.unknowns = unknowns
        self.values: dict[Axis, Index] = {}
        self.free: list[Axis] = []
        self.conditions: list[Index] = []

    def assign(self, axis: Axis, value: Index) -> None:
        self.unknowns.remove(axis)
        self.values[axis] = value
        self.conditions += algebra.bounds_mask([value], [axis.extent])

    def fresh(self, extent: Index) -> Index:
        """A new axis to reduce over."""
        if extent == 1:
            return 0
        self.free.append(Axis(f"f{len(self.free)}", extent))
        return self.free[-1]

    def solve(self, strides: dict[Axis, Index], goal: Index) -> bool:
        """Meet `sum(axis * stride) == goal`. False if a stride's sign is unknown."""
        goal -= total(self.values[a] * s for a, s in strides.items() if a in self.values)
        strides = {axis: stride for axis, stride in strides.items() if axis in self.unknowns}
        backward = [axis for axis, stride in strides.items() if hint(stride) < 0]
        for axis in backward:
            goal -= strides[axis] * (axis.extent - 1)
            strides[axis] = -strides[axis]
        if not all(algebra.is_nonnegative(stride - 1) for stride in strides.values()):
            return False
        self._solve_forward(sorted(strides.items(), key=lambda pair: -hint(pair[1])), goal)
        for axis in backward:
            self.values[axis] = axis.extent - 1 - self.values[axis]
        return True

    def _solve_forward(self, terms: list[tuple[Axis, Index]], goal: Index) -> None:
        while terms:
            (axis, stride), rest = terms[0], terms[1:]
            if algebra.is_within(total(a * s for a, s in rest), stride):  # a digit of a mixed radix
                self.assign(axis, algebra.floordiv(goal, stride))
                terms, goal = rest, algebra.mod(goal, stride)
            elif len(rest) == 1 and rest[0][1] == 1 and _is_short_window(rest[0][0], axis, stride):
                tap = rest[0][0]  # a window: only every `stride`th tap can land here
                repeat = self.fresh(algebra.ceildiv(tap.extent, stride))
                self.assign(axis, algebra.floordiv(goal, stride) - repeat)
                self.assign(tap, algebra.mod(goal, stride) + repeat * stride)
                return
            else:
                shortest, its_stride = min(terms, key=lambda pair: hint(pair[0].extent))
                self.assign(shortest, self.fresh(shortest.extent))
                goal -= self.values[shortest] * its_stride
                terms = [pair for pair in terms if pair[0] != shortest]
        self.conditions += goal, -goal


def _is_short_window(tap: Axis, position: Axis, stride: Index) -> bool:
    return hint(tap.extent) <= hint(position.extent) * hint(stride)


def _invert(map: IndexMap) -> IndexMap | None:
    """A map from the target's axes, and then some to reduce over, back to the source."""
    axes, finer = algebra.split_axes(map.axes, map.index)
    solver = _Solver([axis for axis in axes if axis.extent != 1])
    target = algebra.indices(*map.target, prefix="y")
    for expr, coordinate in zip(map.index, algebra.coordinates(target), strict=True):
        form = affine(algebra.substitute(expr, finer))
        if form is None or not solver.solve(form[0], coordinate - form[1]):
            return None
    for axis in list(solver.unknowns):
        solver.assign(axis, solver.fresh(axis.extent))

    point = [
        algebra.substitute(algebra.substitute(i, finer), solver.values)
        for i in algebra.coordinates(map.axes)
    ]
    implied = algebra.bounds_mask(map.index, map.target)
    values = dict(zip(map.axes, point, strict=True))
    mask = [
        algebra.substitute(condition, values) for condition in map.mask if condition not in implied
    ]
    space = (*target, *solver.free)
    return index_map(space, map.space, point, where=solver.conditions + mask, in_bounds=True)
