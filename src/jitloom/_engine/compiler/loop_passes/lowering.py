"""Lowering: choose the nodes that are materialised, and write each as a stage.

A stage has the scalar term that gives one element. All other nodes are inlined into their readers.
Long reductions are split here, as the target says.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.graph_passes.contraction import is_widening
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.nest import ExternCall, Stage, Stages
from jitloom._engine.compiler.target import ReductionShape, Target
from jitloom._engine.compiler.terms import Apply, Buffer, Check, Indirect, Load, Term, make
from jitloom._engine.ir.algebra import NEVER, bounds_mask, coordinates, indices, mask_of, rewrite
from jitloom._engine.ir.autodiff import Projection
from jitloom._engine.ir.dtypes import BOOL
from jitloom._engine.ir.elementwise import (
    AND,
    CAST,
    EXPENSIVE,
    INVERT,
    OPS,
    CheckIndex,
    Elementwise,
)
from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Index,
    Lookup,
    Mask,
    axes_of,
    hint,
    product,
    stride_along,
    volume,
)
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Constant, LibraryCall, Node, Parameter, Stored
from jitloom._engine.ir.reindex import (
    IndexValue,
    Reduce,
    Reindex,
    ReindexReduce,
    identity_of,
    reduce_last,
    reindex,
)

Point = tuple[Index, ...]


def lower(graph: Graph, target: Target) -> Stages:
    return _Lowering(graph, target).run()


def _unrolled_length(node: Node, target: Target) -> int | None:
    """The length of a reduction that is short enough to be written out, as an element-wise op."""
    if not isinstance(node.primitive, Reduce):
        return None
    length = product(node.args[0].extents[node.ndim :])
    return length if isinstance(length, int) and length <= target.max_unrolled_reduction else None


def _is_pointwise(node: Node, target: Target) -> bool:
    kinds = Elementwise, CheckIndex, Reindex, IndexValue, Constant
    return isinstance(node.primitive, kinds) or bool(_unrolled_length(node, target))


class _InlineCost(NamedTuple):
    """What it takes to recompute one element of a node inside its reader."""

    reads: dict[object, int]
    """The bytes of each distinct pass over a stored array."""
    cost: int = 0
    terms: int = 1
    depth: int = 1
    non_affine_maps: int = 0
    """The most non-affine maps that one of its indices passes through."""
    is_epilogue: bool = False
    """Whether a library call could compute it in place of storing its own result."""


def _choose_stored(graph: Graph, forced: set[Node], target: Target) -> set[Node]:
    """`forced`, the nodes that cannot be inlined, and those that are cheaper stored."""
    readers, repeats = _reuse(graph)
    stages = set(forced)
    costs: dict[Node, _InlineCost] = {}
    for node in graph.nodes:
        if _is_pointwise(node, target) and node not in stages:
            costs[node] = cost = _inline_cost(node, [costs[arg] for arg in node.args], target)
            if not _is_worth_storing(node, cost, readers[node], repeats.get(node, 1), target):
                continue
        stages.add(node)
        has_epilogue = isinstance(node.primitive, LibraryCall) and node.primitive.epilogue_space
        reads: dict[object, int] = {node: _nbytes(node)} if node.type.size != 1 else {}
        costs[node] = _InlineCost(reads, is_epilogue=bool(has_epilogue))
    return stages


def _nbytes(node: Node) -> int:
    return hint(node.type.size) * node.dtype.itemsize


def _is_view(node: Node) -> bool:
    """A widened 16-bit array counts too, since its source has the same values in half the bytes."""
    if node.primitive is CAST:
        return is_widening(node.args[0].dtype, node.dtype)
    return isinstance(node.primitive, Reindex)


def _reuse(graph: Graph) -> tuple[dict[Node, int], dict[Node, float]]:
    """How many nodes read each node, and how often each element is read, seen through views."""
    readers: dict[Node, int] = dict.fromkeys(graph.outputs, 1)
    repeats: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        is_view = _is_view(node)
        for arg in set(node.args):
            readers[arg] = readers.get(arg, 0) + (readers[node] if is_view else 1)
            if is_view:
                growth = hint(node.type.size) / max(hint(arg.type.size), 1)
                repeats[arg] = max(repeats.get(arg, 1), repeats.get(node, 1) * growth)
        if isinstance(node.primitive, ReindexReduce):
            source, *lookups = node.args[: len(node.args) - node.primitive.onto]
            for arg in lookups:
                growth = hint(source.type.size) / max(hint(arg.type.size), 1)
                repeats[arg] = max(repeats.get(arg, 1), growth)
    return readers, repeats


def _inline_cost(node: Node, args: list[_InlineCost], target: Target) -> _InlineCost:
    reads = {key: size for arg in args for key, size in arg.reads.items()}
    primitive = node.primitive
    if isinstance(primitive, Reindex):
        reads = {(key, node): min(size, _nbytes(node)) for key, size in reads.items()}
    own = 0 if primitive is CAST else getattr(primitive, "cost", 0)
    own += EXPENSIVE * isinstance(primitive, CheckIndex)
    if node.args and node.args[0].type.size == 1 and isinstance(primitive, Reindex):
        # What is the same for every element is computed once, outside the loops.
        return _InlineCost(reads, 0, args[0].terms, args[0].depth + 1)
    if length := _unrolled_length(node, target):
        (each,) = args
        cost, terms = (each.cost + 1) * length, (each.terms + 1) * length
        return _InlineCost(reads, cost, terms, each.depth + length, each.non_affine_maps)
    distinct = list({id(arg): arg for arg in args}.values())
    return _InlineCost(
        reads,
        own + sum(arg.cost for arg in distinct),
        1 + sum(arg.terms for arg in distinct),
        1 + max((arg.depth for arg in args), default=0),
        max((arg.non_affine_maps for arg in args), default=0)
        + (isinstance(primitive, Reindex) and primitive.map.is_non_affine),
        any(
            cost.is_epilogue and arg.type.size == node.type.size
            for arg, cost in zip(node.args, args, strict=True)
        )
        and not (isinstance(primitive, Reindex) and (len(args) > 1 or primitive.map.mask)),
    )


def _is_worth_storing(
    node: Node, inline: _InlineCost, readers: int, repeats: float, target: Target
) -> bool:
    traffic, nbytes = sum(inline.reads.values()), _nbytes(node)
    is_expanded = 0 < traffic * target.expansion_ratio < nbytes
    slack = 4 if is_expanded or isinstance(node.primitive, Reindex) else 1
    if (
        inline.depth > target.max_inline_depth * min(slack, 2)
        or inline.terms > target.max_inline_terms * slack
    ):
        return True
    if inline.non_affine_maps >= target.max_non_affine_maps + is_expanded:
        return True
    if (
        inline.is_epilogue
        and node.primitive is CAST
        and is_widening(node.dtype, node.args[0].dtype)
    ):
        return True  # in half the bytes
    is_table = repeats >= 2 and inline.cost >= EXPENSIVE and nbytes <= target.max_table_bytes
    if isinstance(node.primitive, Reindex) and len(node.args) > 1:
        return repeats >= target.min_gather_repeats and nbytes <= target.max_table_bytes
    if (is_expanded and not is_table) or _is_view(node):
        return False
    if repeats >= 2 and inline.cost >= (EXPENSIVE if node.type.size == 1 else 1):
        return True
    is_expensive = inline.cost >= target.recompute_limit
    return readers > 1 and (is_expensive or readers * traffic >= traffic + (1 + readers) * nbytes)


def _is_injective(index: Index, axis: Axis) -> bool:
    """Whether `index` tells the points of `axis` apart, whatever the other axes do."""
    stride = stride_along(index, axis)
    return axes_of(index) == {axis} and isinstance(stride, int) and stride != 0


def _has_short_inner_axis(reduced: tuple[Axis, ...]) -> bool:
    """Whether the innermost is too short for vectors, as a group norm's channels are, while the
    others are long."""
    *others, last = (hint(axis.extent) for axis in reduced)
    return last <= 16 and math.prod(others) >= 64


class _Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target
        self.layouts = Layouts(graph.inputs)
        self.buffers = {i.node: Buffer(i.node.dtype, i.node.type.size) for i in graph.inputs}
        self.stages: list[Stage | ExternCall] = []
        self.extras: dict[Node, list[Buffer]] = {}
        self.memo: dict[tuple[Node, Point, Mask], Term] = {}
        self.origins: set[int] = set()
        self.from_inputs = set(self.buffers)
        """Only these add their origin: equal constants are one node, whichever op came first."""
        self.from_inputs.update(n for n in graph.nodes if not self.from_inputs.isdisjoint(n.args))

    def run(self) -> Stages:
        graph, order = self.graph, self.layouts.order
        forced = set(graph.outputs)
        for node in graph.nodes:
            order(node)
            if isinstance(node.primitive, Stored) and order(node) == order(node.args[0]):
                forced.add(node.args[0])
        chosen = _choose_stored(graph, forced, self.target)
        for node in graph.nodes:
            if node in chosen and not isinstance(node.primitive, Parameter):
                self.memo, self.origins = {}, {node.origin}
                self.buffers[node] = self.stage(node)

        inputs, outputs = [self.buffers[each.node] for each in graph.inputs], []
        taken = set(inputs)
        for node in graph.outputs:  # each needs a buffer of its own
            self.origins = {node.origin}
            buffer = self.buffers[node]
            buffer = self.pointwise(node, node, copy=True) if buffer in taken else buffer
            taken.add(buffer)
            outputs.append(buffer)
        donated = {self.buffers[each.node] for each in graph.inputs if each.donated}
        live = set(outputs)  # composing two masks can show that a node is never read
        for stage in reversed(self.stages):
            if not live.isdisjoint(stage.writes):
                live.update(stage.reads)
        stages = [stage for stage in self.stages if not live.isdisjoint(stage.writes)]
        return Stages(stages, inputs, outputs, list(map(order, graph.outputs)), donated)

    def stage(self, node: Node) -> Buffer:
        if _is_pointwise(node, self.target):
            return self.pointwise(node, node)
        match node.primitive:
            case Stored(order=order):
                buffer = self.pointwise(node.args[0], node)
                buffer.is_barrier |= order is None
                return buffer
            case Reduce(op=op):
                return self.reduction(node, op)
            case ReindexReduce() as scatter:
                return self.scatter(node, scatter)
            case Projection(position=position):
                return self.extras[node.args[0]][position]
        types = getattr(node.primitive, "extras", ())
        buffer, *extras = (Buffer(type.dtype, type.size) for type in (node.type, *types))
        self.extras[node] = extras
        reads = [self.buffers[arg] for arg in node.args]
        self.stages.append(ExternCall(buffer, node, reads, tuple(extras)))
        return buffer

    def add(self, like: Node, axes: tuple[Axis, ...], value: Term, **rest: Any) -> Buffer:
        """A stage that fills a buffer in the layout of `like`."""
        buffer = Buffer(like.dtype, like.type.size)
        offset = self.layouts.offset(like, axes)
        loops = tuple([axes[number] for number in self.layouts.order(like)])
        if like.type.size != 0:
            self.stages.append(Stage(buffer, loops, offset, value, self.origins, **rest))
        return buffer

    def pointwise(self, node: Node, like: Node, *, copy: bool = False) -> Buffer:
        axes = indices(*node.extents)
        value = self.term(node, coordinates(axes), ())
        if not copy and isinstance(value, Load) and not value.mask:
            is_whole = value.buffer.size == node.type.size
            if is_whole and value.offset == self.layouts.offset(like, axes):
                return value.buffer  # a view that leaves every element where it is
        return self.add(like, axes, value)

    def reduction(self, node: Node, op: str) -> Buffer:
        (source,) = node.args
        axes, inner = indices(*node.extents), indices(*source.extents[node.ndim :], prefix="r")
        value = self.term(source, coordinates(axes + inner), ())
        order = self.layouts.order(source)
        reduced = tuple([inner[number - node.ndim] for number in order if number >= node.ndim])
        length = volume(reduced)
        along_memory = bool(order) and order[-1] >= node.ndim
        sizes = [hint(x.buffer.size) for x in terms.terms_under([value]) if isinstance(x, Load)]
        shape = ReductionShape(node.type.size, length, along_memory, max(sizes, default=0))
        is_interleaved = along_memory and _has_short_inner_axis(reduced) and order[-2] < node.ndim
        if shape.streams and is_interleaved:
            return self.reduction(self.in_two_steps(node, op, order[-1]), op)
        splits = self.target.reduction_splits(shape)
        if splits == 1 or not reduced:
            return self.add(node, axes, value, op=op if reduced else None, reduced=reduced)

        partial = Buffer(node.dtype, node.type.size * splits)
        offset = self.layouts.offset(node, axes)
        loops = tuple([axes[number] for number in self.layouts.order(node)])
        split, each = Axis("part", splits), Axis("r0", splits)
        place = offset + split * node.type.size
        self.stages.append(Stage(partial, loops, place, value, self.origins, op, reduced, split))
        value = terms.load(partial, offset + each * node.type.size)
        return self.add(node, axes, value, op=op, reduced=(each,))

    def in_two_steps(self, node: Node, op: str, last: int) -> Node:
        """`node` as the reduction of only axis `last`, over a stage that reduces the others."""
        (source,) = node.args
        axes = indices(*source.extents)
        kept = (*axes[: node.ndim], axes[last])
        moved = reindex(source, (*kept, *(a for a in axes if a not in kept)), coordinates(axes))
        first = reduce_last(op, moved, source.ndim - len(kept), node.origin)
        self.buffers[first] = self.reduction(first, op)
        return Node(Reduce(op, 1), (first,), node.type, node.origin)

    def scatter(self, node: Node, scatter: ReindexReduce) -> Buffer:
        if scatter.onto:
            base = self.pointwise(node.args[-1], node, copy=True)
        else:
            identity = terms.literal(identity_of(scatter.op, node.dtype), node.dtype)
            base = self.add(node, indices(*node.extents), identity)
        source, map = node.args[0], scatter.map
        point = coordinates(map.axes)
        index, mask = self.resolve(node, map.index, map.mask, point, ())
        value = self.term(source, point, ())
        axes = tuple([axis for axis in map.axes if axis.extent != 1])
        buffer = Buffer(node.dtype, node.type.size)
        offset = self.layouts.offset(node, index)
        stage = Stage(buffer, axes, offset, value, self.origins, scatter.op, base=base, mask=mask)
        stage.colliding = tuple([a for a in axes if not any(_is_injective(i, a) for i in index)])
        self.stages.append(stage)
        return buffer

    def term(self, node: Node, point: Point, mask: Mask) -> Term:
        """The element of `node` at `point`. Where `mask` fails, its value must go unused."""
        key = node, point, mask
        if key not in self.memo:
            self.memo[key] = self.build(node, point, mask)
        return self.memo[key]

    def build(self, node: Node, point: Point, mask: Mask) -> Term:
        if node.type.size == 1:
            point, mask = (0,) * node.ndim, ()
        if node in self.buffers:
            needed = mask if mask and bounds_mask(point, node.extents) else ()
            return terms.load(self.buffers[node], self.layouts.offset(node, point), needed)
        if node in self.from_inputs:
            self.origins.add(node.origin)
        match node.primitive:
            case Constant(value=value):
                return terms.literal(value, node.dtype)
            case Elementwise() as op:
                args = tuple([self.term(arg, point, mask) for arg in node.args])
                if op is CAST:
                    return terms.cast(args[0], node.dtype)
                return make(Apply, node.dtype, args, op)
            case Reindex(map=map):
                index, inside = self.resolve(node, map.index, map.mask, point, mask)
                both = mask_of(mask + inside) if inside else mask
                if both == NEVER:
                    return terms.literal(0, node.dtype)
                return terms.masked(self.term(node.args[0], index, both), inside)
            case Reduce(op=name):
                (source,) = node.args
                taps = itertools.product(*(range(n) for n in source.shape[node.ndim :]))
                parts = [self.term(source, point + tap, mask) for tap in taps]
                return functools.reduce(
                    lambda a, b: make(Apply, node.dtype, (a, b), OPS[name]), parts
                )
            case IndexValue(expr=expr):
                (expr,), _ = self.resolve(node, (expr,), (), point, mask)
                return terms.position(expr, node.dtype)
            case CheckIndex(what=what):
                checked, valid, size = (self.term(arg, point, mask) for arg in node.args)
                failed = make(Apply, BOOL, (valid,), INVERT)
                failed = make(Apply, BOOL, (failed, terms.predicate(mask)), AND) if mask else failed
                return make(Check, node.dtype, (checked, failed, size), what, node.origin)
        raise AssertionError(f"{node} should have been stored")

    def resolve(
        self, node: Node, index: Point, conditions: Mask, point: Point, mask: Mask
    ) -> tuple[Point, Mask]:
        """One of `node`'s maps at `point`, with its lookups turned into terms."""
        is_scatter = isinstance(node.primitive, ReindexReduce)
        space = node.args[0].extents if is_scatter else node.extents
        values: dict[Atom, Index] = dict(zip(indices(*space), point, strict=True))
        operands = node.args if isinstance(node.primitive, IndexValue) else node.args[1:]

        def leaf(atom: Atom) -> Index:
            if isinstance(atom, Lookup):
                at = tuple([rewrite(arg, leaf) for arg in atom.args])
                return make(Indirect, self.term(operands[atom.operand], at, mask))
            return values.get(atom, atom)

        inside = mask_of([rewrite(c, leaf) for c in conditions]) if conditions else ()
        return tuple([rewrite(i, leaf) for i in index]), inside
