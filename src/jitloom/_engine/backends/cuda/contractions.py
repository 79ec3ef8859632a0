"""Which contractions the GPU's libraries take, and matrix products in the form cuBLAS wants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitloom._engine.backends.cuda.convolutions import as_convolution
from jitloom._engine.backends.cuda.cublas import Matrix, MatrixProduct
from jitloom._engine.backends.cuda.steps import fits_int32
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.parts import in_parts
from jitloom._engine.compiler.phases import by_phase
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, Index, affine, hint, product
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.ranges import is_nonnegative
from jitloom._engine.ir.reindex import reindex

Axes = Sequence[Axis]

TILE = 128
LEAST_TILES = 256
LEAST_PART_DEPTH = 1024
LEAST_PARTS = 32
"""A very long sum into a few tiles is cut into parts, which fill the GPU as a batch."""


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    """A product in which one factor is read only once is left to a nest, which can fuse."""
    taps = tuple(window.tap for window in contraction.windows)
    groups = contraction.rows, contraction.columns, contraction.depth + taps
    sizes = map(_size, (contraction.batch, *groups))
    if min(map(extent_hint, groups)) < 2 or not fits_int32(*sizes):
        return None
    left, right, dtype = contraction.left, contraction.right, contraction.dtype
    if left.node.dtype is not right.node.dtype:
        contraction = replace(contraction, left=left.cast(dtype), right=right.cast(dtype))
    if left.slides or contraction.windows:
        result = as_convolution(contraction)
        if result is not None:
            return result
    if contraction.windows:
        whole = replace(contraction, rounded_to=None)
        return by_phase(whole, lambda phase: _as_product(phase, layouts))
    batch, rows, columns, depth = contraction.hints
    tiles = batch * -(-rows // TILE) * -(-columns // TILE)
    most = min(LEAST_TILES // tiles, depth // LEAST_PART_DEPTH)
    if left.slides or most < LEAST_PARTS:
        return _as_product(contraction, layouts)
    return in_parts(contraction, most, layouts, lambda part: _as_product(part, layouts))


def _size(axes: Axes) -> Index:
    return product(axis.extent for axis in axes)


def _strides(factor: Factor, layouts: Layouts) -> tuple[dict[Axis, Index], Index]:
    form = affine(layouts.offset(factor.node, factor.index))
    assert form is not None
    return form


def _as_product(contraction: Contraction, layouts: Layouts) -> Node:
    left, right = contraction.left, contraction.right

    def as_laid_out(axes: Axes, factor: Factor) -> list[Axis]:
        strides = _strides(factor, layouts)[0]
        return sorted((a for a in axes if a.extent != 1), key=lambda a: -hint(strides.get(a, 0)))

    larger = max(left, right, key=lambda factor: extent_hint(factor.axes))
    batch, depth = (as_laid_out(axes, larger) for axes in (contraction.batch, contraction.depth))
    rows, columns = as_laid_out(contraction.rows, left), as_laid_out(contraction.columns, right)
    left_node, left_matrix = _as_matrix(left, batch, rows, depth, layouts)
    right_node, right_matrix = _as_matrix(right, batch, columns, depth, layouts)

    given = left_node.dtype
    wanted = given if contraction.rounded_to is given else contraction.dtype
    tf32 = SETTINGS.allow_tf32 and given is FLOAT32
    extents = _size(batch), _size(rows), _size(columns), _size(depth)
    routine = MatrixProduct(*extents, left_matrix, right_matrix, given, wanted, tf32)
    axes = batch + rows + columns
    result = Node(routine, (left_node, right_node), ArrayType([a.extent for a in axes], wanted))
    return reindex(result, contraction.result_axes, axes, in_bounds=True).cast(contraction.dtype)


def _as_matrix(
    factor: Factor, batch: Axes, free: Axes, depth: Axes, layouts: Layouts
) -> tuple[Node, Matrix]:
    """The factor where it lies, if cuBLAS can read it there, and else a copy."""
    strides, start = _strides(factor, layouts)
    by_batch, by_free, by_depth = (_one_stride(axes, strides) for axes in (batch, free, depth))
    if not factor.mask and by_batch is not None and is_nonnegative(by_batch):
        node = stored(factor.node, layouts.order(factor.node))
        for unit, pitch, extent, is_depth in (
            (by_depth, by_free, _size(depth), True),
            (by_free, by_depth, _size(free), False),
        ):
            if unit == 1 and pitch and is_nonnegative(pitch - extent) and fits_int32(pitch):
                return node, Matrix(start, by_batch, pitch, is_depth)

    def finest(axes: Axes) -> float:
        return min((abs(hint(strides.get(axis, 0))) for axis in axes), default=float("inf"))

    is_depth = finest(depth) <= finest(free)
    slow, fast = (free, depth) if is_depth else (depth, free)
    view = factor.over([*batch, *slow, *fast]).node
    matrix = Matrix(0, _size(slow) * _size(fast), _size(fast), is_depth)
    return stored(view, range(view.ndim)), matrix


def _one_stride(axes: Axes, strides: dict[Axis, Index]) -> Index | None:
    """The stride of `axes` taken as one axis, if they run on in memory."""
    steps = [strides.get(axis, 0) for axis in axes]
    pairs = zip(steps, steps[1:], axes[1:], strict=False)
    if any(outer != inner * axis.extent for outer, inner, axis in pairs):
        return None
    return steps[-1] if steps else 0
