"""How the CPU lowers a contraction: to Winograd's method, to a GEMM, or to a loop nest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jitloom._engine.backends.cpu.gemm import BLOCK_M, BLOCK_N, Gemm, Matrices
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import TILE_M, by_stride, strided, tile_n
from jitloom._engine.backends.cpu.microkernels import MicroKernel, select_microkernel
from jitloom._engine.backends.cpu.prepack import MIN_REPLACED_BYTES
from jitloom._engine.backends.cpu.winograd import as_winograd
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.rewrites import in_memory, polyphase, split_k
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import mask_of
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, axes_of, extents_of, hint, stride_along, volume
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import Reduce, reindex
from jitloom._engine.ir.sizes import as_size

SMALL_M, LARGE_M = 16, 1024
MIN_EXTENT = 3
"""With a smaller M, N or K there is too little reuse to pay for packing."""
MAX_TINY_EXTENT = 16
MIN_BLOCKS = 16
"""A result of fewer blocks may leave threads idle, so it gets split-K."""
MIN_SPLIT_K = 1024
L1_ELEMENTS = 6144
MAX_NARROW_K = 1024
MIN_NARROW_SIZE = 1 << 16
"""Of the lhs. With less, the wasted tiles cost less than compiling a nest."""


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    if not (contraction.n or contraction.windows or contraction.lhs.is_windowed):
        # A vector times a matrix arrives with the matrix as its lhs.
        swapped = replace(contraction.transposed(), is_transposed=False)
        contraction = swapped if _stays_packed(swapped) else contraction
    taps = tuple(window.tap for window in contraction.windows)
    has_few_rows = _is_tiny(contraction.m) and not _stays_packed(contraction)
    if has_few_rows or _is_tiny(contraction.k + taps):
        return None
    if _is_tiny(contraction.n):
        return polyphase(contraction, _as_depthwise) if contraction.windows else None
    if contraction.windows:
        return polyphase(contraction, partial(_lower, layouts=layouts))
    return None if _is_batch_of_tiny(contraction) else _lower(contraction, layouts)


def _stays_packed(contraction: Contraction) -> bool:
    """Whether the rhs is a weight that is held only packed, so that every M must read that form."""
    batch, _, n, k = contraction.hints
    dtype = contraction.rhs.node.dtype
    is_large = n >= tile_n(contraction.dtype) and n * k * dtype.itemsize >= MIN_REPLACED_BYTES
    is_whole = batch == 1 and n * k == hint(contraction.rhs.node.type.size)
    is_one_matrix = contraction.rhs.is_weight and is_whole and not contraction.is_transposed
    return is_one_matrix and is_large and _microkernel(contraction).rhs is dtype


def _is_batch_of_tiny(contraction: Contraction) -> bool:
    """Whether each product would leave most of a GEMM's tile empty."""
    sizes = [volume(axes) for axes in (contraction.m, contraction.n, contraction.k)]
    if math.prod(contraction.hints) < MIN_NARROW_SIZE or max(map(hint, sizes)) > MAX_TINY_EXTENT:
        return False
    # Sides that vary leave guards, so that this plan never meets large ones.
    limit = (
        MAX_TINY_EXTENT if all(isinstance(size, int) for size in sizes) else MAX_TINY_EXTENT // 2
    )
    return all(as_size(size) <= limit for size in sizes)


def _is_tiny(axes: Sequence[Axis]) -> bool:
    return all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < MIN_EXTENT


def _lower(contraction: Contraction, layouts: Layouts) -> Node:
    specials = [_as_narrow] if _keeps_16_bits(contraction) else [as_winograd, _as_narrow]
    for special in specials:
        if (result := special(_widened(contraction), layouts)) is not None:
            return result
    if not _is_better_transposed(contraction, layouts):
        return _with_split_k(contraction, layouts)
    swapped = contraction.transposed()
    result = _with_split_k(swapped, layouts)
    return reindex(result, contraction.result_axes, swapped.result_axes, in_bounds=True)


