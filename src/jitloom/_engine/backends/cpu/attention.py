"""The library calls of attention.h, and the pass that puts them in place of matched attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple, TypeAlias

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import (
    Launch,
    LaunchArgument,
    calling,
    defines,
    microkernel_prelude,
    strided,
    tile_n,
    vector_prelude,
)
from jitloom._engine.backends.cpu.microkernels import MicroKernel, select_microkernel
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler import terms
from jitloom._engine.compiler.codegen.simd import write_tile_map
from jitloom._engine.compiler.codegen.writer import Shifted
from jitloom._engine.compiler.graph_passes.attention import (
    Attention,
    WeightedSum,
    find_attention,
    views_under,
)
from jitloom._engine.compiler.graph_passes.contraction import Factor
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.loop_passes.simd_schedule import SimdSchedule
from jitloom._engine.compiler.nest import ExternCall, Nest, Store
from jitloom._engine.compiler.terms import Buffer, Substitution, Term
from jitloom._engine.ir.algebra import (
    ceildiv,
    coordinates,
    floordiv,
    indices,
    mod,
    ravel,
    split_axes,
    substitute,
    unravel,
)
from jitloom._engine.ir.autodiff import Projection
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.elementwise import as_node, where
from jitloom._engine.ir.expr import (
    Axis,
    Expr,
    Index,
    affine,
    axes_of,
    extents_of,
    hint,
    total,
    volume,
)
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import ArrayType, LibraryCall, Node, stored
from jitloom._engine.ir.reindex import ReindexReduce, index_map, reduce, reindex
from jitloom._engine.ir.sizes import as_size

BLOCK_KEYS = 64
MAX_WIDTH = 1024
MAX_CACHED_WIDTH, MIN_LONG_KEYS = 256, 2048
"""The gradient of wider heads is slower than GEMMs, so it is fused only to save much memory."""
MIN_QUERIES = 12
"""Each query takes a lane, so fewer would leave most of a vector empty."""
MIN_TASKS = 16
"""A smaller batch has its gradient's blocks split among tasks, whose partial sums are added."""
MAX_SPLITS, MIN_SPLIT_BLOCKS = 8, 4


class Address(NamedTuple):
    """As an argument: of an element of one of a call's operands, or of one of its results."""

    number: int
    start: Index = 0
    is_result: bool = False


Word: TypeAlias = "Address | KernelSource | Index"


@dataclass(frozen=True)
class FusedAttention(LibraryCall):
    """A function of attention.h. Projections give the results after the first."""

    function: str
    kernel: MicroKernel
    arguments: tuple[Word, ...]
    extras: tuple[ArrayType, ...]
    tasks: Index
    multiplications: Index

    def __repr__(self) -> str:
        return self.function

    @property
    def operations(self) -> Index:
        return 2 * self.multiplications

    def launch(self, call: ExternCall) -> Launch:
        def resolved(word: Word) -> LaunchArgument:
            if not isinstance(word, Address):
                return word
            return Shifted((call.writes if word.is_result else call.reads)[word.number], word.start)

        arguments = list(map(resolved, self.arguments))
        return Launch(
            float_tiles_source("attention.h", self.function, self.kernel),
            arguments,
            self.tasks,
            self.multiplications,
        )


@cache
def float_tiles_source(
    file: str, function: str, kernel: MicroKernel | DType = FLOAT32, **macros: str
) -> KernelSource:
    prelude = vector_prelude(instruction_set().lanes, "cpu/vector_math.h")
    prelude += microkernel_prelude(kernel, BLOCK_KEYS=BLOCK_KEYS)
    prelude += defines(element="f32_t", vec_bits="i32", **macros)
    prelude += "#define TYPED(op) op##_f32\n#undef UNROLLED\n"  # tiles.h has its own
    return calling(function, prelude + header("cpu/tiles.h", f"cpu/{file}"))


def fuse_attention(graph: Graph) -> Graph:
    """The scores and the weights are then never stored, since nothing else reads them."""
    layouts = Layouts(graph.inputs)
    replacements: dict[Node, Node] = {}
    for attention in filter(_suits, find_attention(graph)):
        replacements.update(_results(attention, layouts))
    return graph.replaced(replacements) if replacements else graph


