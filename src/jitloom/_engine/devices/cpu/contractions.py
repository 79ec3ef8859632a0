"""Which contractions the CPU's routines take, and in what form."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from jitloom._engine.compiler.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.invert import Reduce
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.phases import by_phase
from jitloom._engine.devices.cpu.gemm import BLOCK_COLUMNS, BLOCK_ROWS, Matrices, Multiply, Pack
from jitloom._engine.devices.cpu.routines import by_stride, strided
from jitloom._engine.devices.cpu.winograd import by_winograd
from jitloom._engine.ir.algebra import bounds_mask, coordinates, indices
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, hint, product, stride_along
from jitloom._engine.ir.node import ArrayType, Node, Parameter, stored
from jitloom._engine.ir.ranges import bounds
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
    for axes in (contraction.rows, contraction.columns, contraction.depth + taps):
        if all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < LEAST_EXTENT:
            return None
    if contraction.windows:
        return by_phase(contraction, partial(_contract, layouts=layouts))
    if _is_better_transposed(contraction, layouts):
        swapped = contraction.transposed()
        at = coordinates(swapped.result_axes)
        return reindex(_contract(swapped, layouts), contraction.result_axes, at, in_bounds=True)
    return _contract(contraction, layouts)


def _is_better_transposed(contraction: Contraction, layouts: Layouts) -> bool:
    """With few rows, packing the right factor costs more than the product does."""
    left, right = contraction.left, contraction.right
    rows = product(axis.extent for axis in contraction.rows)
    if left.slides or not isinstance(rows, int) or rows > FEW_ROWS:
        return False
    offset = layouts.offset(right.node, right.index)
    reads_along_depth = any(stride_along(offset, axis) == 1 for axis in contraction.depth)
    return reads_along_depth and extent_hint(contraction.columns) >= 16 * FEW_ROWS


def _contract(contraction: Contraction, layouts: Layouts) -> Node:
    dtype = contraction.dtype
    left, right = contraction.left.cast(dtype), contraction.right.cast(dtype)
    contraction = replace(contraction, left=left, right=right)
    result = by_winograd(contraction, layouts)
    return _multiplied(contraction, layouts) if result is None else result


def _multiplied(contraction: Contraction, layouts: Layouts) -> Node:
    left, left_strides, left_start = _in_memory(contraction.left, layouts)
    right, right_strides, right_start = _in_memory(contraction.right, layouts)
    batch, rows, depth = (
        by_stride(axes, left_strides)
        for axes in (contraction.batch, contraction.rows, contraction.depth)
    )
    columns = by_stride(contraction.columns, right_strides)
    parts = _parts(contraction, depth)
    if parts is not None:
        whole, (outer, inner) = depth[0], parts
        batch, depth = [outer, *batch], [inner, *depth[1:]]
        for strides in (left_strides, right_strides):
            strides |= {outer: strides[whole] * inner.extent, inner: strides[whole]}

    lefts, rights = (
        Matrices(start, *(strided(by, strides) for by in (batch, free, _unless_unit(depth))))
        for start, free, strides in (
            (left_start, rows, left_strides),
            (right_start, columns, right_strides),
        )
    )
    is_packed = _is_worth_packing(contraction)
    if is_packed:
        pack = Pack(rights)
        right = Node(pack, (right,), ArrayType([pack.size(right.dtype)], right.dtype))
    axes = batch + rows + columns
    type = ArrayType([axis.extent for axis in axes], left.dtype)
    result = Node(Multiply(lefts, rights, is_packed), (left, right), type)
    if parts is None:
        return reindex(result, contraction.result_axes, axes, in_bounds=True)
    space = (*contraction.result_axes, parts[0])
    shares = reindex(result, space, axes, in_bounds=True)
    return Node(Reduce("add", 1), (shares,), ArrayType(shares.extents[:-1], left.dtype))


def _unless_unit(axes: list[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent != 1]


def _is_worth_packing(contraction: Contraction) -> bool:
    """Beforehand, rather than block by block: for many rows, or for a weight, whose packed form
    may serve other products and later runs."""
    right = contraction.right.node
    is_weight = isinstance(right.primitive, Parameter) and not contraction.batch
    return is_weight or extent_hint(contraction.rows) > 3 * BLOCK_ROWS


def _parts(contraction: Contraction, depth: list[Axis]) -> tuple[Axis, Axis] | None:
    """For a small result of a long sum, the outermost depth axis as parts and places in a part."""
    rows, columns = extent_hint(contraction.rows), extent_hint(contraction.columns)
    blocks = extent_hint(contraction.batch) * -(-rows // BLOCK_ROWS) * -(-columns // BLOCK_COLUMNS)
    most = min(LEAST_BLOCKS // blocks, extent_hint(depth) // LEAST_PART_DEPTH)
    if most < 2:
        return None
    extent = depth[0].extent
    if isinstance(extent, int):
        count: Index = next(n for n in range(most, 0, -1) if extent % n == 0)
        return None if count == 1 else (Axis("parts", count), Axis("part", extent // count))  # type: ignore[operator]
    is_long = extent_hint(depth[1:]) >= LEAST_PART_DEPTH and hint(extent) <= 4 * LEAST_BLOCKS
    return (Axis("parts", extent), Axis("part", 1)) if is_long else None


def _in_memory(factor: Factor, layouts: Layouts) -> tuple[Node, dict[Axis, Index], Index]:
    """A stored node that `factor` can be read from with no mask, its strides, and its start."""
    node, index = factor.node, factor.index
    order = None
    if factor.mask:
        node, index = _padded(factor)
        # A copy is made anyway, so put the channels last: a run of taps is then a run of memory.
        order = layouts.order(node)
        channels = [n for n in order if len(axes_of(index[n])) == 1 and not _is_padded(factor, n)]
        order = tuple(sorted(order, key=lambda n: n in channels[-1:]))
    node = stored(node, layouts.order(node) if order is None else order)
    form = affine(layouts.offset(node, index))
    assert form is not None
    return node, dict(form[0]), form[1]


def _is_padded(factor: Factor, number: int) -> bool:
    edges = bounds_mask([factor.index[number]], [factor.node.extents[number]])
    return not set(edges).isdisjoint(factor.mask)


def _padded(factor: Factor) -> tuple[Node, tuple[Index, ...]]:
    """A copy that reaches as far as the index does, and the index into it."""
    ranges = []
    for number, (index, extent) in enumerate(zip(factor.index, factor.node.extents, strict=True)):
        low, high = bounds(index) if _is_padded(factor, number) else (0, extent - 1)
        assert low is not None
        assert high is not None
        ranges.append((low, high - low + 1))
    space = indices(*(extent for _, extent in ranges))
    at = [axis + low for axis, (low, _) in zip(coordinates(space), ranges, strict=True)]
    shifted = tuple([i - low for i, (low, _) in zip(factor.index, ranges, strict=True)])
    return reindex(factor.node, space, at), shifted
