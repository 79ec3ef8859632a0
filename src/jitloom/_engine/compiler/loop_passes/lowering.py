"""Decide which nodes get a stage of their own. All others are computed inside their readers.

Lower the graph to stages: for each stored node, the term that gives one of its elements.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.graph_passes.layout import Layouts, offset_in
from jitloom._engine.compiler.graph_passes.scatter_to_gather import Reduce, unrolled_length
from jitloom._engine.compiler.target import ReductionShape, Target
from jitloom._engine.compiler.terms import Apply, Buffer, Check, Indirect, Load, Term, make
from jitloom._engine.ir.algebra import NEVER, bounds_mask, coordinates, indices, mask_of, rewrite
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
)
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType, Constant, Node, Parameter, Primitive, Stored
from jitloom._engine.ir.reindex import IndexValue, Reindex, ReindexReduce, identity_of, reindex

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
    own += EXPENSIVE * isinstance(primitive, CheckIndex)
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
        + (isinstance(primitive, Reindex) and primitive.map.is_non_affine),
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
    is_table = repeats >= 2 and price.cost >= EXPENSIVE and nbytes <= LARGEST_TABLE
    if isinstance(node.primitive, Reindex) and len(node.args) > 1:
        return repeats >= LOOKUP_REPEATS and nbytes <= LARGEST_TABLE
    if (is_expanded and not is_table) or isinstance(node.primitive, Reindex):
        return False
    if repeats >= 2 and price.cost >= (EXPENSIVE if node.type.size == 1 else 1):
        return True
    is_dear = price.cost >= recompute_limit
    return readers > 1 and (is_dear or readers * traffic >= traffic + (1 + readers) * nbytes)


Point = tuple[Index, ...]


@dataclass(eq=False)
class Stage:
    """buffer[offset] = value at each point of `axes`, or its `op` over the points of `reduced`."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    offset: Index
    value: Term
    origins: set[int]
    op: str | None = None
    reduced: tuple[Axis, ...] = ()
    part: Axis | None = None
    """Counts the parts that the reduction is cut into; each has its own place in the buffer."""
    start: Buffer | None = None
    """Makes this a scatter: it updates this buffer, which then becomes `buffer`."""
    mask: Mask = ()
    colliding: tuple[Axis, ...] = ()
    """The axes of a scatter that must run in turn, since two of their points may hit one place."""

    @functools.cached_property
    def terms(self) -> list[Term]:
        return terms.walk([self.value, *terms.indirect_terms((self.offset, *self.mask))])

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in self.loads] + ([self.start] if self.start else [])


@dataclass(eq=False)
class ExternCall:
    """A node that the device computes by its own means, from whole buffers."""

    buffer: Buffer
    node: Node
    reads: list[Buffer]

    @property
    def primitive(self) -> Primitive:
        return self.node.primitive


@dataclass
class Staged:
    stages: list[Stage | ExternCall] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)


def lower_to_stages(graph: Graph, target: Target) -> Staged:
    return _Lowering(graph, target).run()


def _follows(index: Index, axis: Axis) -> bool:
    """Whether `index` tells the points of `axis` apart, whatever the other axes do."""
    stride = stride_along(index, axis)
    return axes_of(index) == {axis} and isinstance(stride, int) and stride != 0


def _ends_short(reduced: tuple[Axis, ...]) -> bool:
    """Whether the innermost is too short for vectors, as a group norm's channels are, while the
    others are long."""
    *others, last = (hint(axis.extent) for axis in reduced)
    return last <= 16 and math.prod(others) >= 64


def _needed(stages: list[Stage | ExternCall], outputs: list[Buffer]) -> list[Stage | ExternCall]:
    """Composing two masks can show that a node which the graph needs is never read."""
    live = set(outputs)
    for stage in reversed(stages):
        if stage.buffer in live:
            live.update(stage.reads)
    return [stage for stage in stages if stage.buffer in live]


