"""Which contractions the CPU's routines take, and in what form.

The contractions that run faster as loop nests than on `Multiply`, and their form as such.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jitloom._engine.backends.cpu.gemm import BLOCK_COLUMNS, BLOCK_ROWS, Gemm, Matrices
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import by_stride, strided
from jitloom._engine.backends.cpu.winograd import by_winograd
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.decompose import polyphase, split_k
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.padding import in_memory
from jitloom._engine.compiler.graph_passes.scatter_to_gather import LONGEST_UNROLLED, Reduce
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, axes_of, hint, product, stride_along
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reindex

FEW_ROWS = 16
LEAST_EXTENT = 3
"""With fewer rows, columns or steps of depth there is too little reuse to pay for packing."""
LEAST_BLOCKS = 16
"""A result of fewer blocks may leave threads idle. It is no function of their number, or the
sums would be."""
LEAST_PART_DEPTH = 1024


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    taps = tuple(window.tap for window in contraction.windows)
    if _is_few(contraction.m) or _is_few(contraction.k + taps):
        return None
    if _is_few(contraction.n):
        return polyphase(contraction, as_depthwise) if contraction.windows else None
    if contraction.windows:
        return polyphase(contraction, partial(_contract, layouts=layouts))
    return _contract(contraction, layouts)


def _is_few(axes: Sequence[Axis]) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < LEAST_EXTENT


def _contract(contraction: Contraction, layouts: Layouts) -> Node:
    dtype = contraction.dtype
    left, right = contraction.lhs.cast(dtype), contraction.rhs.cast(dtype)
    contraction = replace(contraction, lhs=left, rhs=right)
    for special in (by_winograd, as_narrow):
        if (result := special(contraction, layouts)) is not None:
            return result
    if not _is_better_transposed(contraction, layouts):
        return _in_enough_blocks(contraction, layouts)
    swapped = contraction.transposed()
    result = _in_enough_blocks(swapped, layouts)
    return reindex(result, contraction.result_axes, swapped.result_axes, in_bounds=True)


def _is_better_transposed(contraction: Contraction, layouts: Layouts) -> bool:
    left, right = contraction.lhs, contraction.rhs
    if left.is_windowed:
        # A convolution's weight gradient then has its filters first, as the weight does.
        offset = layouts.offset(left.node, left.index)
        channels = [axis for axis in contraction.m if stride_along(offset, axis) == 1]
        sliding = axes_of(*(index for index in left.index if len(axes_of(index)) > 1))
        return sliding.isdisjoint(channels) and extent_hint(channels) >= FEW_ROWS
    # With few rows and much depth, packing the right factor costs more than transposing the result.
    rows = product(axis.extent for axis in contraction.m)
    is_deep = extent_hint(contraction.k) >= 32 * FEW_ROWS
    if not isinstance(rows, int) or rows > (FEW_ROWS if is_deep else FEW_ROWS // 2):
        return False
    offset = layouts.offset(right.node, right.index)
    reads_along_depth = any(stride_along(offset, axis) == 1 for axis in contraction.k)
    return reads_along_depth and extent_hint(contraction.n) >= 16 * FEW_ROWS


def _in_enough_blocks(contraction: Contraction, layouts: Layouts) -> Node:
    batch, rows, columns, depth = contraction.hints
    blocks = batch * -(-rows // BLOCK_ROWS) * -(-columns // BLOCK_COLUMNS)
    most = min(LEAST_BLOCKS // blocks, depth // LEAST_PART_DEPTH)
    return split_k(contraction, most, layouts, partial(_multiplied, layouts=layouts))


def _multiplied(contraction: Contraction, layouts: Layouts) -> Node:
    if (result := as_tiles(contraction, layouts)) is not None:
        return result
    left, right = in_memory(contraction.lhs, layouts), in_memory(contraction.rhs, layouts)
    left_strides, left_start = layouts.strides(left.node, left.index)
    right_strides, right_start = layouts.strides(right.node, right.index)
    batch, rows, depth = (
        by_stride(axes, left_strides) for axes in (contraction.batch, contraction.m, contraction.k)
    )
    columns = by_stride(contraction.n, right_strides)
    lefts = Matrices(*(strided(each, left_strides) for each in (batch, rows, depth)))
    rights = Matrices(*(strided(each, right_strides) for each in (batch, columns, depth)))
    axes = batch + rows + columns
    type = ArrayType([axis.extent for axis in axes], left.node.dtype)
    result = Node(Gemm(lefts, rights, (left_start, right_start)), (left.node, right.node), type)
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


MANY_ROWS = 1024
SMALL_FACTOR = 6144
"""In elements: what stays in the first-level cache."""
LEAST_NARROW_SIZE = 1 << 16
"""Of the left factor. With less, the wasted tiles cost less than compiling a nest."""


def as_depthwise(contraction: Contraction) -> Node:
    """Its vectors run along the groups, and its only masks are those of its loads."""
    left, right = (each.cast(contraction.dtype) for each in (contraction.lhs, contraction.rhs))
    right = right.stored_with_last(contraction.batch, row_major(right.node.type))
    return _sum_of_products(left, right, contraction.result_axes, contraction.k)


def as_narrow(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If its columns would leave most of a tile empty, and vectors can run some other way."""
    lanes, columns = instruction_set().lanes, product(a.extent for a in contraction.n)
    is_large = hint(contraction.lhs.node.type.size) >= LEAST_NARROW_SIZE
    if not (is_large and isinstance(columns, int) and columns <= lanes):
        return None
    left, right = in_memory(contraction.lhs, layouts), in_memory(contraction.rhs, layouts)
    batch, rows, _, depth = contraction.hints
    innermost = hint(left.node.extents[layouts.order(left.node)[-1]])
    is_filter_gradient = columns == lanes and batch > 1 and depth > rows
    if is_filter_gradient or (2 * columns <= lanes and innermost >= 4 * lanes):
        return _sum_of_products(left, right, contraction.result_axes, contraction.k)
    return None