def _widened(contraction: Contraction) -> Contraction:
    lhs, rhs = (each.cast(contraction.dtype) for each in (contraction.lhs, contraction.rhs))
    return replace(contraction, lhs=lhs, rhs=rhs)


def _keeps_16_bits(contraction: Contraction) -> bool:
    """Whether float32 would halve the rate, or make a wide copy of a large weight at each run."""
    kernel = _microkernel(contraction)
    return kernel.k_group > 1 or (kernel.widens_rhs and _stays_packed(contraction))


def _microkernel(contraction: Contraction) -> MicroKernel:
    lhs, rhs = contraction.lhs.node, contraction.rhs.node
    return select_microkernel(lhs.dtype, rhs.dtype, contraction.dtype)


def _is_better_transposed(contraction: Contraction, layouts: Layouts) -> bool:
    lhs, rhs = contraction.lhs, contraction.rhs
    if lhs.skips_padding or _stays_packed(contraction):
        return False
    if lhs.is_windowed:
        # A convolution's weight gradient then has its filters first, as the weight does.
        offset = layouts.offset(lhs.node, lhs.index)
        channels = [axis for axis in contraction.m if stride_along(offset, axis) == 1]
        sliding = axes_of(*(index for index in lhs.index if len(axes_of(index)) > 1))
        return sliding.isdisjoint(channels) and extent_hint(channels) >= SMALL_M
    if layouts.is_invariant(lhs.node) != layouts.is_invariant(rhs.node):
        # What a loop packs only once is the rhs, unless it would fill less of a tile.
        _, rows, columns, _ = contraction.hints
        return layouts.is_invariant(lhs.node) and rows >= columns
    # With a small M and a large K, packing the rhs costs more than transposing the result.
    m = volume(contraction.m)
    has_large_k = extent_hint(contraction.k) >= 32 * SMALL_M
    if not isinstance(m, int) or m > (SMALL_M if has_large_k else SMALL_M // 2):
        return False
    offset = layouts.offset(rhs.node, rhs.index)
    is_k_major = any(stride_along(offset, axis) == 1 for axis in contraction.k)
    return is_k_major and extent_hint(contraction.n) >= 16 * SMALL_M


def _with_split_k(contraction: Contraction, layouts: Layouts) -> Node:
    batch, m, n, k = contraction.hints
    blocks = batch * -(-m // BLOCK_M) * -(-n // BLOCK_N)
    if _stays_packed(contraction) and n >= 2 * BLOCK_N:
        return _as_gemm(contraction, layouts)  # a split would need another packed form for each M
    max_splits = min(MIN_BLOCKS // blocks, k // MIN_SPLIT_K)
    return split_k(contraction, max_splits, layouts, partial(_as_gemm, layouts=layouts))


def _as_gemm(contraction: Contraction, layouts: Layouts) -> Node:
    kernel = _microkernel(contraction)
    suits_nest = kernel.k_group == 1 or 2 * extent_hint(contraction.n) < tile_n(FLOAT32)
    if suits_nest and (result := _as_tiled_nest(_widened(contraction), layouts)) is not None:
        return result
    lhs = in_memory(contraction.lhs.cast(kernel.lhs), layouts)
    rhs = in_memory(contraction.rhs.cast(kernel.rhs), layouts)
    lhs_strides, lhs_start = layouts.strides(lhs.node, lhs.index)
    rhs_strides, rhs_start = layouts.strides(rhs.node, rhs.index)
    batch, m, k = (
        by_stride(axes, lhs_strides) for axes in (contraction.batch, contraction.m, contraction.k)
    )
    n = by_stride(contraction.n, rhs_strides)
    a = Matrices(*(strided(each, lhs_strides) for each in (batch, m, k)))
    b = Matrices(*(strided(each, rhs_strides) for each in (batch, n, k)))
    axes = batch + m + n
    gemm = Gemm(
        kernel,
        a,
        b,
        (lhs_start, rhs_start),
        lhs.skips_padding,
        may_be_weight=not contraction.is_transposed,
        streams_rhs=_stays_packed(contraction),
    )
    result = Node(gemm, (lhs.node, rhs.node), ArrayType(extents_of(axes), contraction.dtype))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _as_depthwise(contraction: Contraction) -> Node:
    """Its vectors run along the groups, and its only masks are those of its loads."""
    lhs, rhs = (each.cast(contraction.dtype) for each in (contraction.lhs, contraction.rhs))
    rhs = rhs.stored_with_last(contraction.batch, row_major(rhs.node.type))
    return sum_of_products(lhs, _masked(rhs, lhs), contraction.result_axes, contraction.k)


def _masked(rhs: Factor, lhs: Factor) -> Factor:
    """`rhs`, but zero where `lhs` skips its padding."""
    return replace(rhs, mask=mask_of(rhs.mask + lhs.mask)) if lhs.skips_padding else rhs


def _as_narrow(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If its N would leave most of a tile empty, and vectors can run some other way."""
    lanes, n = instruction_set().lanes, volume(contraction.n)
    is_large = hint(contraction.lhs.node.type.size) >= MIN_NARROW_SIZE
    if not (is_large and isinstance(n, int) and n <= lanes):
        return None
    lhs, rhs = in_memory(contraction.lhs, layouts), in_memory(contraction.rhs, layouts)
    batch, m, _, k = contraction.hints
    innermost = hint(lhs.node.extents[layouts.order(lhs.node)[-1]])
    is_filter_gradient = n == lanes and batch > 1 and k > m
    if is_filter_gradient or (2 * n <= lanes and innermost >= 4 * lanes):
        rhs = _masked(rhs, contraction.lhs)
        return sum_of_products(lhs, rhs, contraction.result_axes, contraction.k)
    return None


def _as_tiled_nest(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If M is large and the rhs so small that `Gemm` would spend its time between tiles.

    A nest has its sizes compiled in, and runs its epilogue in registers.
    """
    if not _has_small_rhs(contraction):
        return None
    # Only rows that meet the padding at the same taps can share the loads of a masked rhs.
    samples = set(contraction.m) - axes_of(*contraction.lhs.mask)
    if contraction.lhs.skips_padding and extent_hint(samples) < TILE_M:
        return None
    lhs = in_memory(contraction.lhs, layouts)
    strides, _ = layouts.strides(lhs.node, lhs.index)
    k = by_stride(contraction.k, strides)
    if strides[k[-1]] != 1:
        return None
    n = [axis for axis in contraction.n if axis.extent != 1]
    rhs = contraction.rhs.over([*contraction.batch, *k, *n])
    rhs = replace(rhs, node=stored(rhs.node, row_major(rhs.node.type)))
    axes = by_stride(contraction.batch + contraction.m, strides) + n
    result = sum_of_products(lhs, _masked(rhs, contraction.lhs), axes, k)
    result = stored(result, row_major(result.type))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _has_small_rhs(contraction: Contraction) -> bool:
    groups = contraction.m, contraction.n, contraction.k
    m, n, k = (volume(axes) for axes in groups)
    if not (isinstance(m, int) and isinstance(n, int) and isinstance(k, int)):
        return False
    fills_vectors = contraction.dtype is FLOAT32 and n % instruction_set().lanes == 0
    # Where even half of a GEMM's tile would be half empty, a nest wins from the next cache too.
    longest = MAX_NARROW_K if 4 * n <= tile_n(FLOAT32) else L1_ELEMENTS // max(n, 16)
    is_small = Target.max_unrolled_reduction < k <= longest
    return fills_vectors and is_small and m >= LARGE_M


def sum_of_products(lhs: Factor, rhs: Factor, axes: Sequence[Axis], k: Sequence[Axis]) -> Node:
    products = lhs.over([*axes, *k]).node * rhs.over([*axes, *k]).node
    return Node(Reduce("add", len(k)), (products,), ArrayType(extents_of(axes), products.dtype))
