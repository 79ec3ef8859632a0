"""The library calls of matvec.h, and the pass that finds them: attention for a few queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from jitloom._engine.backends.cpu.attention import MIN_QUERIES, float_tiles_source
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import CpuLibraryCall, Launch, Strided, size_of, strided
from jitloom._engine.compiler.codegen.writer import STORAGE, Shifted, decoded, short_name
from jitloom._engine.compiler.graph_passes.attention import views_under
from jitloom._engine.compiler.graph_passes.contraction import Factor
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.simplify import plain_sum
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import coordinates, split_axes, substitute
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.elementwise import MUL
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, extents_of, hint, volume
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import IndexMap, ReindexReduce, index_map

MIN_FIXED_ROWS, MAX_WIDTH = 128, 512
MIN_TASKS, MAX_SPLITS = 16, 4
WORK_PER_ELEMENT = 8
"""A decoder's weights have pushed its cache out to main memory."""


@dataclass(frozen=True)
class BatchedMatvec(CpuLibraryCall):
    function: str
    batch: Strided
    group: int
    rows: Index
    width: int
    pitch: Index
    start: Index
    splits: int

    @property
    def operations(self) -> Index:
        return 2 * self.group * size_of(self.batch) * self.rows * self.width

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        (vectors, matrices), count = reads, size_of(self.batch)
        arguments = (
            *(result, vectors, Shifted(matrices, self.start)),
            *(self.group, self.rows, self.width, self.pitch, self.splits),
            *(len(self.batch), *chain(*self.batch)),
        )
        work = WORK_PER_ELEMENT * count * self.rows * self.width
        bits = short_name(STORAGE.get(matrices.dtype, matrices.dtype))
        macros = {
            "stored_t": f"{bits}_t",
            "load_stored(p)": decoded(f"load_{bits}(p)", matrices.dtype),
        }
        source = float_tiles_source("matvec.h", self.function, **macros)
        return Launch(source, arguments, count * self.splits, work)


def batch_matvecs(graph: Graph) -> Graph:
    """A nest would read a matrix again for each head that shares it, and a GEMM would pack it."""
    if not any(_sums_products(node) for node in graph.nodes):
        return graph
    layouts = Layouts(graph.inputs)
    replacements = {}
    for node in graph.nodes:
        if map := _sums_products(node):
            first, second = node.args[0].args
            pairs = ((x, m) for x, y in ((first, second), (second, first)) for m in _views(y, map))
            found = (_claimed(x, matrix, map, layouts) for x, matrix in pairs)
            if (result := next((each for each in found if each is not None), None)) is not None:
                replacements[node] = result
    return graph.replaced(replacements) if replacements else graph


def _sums_products(node: Node) -> IndexMap | None:
    map = plain_sum(node)
    is_product = map and node.dtype is FLOAT32 and node.args[0].primitive is MUL and not map.mask
    return map if is_product and map and sum(n != 1 for n in map.space) >= 3 else None


def _views(node: Node, map: IndexMap) -> Iterator[Factor]:
    """Deepest first. Storing a broadcast would give each row of a linear layer its own weight."""
    views = list(views_under(Factor(node, coordinates(map.axes))))
    size = hint(views[-1].node.type.size)
    narrowest = (view for view in reversed(views) if view.node.dtype is views[-1].node.dtype)
    return (view for view in narrowest if hint(view.node.type.size) <= size)


def _claimed(other: Node, matrix: Factor, map: IndexMap, layouts: Layouts) -> Node | None:
    vectors = next(_views(other, map))
    axes, finer = split_axes(map.axes, matrix.index)
    matrix, vectors = matrix.substituted(finer), vectors.substituted(finer)
    index = [substitute(i, finer) for i in map.index]
    live, kept = [axis for axis in axes if axis.extent != 1], axes_of(*index)
    summed = [axis for axis in live if axis not in kept]
    own = [axis for axis in live if axis not in vectors.axes]
    group = [axis for axis in live if axis not in matrix.axes]
    batch = [axis for axis in live if axis not in (*summed, *own, *group)]
    is_few = isinstance(count := volume(group), int) and count < MIN_QUERIES
    if not (batch and is_few and len(summed) == len(own) == 1) or summed[0] in (*own, *group):
        return None
    if own[0] in group or not (form := affine(layouts.offset(matrix.node, matrix.index))):
        return None
    strides, start = form
    are_dots = strides.get(summed[0]) == 1
    (row,), (column,) = (own, summed) if are_dots else (summed, own)
    width, batches = column.extent, volume(batch)
    is_tall = not isinstance(row.extent, int) or row.extent >= MIN_FIXED_ROWS
    if not (is_tall and strides.get(column) == 1 and isinstance(width, int)):
        return None
    if width % instruction_set().lanes or width > MAX_WIDTH:
        return None

    splits = 1 if isinstance(batches, int) and batches >= MIN_TASKS else MAX_SPLITS
    call = BatchedMatvec(
        "row_dots" if are_dots else "row_sums",
        strided(batch, strides),
        hint(count),
        row.extent,
        width,
        strides.get(row, 0),
        start,
        splits,
    )
    dense = vectors.over([*batch, *group, *summed]).node.cast(FLOAT32)
    operands = stored(dense, row_major(dense.type)), stored(matrix.node, layouts.order(matrix.node))
    space = [*([] if are_dots else [Axis("split", splits)]), *batch, *group, *own]
    result = Node(call, operands, ArrayType(extents_of(space), FLOAT32))
    placed = index_map(space, map.target, index, in_bounds=True)
    return Node(ReindexReduce("add", placed), (result,), ArrayType(map.target, FLOAT32))
