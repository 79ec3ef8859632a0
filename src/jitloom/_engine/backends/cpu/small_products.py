"""The contractions that run faster as loop nests than on `Multiply`, and their form as such."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.routines import by_stride
from jitloom._engine.compiler.contraction import Contraction, Factor
from jitloom._engine.compiler.invert import LONGEST_UNROLLED, Reduce
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.padding import in_memory
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, hint, product
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reindex

MANY_ROWS = 1024
SMALL_FACTOR = 6144
"""In elements: what stays in the first-level cache."""
LEAST_NARROW_SIZE = 1 << 16
"""Of the left factor. With less, the wasted tiles cost less than compiling a nest."""


def as_depthwise(contraction: Contraction) -> Node:
    """Its vectors run along the groups, and its only masks are those of its loads."""
    left, right = (each.cast(contraction.dtype) for each in (contraction.left, contraction.right))
    right = right.stored_with_last(contraction.batch, row_major(right.node.type))
    return _sum_of_products(left, right, contraction.result_axes, contraction.depth)


def as_narrow(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If its columns would leave most of a tile empty, and vectors can run some other way."""
    lanes, columns = instruction_set().lanes, product(a.extent for a in contraction.columns)
    is_large = hint(contraction.left.node.type.size) >= LEAST_NARROW_SIZE
    if not (is_large and isinstance(columns, int) and columns <= lanes):
        return None
    left, right = in_memory(contraction.left, layouts), in_memory(contraction.right, layouts)
    batch, rows, _, depth = contraction.hints
    innermost = hint(left.node.extents[layouts.order(left.node)[-1]])
    is_filter_gradient = columns == lanes and batch > 1 and depth > rows
    if is_filter_gradient or (2 * columns <= lanes and innermost >= 4 * lanes):
        return _sum_of_products(left, right, contraction.result_axes, contraction.depth)
    return None


def as_tiles(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If many rows meet a right factor so small that `Multiply` would spend its time between
    tiles. A nest has its sizes compiled in, and runs its epilogue in registers."""
    if not _has_small_right_factor(contraction):
        return None
    left = in_memory(contraction.left, layouts)
    strides, _ = layouts.strides(left.node, left.index)
    depth = by_stride(contraction.depth, strides)
    if strides[depth[-1]] != 1:
        return None
    columns = [axis for axis in contraction.columns if axis.extent != 1]
    right = contraction.right.over([*contraction.batch, *depth, *columns])
    right = replace(right, node=stored(right.node, row_major(right.node.type)))
    axes = by_stride(contraction.batch + contraction.rows, strides) + columns
    result = _sum_of_products(left, right, axes, depth)
    result = stored(result, row_major(result.type))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _has_small_right_factor(contraction: Contraction) -> bool:
    groups = contraction.rows, contraction.columns, contraction.depth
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
