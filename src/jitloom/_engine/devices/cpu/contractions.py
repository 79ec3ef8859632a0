"""Which contractions the CPU's routines take, and in what form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jitloom._engine.compiler.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.invert import LONGEST_UNROLLED, Reduce
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.padding import is_padded, padded
from jitloom._engine.compiler.parts import in_parts
from jitloom._engine.compiler.phases import by_phase
from jitloom._engine.devices.cpu.gemm import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    Matrices,
    Multiply,
)
from jitloom._engine.devices.cpu.host import instruction_set
from jitloom._engine.devices.cpu.routines import by_stride, strided
from jitloom._engine.devices.cpu.winograd import by_winograd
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
MANY_ROWS = 1024
SMALL_FACTOR = 6144
"""In elements: what stays in the first-level cache."""


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    taps = tuple(window.tap for window in contraction.windows)
    if _is_few(contraction.rows) or _is_few(contraction.depth + taps):
        return None
    if _is_few(contraction.columns):
        return by_phase(contraction, _summed_plainly) if contraction.windows else None
    if contraction.windows:
        return by_phase(contraction, partial(_contract, layouts=layouts))
    return _contract(contraction, layouts)


def _is_few(axes: Sequence[Axis]) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < LEAST_EXTENT


def _summed_plainly(contraction: Contraction) -> Node:
    """As a loop nest, whose only masks are those of its loads."""
    left, right = (each.cast(contraction.dtype) for each in (contraction.left, contraction.right))
    return _sum_of_products(left, right, contraction.result_axes, contraction.depth)


def _sum_of_products(
    left: Factor, right: Factor, axes: Sequence[Axis], depth: Sequence[Axis]
) -> Node:
    products = left.over([*axes, *depth]).node * right.over([*axes, *depth]).node
    type = ArrayType([axis.extent for axis in axes], products.dtype)
    return Node(Reduce("add", len(depth)), (products,), type)


def _contract(contraction: Contraction, layouts: Layouts) -> Node:
    dtype = contraction.dtype
    left, right = contraction.left.cast(dtype), contraction.right.cast(dtype)
    contraction = replace(contraction, left=left, right=right)
    result = by_winograd(contraction, layouts)
    if result is not None:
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
    # With few rows, packing the right factor costs more than the product does.
    rows = product(axis.extent for axis in contraction.rows)
    if not isinstance(rows, int) or rows > FEW_ROWS:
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
    left, right = _in_memory(contraction.left, layouts), _in_memory(contraction.right, layouts)
    left_strides, left_start = layouts.strides(left.node, left.index)
    right_strides, right_start = layouts.strides(right.node, right.index)
    batch, rows, depth = (
        by_stride(axes, left_strides)
        for axes in (contraction.batch, contraction.rows, contraction.depth)
    )
    columns = by_stride(contraction.columns, right_strides)
    axes = batch + rows + columns
    if _suits_a_nest(contraction) and depth and left_strides[depth[-1]] == 1:
        result = _as_nest(left, right, axes, depth, batch + depth + columns)
    else:
        lefts = Matrices(*(strided(each, left_strides) for each in (batch, rows, depth)))
        rights = Matrices(*(strided(each, right_strides) for each in (batch, columns, depth)))
        routine = Multiply(lefts, rights, (left_start, right_start))
        type = ArrayType([axis.extent for axis in axes], left.node.dtype)
        result = Node(routine, (left.node, right.node), type)
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _suits_a_nest(contraction: Contraction) -> bool:
    """Whether many rows meet a right factor so small that `Multiply` would spend its time between
    tiles. A nest has its sizes compiled in, and its epilogue in registers."""
    groups = contraction.rows, contraction.columns, contraction.depth
    rows, columns, depth = (product(axis.extent for axis in axes) for axes in groups)
    if not (isinstance(rows, int) and isinstance(columns, int) and isinstance(depth, int)):
        return False
    fills_vectors = contraction.dtype is FLOAT32 and columns % instruction_set().lanes == 0
    is_small = LONGEST_UNROLLED < depth <= SMALL_FACTOR // max(columns, 16)
    return fills_vectors and is_small and rows >= MANY_ROWS


def _as_nest(
    left: Factor, right: Factor, axes: list[Axis], depth: list[Axis], packing: list[Axis]
) -> Node:
    """The result over `axes`, from a copy of the right factor that is laid out by `packing`."""
    right = right.over(packing)
    right = replace(right, node=stored(right.node, row_major(right.node.type)))
    result = _sum_of_products(left, right, axes, depth)
    return stored(result, row_major(result.type))


def _in_memory(factor: Factor, layouts: Layouts) -> Factor:
    """The same values, from a stored node and with no mask."""
    if not factor.mask:
        return factor.stored_with_last((), layouts.order(factor.node))
    # A copy is made anyway, so put the channels last: a run of taps is then a run of memory.
    copy = padded(factor)
    order = layouts.order(copy.node)
    walked = [extent_hint(axes_of(index)) for index in copy.index]
    plain = [
        n for n in order if walked[n] <= hint(copy.node.extents[n]) and not is_padded(factor, n)
    ]
    return copy.stored_with_last(axes_of(*(copy.index[n] for n in plain[-1:])), order)
