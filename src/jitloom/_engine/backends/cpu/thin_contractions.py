"""Contractions with a short side, for which the layout of their operands suggests a better form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from jitloom._engine.backends.cpu import contractions
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import Strided, by_stride, strided
from jitloom._engine.backends.cpu.winograd import as_winograd
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.rewrites import in_memory
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, hint, volume
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import reindex
from jitloom._engine.ir.sizes import as_size

MIN_PLANE = 256
MAX_INTERLEAVED_EXTENT = 32
MAX_FILTER_SIZE = 1024
MIN_POSITIONS = 4096
"""That a filter's gradient sums over. Fewer do not repay compiling a nest."""


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    """As `contractions.claim`, which takes all the others."""
    is_plain = not (contraction.windows or contraction.rhs.is_windowed)
    if is_plain and min(contraction.hints[1:]) >= contractions.MIN_EXTENT:
        forms = [_as_filter_gradient] if contraction.lhs.is_windowed else [_interleaved, _by_planes]
        for form in forms:
            if (result := form(contraction, layouts)) is not None:
                return result
    return contractions.claim(contraction, layouts)


def _by_planes(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If M lies inside K in memory, as the pixels of an image with its channels first do, and N
    would leave a tile partly empty. With the pixels as N, the result keeps that layout."""
    lanes, n = instruction_set().lanes, volume(contraction.n)
    is_thin = isinstance(n, int) and lanes // 2 < n < 4 * lanes
    if not is_thin or extent_hint(contraction.k) > MIN_PLANE:
        return None
    strides, _ = layouts.strides(contraction.lhs.node, contraction.lhs.index)
    ordered = by_stride(contraction.m + contraction.k, strides)
    plane = tuple(takewhile(contraction.m.__contains__, reversed(ordered)))
    if extent_hint(plane) < MIN_PLANE or strides.get(plane[0]) != 1:
        return None
    samples = tuple(axis for axis in contraction.m if axis not in plane)
    swapped = replace(contraction.transposed(), batch=contraction.batch + samples, n=plane)
    if (result := contractions.claim(swapped, layouts)) is None:
        return None
    return reindex(result, contraction.result_axes, swapped.result_axes, in_bounds=True)


def _interleaved(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If the batch is innermost in memory, as a spectrum's modes are. A nest's vectors run along
    it, where a GEMM would gather each small matrix."""
    if not contraction.batch or math.prod(contraction.hints) < contractions.MIN_NARROW_SIZE:
        return None
    for factor in contraction.lhs, contraction.rhs:
        run, step = ((1, 0), *_runs(factor, contraction.batch, layouts))[-1]
        if hint(step) not in (1, 2) or hint(run) < instruction_set().lanes:  # 2 if it is complex
            return None
    # Sides that vary leave guards, so that this plan never meets large ones.
    sides = map(volume, (contraction.m, contraction.n, contraction.k))
    if not all(as_size(side) <= MAX_INTERLEAVED_EXTENT for side in sides):
        return None
    lhs, rhs = (in_memory(each, layouts) for each in _widened(contraction))
    return contractions.sum_of_products(lhs, rhs, contraction.result_axes, contraction.k)


def _as_filter_gradient(contraction: Contraction, layouts: Layouts) -> Node | None:
    """If the filters are so few that packing the image's windows costs as much as using them."""
    m, n, k = map(volume, (contraction.m, contraction.n, contraction.k))
    if contraction.batch or not (isinstance(m, int) and isinstance(k, int)):
        return None
    lanes = instruction_set().lanes
    is_thin = contraction.dtype is FLOAT32 and n in (lanes, 2 * lanes) and m <= MAX_FILTER_SIZE
    is_long = k >= max(MIN_POSITIONS, 8 * m)
    if not (is_thin and is_long and _runs(contraction.rhs, contraction.n, layouts) == ((n, 1),)):
        return None
    lhs, rhs = _widened(contraction)
    if (result := as_winograd(replace(contraction, lhs=lhs, rhs=rhs), layouts)) is not None:
        return result
    lhs, rhs = in_memory(lhs, layouts), in_memory(rhs, layouts)
    image, grad = (layouts.strides(each.node, each.index)[0] for each in (lhs, rhs))
    axes = by_stride(contraction.m, image) + by_stride(contraction.n, grad)
    result = contractions.sum_of_products(lhs, rhs, axes, by_stride(contraction.k, image))
    result = stored(result, row_major(result.type))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _runs(factor: Factor, axes: Sequence[Axis], layouts: Layouts) -> Strided:
    strides, _ = layouts.strides(factor.node, factor.index)
    return strided(by_stride(axes, strides), strides)


def _widened(contraction: Contraction) -> list[Factor]:
    return [each.cast(contraction.dtype) for each in (contraction.lhs, contraction.rhs)]