class _Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target
        self.layouts = Layouts(graph.inputs)
        self.buffers = {i.node: Buffer(i.node.dtype, i.node.type.size) for i in graph.inputs}
        self.result = Staged(inputs=list(self.buffers.values()))
        self.memo: dict[tuple[Node, Point, Mask], Term] = {}
        self.origins: set[int] = set()
        self.from_inputs = set(self.buffers)
        """Only these tell of an op: equal constants are one node, whichever op came first."""
        self.from_inputs.update(n for n in graph.nodes if not self.from_inputs.isdisjoint(n.args))

    def run(self) -> Staged:
        graph, order = self.graph, self.layouts.order
        forced = set(graph.outputs)
        for node in graph.nodes:
            order(node)
            if isinstance(node.primitive, Stored) and order(node) == order(node.args[0]):
                forced.add(node.args[0])
        chosen = choose_stages(graph, forced, self.target.recompute_limit)
        for node in graph.nodes:
            if node in chosen and not isinstance(node.primitive, Parameter):
                self.memo, self.origins = {}, {node.origin}
                self.buffers[node] = self.stage(node)

        taken = set(self.result.inputs)
        for node in graph.outputs:  # each needs a buffer of its own
            self.origins = {node.origin}
            buffer = self.buffers[node]
            buffer = self.pointwise(node, node, copy=True) if buffer in taken else buffer
            taken.add(buffer)
            self.result.outputs.append(buffer)
            self.result.orders.append(order(node))
        self.result.stages = _needed(self.result.stages, self.result.outputs)
        return self.result

    def stage(self, node: Node) -> Buffer:
        match node.primitive:
            case Stored(order=order):
                buffer = self.pointwise(node.args[0], node)
                buffer.is_barrier |= order is None
                return buffer
            case Reduce(op=op) if not unrolled_length(node):
                return self.reduction(node, op)
            case ReindexReduce() as scatter:
                return self.scatter(node, scatter)
            case Elementwise() | CheckIndex() | Reindex() | IndexValue() | Constant() | Reduce():
                return self.pointwise(node, node)
        buffer = Buffer(node.dtype, node.type.size)
        self.result.stages.append(ExternCall(buffer, node, [self.buffers[a] for a in node.args]))
        return buffer

    def add(self, like: Node, axes: tuple[Axis, ...], value: Term, **rest: object) -> Buffer:
        """A stage that fills a buffer in the layout of `like`."""
        buffer = Buffer(like.dtype, like.type.size)
        offset = self.layouts.offset(like, axes)
        loops = tuple([axes[number] for number in self.layouts.order(like)])
        if like.type.size != 0:
            self.result.stages.append(Stage(buffer, loops, offset, value, self.origins, **rest))  # type: ignore[arg-type]
        return buffer

    def pointwise(self, node: Node, like: Node, *, copy: bool = False) -> Buffer:
        axes = indices(*node.extents)
        value = self.term(node, coordinates(axes), ())
        if (
            not copy
            and isinstance(value, Load)
            and (value.offset, value.mask) == (self.layouts.offset(like, axes), ())
            and value.buffer.size == node.type.size
        ):
            return value.buffer  # a view that leaves every element where it is
        return self.add(like, axes, value)

    def reduction(self, node: Node, op: str) -> Buffer:
        (source,) = node.args
        axes, inner = indices(*node.extents), indices(*source.extents[node.ndim :], prefix="r")
        value = self.term(source, coordinates(axes + inner), ())
        order = self.layouts.order(source)
        reduced = tuple([inner[number - node.ndim] for number in order if number >= node.ndim])
        length = product(axis.extent for axis in reduced)
        along_memory = bool(order) and order[-1] >= node.ndim
        sizes = [hint(x.buffer.size) for x in terms.walk([value]) if isinstance(x, Load)]
        outline = ReductionShape(node.type.size, length, along_memory, max(sizes, default=0))
        if outline.streams and along_memory and _ends_short(reduced) and order[-2] < node.ndim:
            return self.reduction(self.without_last(node, op, order[-1]), op)
        parts = self.target.reduction_parts(outline)
        if parts == 1 or not reduced:
            return self.add(node, axes, value, op=op if reduced else None, reduced=reduced)

        partial = Buffer(node.dtype, node.type.size * parts)
        offset = self.layouts.offset(node, axes)
        loops = tuple([axes[number] for number in self.layouts.order(node)])
        part, each = Axis("part", parts), Axis("r0", parts)
        place = offset + part * node.type.size
        self.result.stages.append(
            Stage(partial, loops, place, value, self.origins, op, reduced, part)
        )
        value = terms.load(partial, offset + each * node.type.size)
        return self.add(node, axes, value, op=op, reduced=(each,))

    def without_last(self, node: Node, op: str, last: int) -> Node:
        """`node` as the reduction of only axis `last`, over a stage that reduces the others."""
        (source,) = node.args
        axes = indices(*source.extents)
        kept = (*axes[: node.ndim], axes[last])
        moved = reindex(source, (*kept, *(a for a in axes if a not in kept)), coordinates(axes))
        type = ArrayType(moved.extents[: len(kept)], node.dtype)
        first = Node(Reduce(op, source.ndim - len(kept)), (moved,), type, node.origin)
        self.buffers[first] = self.reduction(first, op)
        return Node(Reduce(op, 1), (first,), node.type, node.origin)

    def scatter(self, node: Node, scatter: ReindexReduce) -> Buffer:
        if scatter.onto:
            start = self.pointwise(node.args[-1], node, copy=True)
        else:
            identity = terms.literal(identity_of(scatter.op, node.dtype), node.dtype)
            start = self.add(node, indices(*node.extents), identity)
        source, map = node.args[0], scatter.map
        point = coordinates(map.axes)
        index, mask = self.resolve(node, map.index, map.mask, point, ())
        value = self.term(source, point, ())
        axes = tuple([axis for axis in map.axes if axis.extent != 1])
        buffer = Buffer(node.dtype, node.type.size)
        offset = offset_in(self.layouts.order(node), node.extents, index)
        stage = Stage(buffer, axes, offset, value, self.origins, scatter.op, start=start, mask=mask)
        stage.colliding = tuple([a for a in axes if not any(_follows(i, a) for i in index)])
        self.result.stages.append(stage)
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
                return Indirect.of(self.term(operands[atom.operand], at, mask))
            return values.get(atom, atom)

        inside = mask_of([rewrite(c, leaf) for c in conditions]) if conditions else ()
        return tuple([rewrite(i, leaf) for i in index]), inside