def as_tiles(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If many rows meet a right factor so small that `Multiply` would spend its time between
    tiles. A nest has its sizes compiled in, and runs its epilogue in registers."""
    if not _has_small_right_factor(contraction):
        return None
    left = in_memory(contraction.lhs, layouts)
    strides, _ = layouts.strides(left.node, left.index)
    depth = by_stride(contraction.k, strides)
    if strides[depth[-1]] != 1:
        return None
    columns = [axis for axis in contraction.n if axis.extent != 1]
    right = contraction.rhs.over([*contraction.batch, *depth, *columns])
    right = replace(right, node=stored(right.node, row_major(right.node.type)))
    axes = by_stride(contraction.batch + contraction.m, strides) + columns
    result = _sum_of_products(left, right, axes, depth)
    result = stored(result, row_major(result.type))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _has_small_right_factor(contraction: Contraction) -> bool:
    groups = contraction.m, contraction.n, contraction.k
    rows, columns, depth = (product(axis.extent for axis in axes) for axes in groups)
    if not (isinstance(rows, int) and isinstance(columns, int) and isinstance(depth, int)):
        return False
    fills_vectors = contraction.dtype is FLOAT32 and columns % instruction_set().lanes == 0
    is_small = LONGEST_UNROLLED < depth <= SMALL_FACTOR // max(columns, 16)
    return fills_vectors and is_small and rows >= MANY_ROWS


def _sum_of_products(
    left: Factor, right: Factor, axes: Sequence[Axis], depth: Sequence[Axis]
) -> Node:
    products = left.over([*axes, *depth]).node * right.over([*axes, *depth]).node
    type = ArrayType([axis.extent for axis in axes], products.dtype)
    return Node(Reduce("add", len(depth)), (products,), type)