def _suits(attention: Attention) -> bool:
    """Sizes that vary leave guards."""
    widths = [*_widths(attention), attention.output.width]
    is_short = attention.gradients and hint(attention.key.extent) < MIN_LONG_KEYS
    limit = MAX_CACHED_WIDTH if is_short else MAX_WIDTH
    fits = all(as_size(width.extent) <= limit for width in widths)
    return fits and as_size(attention.query.extent) >= MIN_QUERIES


def _widths(attention: Attention) -> list[Axis]:
    """Of the products of the backward pass."""
    return [dot.width for dot in attention.dots] + [each.width for each in attention.gradients]


def _microkernel(attention: Attention) -> MicroKernel:
    """The one for 16-bit pairs, if the host has it and no row ends in half of a pair."""
    dtype, widths = attention.factor_dtype, [*_widths(attention), attention.output.width]
    kernel = select_microkernel(dtype, dtype, FLOAT32)
    if kernel.lhs is dtype and all(as_size(x.extent) % kernel.k_group == 0 for x in widths):
        return kernel
    return select_microkernel(FLOAT32, FLOAT32, FLOAT32)


def _results(attention: Attention, layouts: Layouts) -> Iterator[tuple[Node, Node]]:
    """Each node that the calls compute, and what takes its place."""
    rows = (*attention.batch, attention.query)
    output, maxima, totals = _forward(_Call(attention, layouts))
    is_masked = maxima.eq(-math.inf)
    # A softmax that zeroes masked rows takes their logits as zeros.
    masked_total = as_size(attention.key.extent) if attention.zeroes_masked_rows else math.nan
    totals = where(is_masked, as_node(masked_total).cast(FLOAT32), totals)
    for statistic, x in zip(attention.maxima, (maxima, where(is_masked, 0, maxima)), strict=False):
        yield _added_to(statistic.result, x, rows)
    yield _added_to(attention.total.result, totals, rows)
    space = (*rows, attention.output.width)
    if attention.output.result:
        yield _added_to(attention.output.result, output, space)

    is_finite = abs(totals) < math.inf
    if attention.correction:
        products = output * attention.dots[1].queries.over(space).node
        estimate = Factor(reduce("add", products, [len(rows)]), rows)
        corrections = _corrections(
            _Call(attention, layouts), estimate, attention.correction.operand
        )
        is_finite &= abs(corrections) < math.inf
        yield _added_to(attention.correction.result, corrections, rows)
    if attention.gradients:
        yield from _backward(_Call(attention, layouts), where(is_finite, maxima, math.nan))


def _added_to(result: Factor, x: Node, axes: Sequence[Axis]) -> tuple[Node, Node]:
    map = index_map(axes, result.node.extents, result.index, in_bounds=True)
    return result.node, Node(ReindexReduce("add", map), (x,), result.node.type)


def _forward(call: _Call) -> tuple[Node, Node, Node]:
    """The output, and each query's maximum and total."""
    attention = call.attention
    scores, output, rows = attention.dots[0], attention.output, (*attention.batch, attention.query)
    types = ArrayType(extents_of((*rows, output.width)), FLOAT32), call.row_type, call.row_type
    arguments = [
        *(Address(number, is_result=True) for number in range(3)),
        int(attention.zeroes_masked_rows),
        *call.matrix(scores.queries, attention.query, scores.width),
        *call.matrix(scores.keys, attention.key, scores.width),
        *call.matrix(output.matrix, attention.key, output.width),
        *call.tile_map([] if attention.logits is scores.term else [attention.logits]),
        *call.ceiling(),
        *call.tile_map([attention.gain] if attention.gain else []),
    ]
    tasks = call.batch.extent * call.block.extent
    result, *padded = call.results(
        "attention", arguments, types, tasks, [scores.width, output.width]
    )
    maxima, totals = (reindex(each, rows, rows, in_bounds=True) for each in padded)
    return result, maxima, totals


def _corrections(call: _Call, estimate: Factor, summand: Term) -> Node:
    arguments = [Address(0, 0, True), call.rows(estimate), *call.dots(), *call.tile_map([summand])]
    tasks = call.batch.extent * call.block.extent
    (padded,) = call.results("attention_correction", arguments, [call.row_type], tasks, [])
    rows = (*call.attention.batch, call.attention.query)
    return reindex(padded, rows, rows, in_bounds=True)


