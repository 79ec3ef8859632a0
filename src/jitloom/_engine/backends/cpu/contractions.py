"""Which contractions the CPU's routines take, and in what form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jitloom._engine.backends.cpu.gemm import BLOCK_COLUMNS, BLOCK_ROWS, Matrices, Multiply
from jitloom._engine.backends.cpu.routines import by_stride, strided
from jitloom._engine.backends.cpu.small_products import as_depthwise, as_narrow, as_tiles
from jitloom._engine.backends.cpu.winograd import by_winograd
from jitloom._engine.compiler.contraction import Contraction, extent_hint
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.padding import in_memory
from jitloom._engine.compiler.parts import in_parts
from jitloom._engine.compiler.phases import by_phase
from jitloom._engine.ir.expr import Axis, axes_of, product, stride_along
from jitloom._engine.ir.node import ArrayType, Node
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
    if _is_few(contraction.rows) or _is_few(contraction.depth + taps):
        return None
    if _is_few(contraction.columns):
        return by_phase(contraction, as_depthwise) if contraction.windows else None
    if contraction.windows:
        return by_phase(contraction, partial(_contract, layouts=layouts))
    return _contract(contraction, layouts)


def _is_few(axes: Sequence[Axis]) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < LEAST_EXTENT


def _contract(contraction: Contraction, layouts: Layouts) -> Node:
    dtype = contraction.dtype
    left, right = contraction.left.cast(dtype), contraction.right.cast(dtype)
    contraction = replace(contraction, left=left, right=right)
    for special in (by_winograd, as_narrow):
        if (result := special(contraction, layouts)) is not None:
            return result
    if not _is_better_transposed(contraction, layouts):
        return _in_enough_blocks(contraction, layouts)
    swapped = contraction.transposed()
    result = _in_enough_blocks(swapped, layouts)
    return reindex(result, contraction.result_axes, swapped.result_axes, in_bounds=True)


def _is_better_transposed(contraction: Contraction, layouts: Layouts) -> bool:
    left, right = contraction.left, contraction.right
    if left.slides:
        # A convolution's weight gradient then has its filters first, as the weight does.
        offset = layouts.offset(left.node, left.index)
        channels = [axis for axis in contraction.rows if stride_along(offset, axis) == 1]
        sliding = axes_of(*(index for index in left.index if len(axes_of(index)) > 1))
        return sliding.isdisjoint(channels) and extent_hint(channels) >= FEW_ROWS
    # With few rows and much depth, packing the right factor costs more than transposing the result.
    rows = product(axis.extent for axis in contraction.rows)
    is_deep = extent_hint(contraction.depth) >= 32 * FEW_ROWS
    if not isinstance(rows, int) or rows > (FEW_ROWS if is_deep else FEW_ROWS // 2):
        return False
    offset = layouts.offset(right.node, right.index)
    reads_along_depth = any(stride_along(offset, axis) == 1 for axis in contraction.depth)
    return reads_along_depth and extent_hint(contraction.columns) >= 16 * FEW_ROWS


def _in_enough_blocks(contraction: Contraction, layouts: Layouts) -> Node:
    batch, rows, columns, depth = contraction.hints
    blocks = batch * -(-rows // BLOCK_ROWS) * -(-columns // BLOCK_COLUMNS)
    most = min(LEAST_BLOCKS // blocks, depth // LEAST_PART_DEPTH)
    return in_parts(contraction, most, layouts, partial(_multiplied, layouts=layouts))


def _multiplied(contraction: Contraction, layouts: Layouts) -> Node:
    if (result := as_tiles(contraction, layouts)) is not None:
        return result
    left, right = in_memory(contraction.left, layouts), in_memory(contraction.right, layouts)
    left_strides, left_start = layouts.strides(left.node, left.index)
    right_strides, right_start = layouts.strides(right.node, right.index)
    batch, rows, depth = (
        by_stride(axes, left_strides)
        for axes in (contraction.batch, contraction.rows, contraction.depth)
    )
    columns = by_stride(contraction.columns, right_strides)
    lefts = Matrices(*(strided(each, left_strides) for each in (batch, rows, depth)))
    rights = Matrices(*(strided(each, right_strides) for each in (batch, columns, depth)))
    axes = batch + rows + columns
    type = ArrayType([axis.extent for axis in axes], left.node.dtype)
    result = Node(Multiply(lefts, rights, (left_start, right_start)), (left.node, right.node), type)
    return reindex(result, contraction.result_axes, axes, in_bounds=True)