def _backward(call: _Call, maxima: Node) -> Iterator[tuple[Node, Node]]:
    attention, lanes = call.attention, instruction_set().lanes
    batch, query, key = attention.batch, attention.query, attention.key
    wanted = MIN_TASKS // call.batch.extent if isinstance(call.batch.extent, int) else 1
    possible = min(hint(call.block.extent) // MIN_SPLIT_BLOCKS, MAX_SPLITS)
    split = Axis("split", 1 << max(min(wanted, possible).bit_length() - 1, 0))  # threads divide it

    def axes(each: WeightedSum) -> tuple[Axis, ...]:
        rows = [query] if each.is_over_keys else [split, key]
        return (*batch, *rows, each.width)

    limits = call.rows(Factor(maxima, (*batch, query))) if attention.can_skip else 0
    arguments: list[Word] = [split.extent, limits, *call.dots()]
    tiles, types = list(dict.fromkeys(each.weights for each in attention.gradients)), []
    arguments.append(len(attention.gradients))
    for number, each in enumerate(attention.gradients):
        *extents, width = extents_of(axes(each))
        padded = width if each.is_over_keys else ceildiv(width, lanes) * lanes
        types.append(ArrayType((*extents, padded), FLOAT32))
        arguments += Address(number, 0, True), tiles.index(each.weights), int(each.is_over_keys)
        arguments += call.matrix(each.matrix, key if each.is_over_keys else query, each.width)
    arguments += [*call.tile_map(tiles), *call.ceiling()]
    tasks = call.batch.extent * split.extent
    results = call.results("attention_gradient", arguments, types, tasks, _widths(attention))
    for each, result in zip(attention.gradients, results, strict=True):
        assert each.result is not None
        space = axes(each)
        yield _added_to(each.result, reindex(result, space, space, in_bounds=True), space)


class _Call:
    """Collects the operands of one call, and gives the arguments that describe them."""

    def __init__(self, attention: Attention, layouts: Layouts) -> None:
        self.attention, self.layouts, self.tile = attention, layouts, tile_n(FLOAT32)
        self.kernel = _microkernel(attention)
        self.operands: list[Node] = []
        self.tiles = Buffer(FLOAT32, 3 * BLOCK_KEYS * self.tile)
        # The axes of a generated function, which bear the names of its parameters and loops.
        self.batch = Axis("batch", volume(attention.batch))
        self.block = Axis("block", ceildiv(attention.query.extent, self.tile))
        self.first = Axis("first", attention.key.extent)
        self.row, self.lane = Axis("key", BLOCK_KEYS), Axis("query", self.tile)
        queries = self.block.extent * self.tile
        self.row_type = ArrayType((*extents_of(attention.batch), queries), FLOAT32)
        """Of a number for each query, padded to whole blocks."""

    def address(self, node: Node, start: Index = 0) -> Address:
        self.operands.append(node)
        return Address(len(self.operands) - 1, start)

    def results(
        self,
        function: str,
        arguments: Sequence[Word],
        types: Sequence[ArrayType],
        tasks: Index,
        widths: Sequence[Axis],
    ) -> list[Node]:
        scores = self.batch.extent * self.attention.query.extent * self.attention.key.extent
        first, *extras = types
        work = scores * total(extents_of(widths))
        call = FusedAttention(function, self.kernel, tuple(arguments), tuple(extras), tasks, work)
        node = Node(call, tuple(self.operands), first)
        return [node, *(Node(Projection(n), (node,), type) for n, type in enumerate(extras))]

    def matrix(self, factor: Factor, row: Axis, column: Axis) -> list[Word]:
        """A `matrix_t`, of the deepest view of `factor` that has strides."""
        group, views = self.kernel.k_group, list(views_under(factor, self.kernel.lhs))
        copy = views[0].over([*(a for a in self.attention.batch if a in factor.axes), row, column])
        copy = Factor(stored(copy.node, row_major(copy.node.type)), copy.index)
        for view in (*reversed(views), copy):
            offset = self.layouts.offset(view.node, view.index)
            batch, finer = split_axes(self.attention.batch, [offset])
            if not (form := affine(substitute(offset, finer))):
                continue
            strides, start = form
            columns = strided([column], strides)
            if group > 1:  # the kernel counts pairs
                columns = ((floordiv(column.extent, group), 1),)
                is_even = all(mod(n, group) == 0 for axis, n in strides.items() if axis != column)
                if view is not copy and not (is_even and strides.get(column) == 1):
                    continue
                strides = {axis: floordiv(n, group) for axis, n in strides.items()}
            address = self.address(stored(view.node, self.layouts.order(view.node)), start)
            groups = strided(batch, strides), strided([row], strides), columns
            return [address, *(word for axes in groups for word in (len(axes), *chain(*axes)))]
        raise AssertionError("a copy has strides")

    def dots(self) -> list[Word]:
        """A `dots_t`."""
        words: list[Word] = [len(self.attention.dots)]
        for dot in self.attention.dots:
            words += self.matrix(dot.queries, self.attention.query, dot.width)
            words += self.matrix(dot.keys, self.attention.key, dot.width)
        return words

    def rows(self, factor: Factor) -> Address:
        """Of a copy that has `row_type`."""
        return self.address(self.packed(factor)[0])

    def packed(self, factor: Factor) -> tuple[Node, Index]:
        """A copy that a tile reads in order, [..., block, key, lane], and the offset in that."""
        query, key = self.attention.query, self.attention.key
        own = indices(*factor.node.extents, prefix="own")
        moving = [bool(axes_of(i) & {query, key}) for i in factor.index]
        used = axes_of(*(i for i, moves in zip(factor.index, moving, strict=True) if moves))
        # An axis that no query or key moves along stays as it is, and so a broadcast is not copied.
        kept = {
            axis: i for axis, i, moves in zip(own, factor.index, moving, strict=True) if not moves
        }
        space = [*kept, *(axis for axis in self.attention.batch if axis in used)]
        space += (
            [self.block] * (query in used) + [key] * (key in used) + [self.lane] * (query in used)
        )
        position = {query: coordinates([self.block])[0] * self.tile + self.lane}
        at = [
            axis if axis in kept else substitute(i, position)
            for axis, i in zip(own, factor.index, strict=True)
        ]
        inside = [query.extent - 1 - position[query]] * (query in used)
        copy = reindex(factor.node, space, at, where=inside, in_bounds=True)
        offset = ravel([kept.get(axis, axis) for axis in space], extents_of(space))
        return stored(copy, row_major(copy.type)), offset

    def element(self, tile: int) -> Index:
        return (tile * BLOCK_KEYS + self.row) * self.tile + self.lane

    def ceiling(self) -> list[Word]:
        """The map to the greatest logits of scores within a bound, which starts the second tile."""
        bound = terms.load(self.tiles, BLOCK_KEYS * self.tile)
        return self.tile_map([self.attention.ceiling(bound)] if self.attention.can_skip else [])

    def tile_map(self, values: Sequence[Term]) -> list[Word]:
        """A `tile_map_t` from the tiles of the dot products to those of `values`."""
        if not values:
            return [0, 0]
        attention = self.attention
        batch = unravel(coordinates([self.batch])[0], extents_of(attention.batch))
        axes = dict(zip(attention.batch, batch, strict=True))
        axes[attention.query] = self.block * self.tile + self.lane
        axes[attention.key] = self.first + self.row
        given = {
            x.term: terms.load(self.tiles, self.element(n)) for n, x in enumerate(attention.dots)
        }
        operands: dict[Buffer, Node] = {}
        for term in terms.terms_under(values):
            if term in attention.operands and term not in given:
                node, offset = self.packed(attention.operands[term])
                operands[buffer := Buffer(node.dtype, node.type.size)] = node
                given[term] = terms.load(buffer, substitute(offset, axes))
        by = Substitution(axes, given=given)
        stores = tuple(Store(self.tiles, self.element(n), by.term(x)) for n, x in enumerate(values))
        loops = self.batch, self.block, self.first, self.row, self.lane
        nest = Nest(loops, (), stores, vector=self.lane)
        masks = (x for x in nest.loads if x.buffer in operands and {self.row, self.lane} <= x.axes)
        next_tile = tuple((x.buffer, x.offset + BLOCK_KEYS * self.tile) for x in masks)
        schedule = SimdSchedule(nest, lanes=instruction_set().lanes, row_prefetches=next_tile)
        text, arguments = write_tile_map(schedule, NAME)
        words: list[Word] = [
            KernelSource(text, vector_prelude(schedule.lanes, "cpu/vector_math.h"))
        ]
        words.append(len(arguments))
        for each in arguments:
            if isinstance(each, Shifted):
                words.append(self.address(operands[each.buffer], each.elements))
            else:
                assert isinstance(each, int | Expr)
                words.append(each)
        return words
