"""Rewrites that prepare a contraction for a GEMM or a nest: split-K, windows and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from jitloom._engine.compiler.graph_passes.contraction import (
    Contraction,
    Factor,
    Window,
    extent_hint,
)
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import (
    bounds,
    bounds_mask,
    ceildiv,
    coordinates,
    floordiv,
    indices,
    mod,
)
from jitloom._engine.ir.elementwise import EQ, constant, where
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, extents_of, hint, step_hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import (
    Reindex,
    ReindexReduce,
    broadcast_to,
    index_map,
    mask_holds,
    reduce_last,
    reindex,
)
from jitloom._engine.ir.sizes import as_size, specialize_zero_one


def split_k(
    gemm: Contraction, max_splits: int, layouts: Layouts, lower: Callable[[Contraction], Node]
) -> Node:
    """Give a GEMM with a small M x N and a long K more parallel work.

    The outermost K axis is cut into equal slices, which become a batch axis, and the partial
    results are summed. Their count never depends on the threads, or the result's bits would.
    """
    if max_splits < 2:
        return lower(gemm)
    larger = max(gemm.lhs, gemm.rhs, key=lambda factor: extent_hint(factor.axes))
    offset = layouts.offset(larger.node, larger.index)
    k = max(gemm.k, key=lambda axis: step_hint(offset, axis))
    splits: Index = k.extent if hint(k.extent) <= 4 * max_splits else 1
    if isinstance(k.extent, int):
        splits = next(n for n in range(max_splits, 0, -1) if k.extent % n == 0)
    if splits == 1:
        return lower(gemm)

    k_outer, k_inner = Axis("slice", splits), Axis(k.name, floordiv(k.extent, splits))
    values = {k: k_outer * k_inner.extent + coordinates([k_inner])[0]}
    batched = replace(
        gemm,
        lhs=gemm.lhs.substituted(values),
        rhs=gemm.rhs.substituted(values),
        batch=(k_outer, *gemm.batch),
        k=tuple(k_inner if axis == k else axis for axis in gemm.k),
        rounded_to=None,  # partial sums stay in the accumulator's dtype
    )
    space = (*gemm.result_axes, k_outer)
    return reduce_last("add", reindex(lower(batched), space, batched.result_axes, in_bounds=True))


def col2im(contraction: Contraction, lower: Callable[[Contraction], Node]) -> Node:
    """A contraction that scatters through windows, as a product for each tap and their scatter."""
    windows, space = contraction.windows, contraction.result_axes
    positions = {window.axis: window.position for window in windows}
    columns = replace(
        contraction,
        m=tuple(positions.get(axis, axis) for axis in contraction.m),
        n=(*(window.tap for window in windows), *contraction.n),
        windows=(),
        rounded_to=None,
    )
    places = {w.axis: w.position * w.stride + w.tap * w.dilation + w.offset for w in windows}
    at = [places.get(axis, own) for axis, own in zip(space, coordinates(space), strict=True)]
    scatter = ReindexReduce("add", index_map(columns.result_axes, extents_of(space), at))
    return Node(scatter, (lower(columns),), ArrayType(extents_of(space), contraction.dtype))


def polyphase(contraction: Contraction, lower: Callable[[Contraction], Node]) -> Node:
    """A contraction that scatters through windows, as one gather for each phase of the stride.

    Result positions that are equal modulo the stride receive the same subset of the taps.
    """
    windows, space = contraction.windows, contraction.result_axes
    lhs = contraction.lhs
    positions = tuple(window.position for window in windows)
    plain = [axis for axis in space + contraction.k if axis in lhs.axes]
    lhs = lhs.over([*(a for a in plain if a not in contraction.k), *positions, *contraction.k])
    contraction = replace(contraction, lhs=lhs)

    result = broadcast_to(constant(0, contraction.dtype), extents_of(space))
    for phases in itertools.product(*(range(window.stride) for window in windows)):
        gather = _gather_form(contraction, phases)
        if gather is None:
            continue
        within = {window.axis: floordiv(window.axis, window.stride) for window in windows}
        rests = [mod(w.axis, w.stride) - phase for w, phase in zip(windows, phases, strict=True)]
        mask = [condition for rest in rests for condition in (rest, -rest) if condition != 0]
        at = [within.get(axis, axis) for axis in space]
        part = reindex(lower(gather), space, at, where=mask, in_bounds=True)
        result = where(mask_holds(space, mask), part, result) if mask else part
    return result


def _gather_form(contraction: Contraction, phases: Sequence[int]) -> Contraction | None:
    values: dict[Axis, Index] = {}
    rows = {axis: axis for axis in contraction.m}
    taps = []
    for window, phase in zip(contraction.windows, phases, strict=True):
        solution = _solve(window, phase)
        if solution is None:
            return None
        rows[window.axis], tap, solved = solution
        taps.append(tap)
        values |= solved
    lhs = contraction.lhs.substituted(values)
    mask = bounds_mask(lhs.index, lhs.node.extents)
    return replace(
        contraction,
        lhs=Factor(lhs.node, lhs.index, mask, skips_padding=bool(mask)),
        rhs=contraction.rhs.substituted(values),
        m=tuple(rows.values()),
        k=(*taps, *contraction.k),
        windows=(),
    )


def _solve(window: Window, phase: int) -> tuple[Axis, Axis, dict[Axis, Index]] | None:
    """New row and tap axes for one phase, and the window's position and tap in terms of them."""
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    step = stride // common
    reach = phase - window.offset
    first = next((k for k in range(step) if as_size(reach - k * dilation) % stride == 0), None)
    if first is None:
        return None
    name, rows = window.axis.name, ceildiv(window.axis.extent - phase, stride)
    row = Axis(f"{name}q", specialize_zero_one(rows))
    tap = Axis(f"{name}t", specialize_zero_one(ceildiv(window.tap.extent - first, step)))
    if as_size(row.extent) <= 0 or as_size(tap.extent) <= 0:
        return None
    # Taps are counted backward, so that the image is read forward.
    row_at, tap_at = coordinates((row, tap))
    flipped = tap.extent - 1 - tap_at
    position = row_at + floordiv(reach - first * dilation, stride) - flipped * (dilation // common)
    return row, tap, {window.position: position, window.tap: flipped * step + first}


def _is_padded(factor: Factor, number: int) -> bool:
    edges = bounds_mask([factor.index[number]], [factor.node.extents[number]])
    return not set(edges).isdisjoint(factor.mask)


def padded(factor: Factor) -> Factor:
    """The same values, from a view that reaches as far as the index does."""
    ranges = []
    for number, (i, extent) in enumerate(zip(factor.index, factor.node.extents, strict=True)):
        low, high = bounds(i) if _is_padded(factor, number) else (0, extent - 1)
        assert low is not None
        assert high is not None
        ranges.append((low, high - low + 1))
    space = indices(*(extent for _, extent in ranges))
    at = [axis + low for axis, (low, _) in zip(coordinates(space), ranges, strict=True)]
    shifted = tuple([i - low for i, (low, _) in zip(factor.index, ranges, strict=True)])
    node = factor.node
    if not factor.skips_padding:
        return Factor(reindex(node, space, at), shifted)
    zero = constant(0.0, node.dtype)
    marked = reindex(where(EQ(node, zero), zero, node), space, at, fill=constant(-0.0, node.dtype))
    return Factor(marked, shifted, skips_padding=True)


def in_memory(factor: Factor, layouts: Layouts) -> Factor:
    """The same values, from a stored node and with no mask."""
    if not factor.mask:
        return replace(factor, node=stored(factor.node, layouts.order(factor.node)))
    # A copy is made anyway, so put the channels last: adjacent taps are then contiguous.
    copy = padded(factor)
    order = layouts.order(copy.node)

    def is_plain(number: int) -> bool:
        overlaps = extent_hint(axes_of(copy.index[number])) > hint(copy.node.extents[number])
        return not (overlaps or _is_padded(factor, number))

    channels = [copy.index[number] for number in order if is_plain(number)][-1:]
    return copy.stored_with_last(axes_of(*channels), order)


def pad_windows(graph: Graph, target: Target) -> Graph:
    """Materialise the padding of a much reused window, which then needs no mask.

    This is for those that no library call has claimed, such as a custom convolution's.
    """
    if not any(_is_reused_window(node, target) for node in graph.nodes):
        return graph

    def rule(node: Node, old: Node) -> Node:
        if not _is_reused_window(node, target):
            return node
        assert isinstance(node.primitive, Reindex)
        map = node.primitive.map
        copy = padded(Factor(node.args[0], map.index, map.mask))
        if hint(node.type.size) < target.min_padded_reads * hint(copy.node.type.size):
            return node
        return reindex(stored(copy.node), map.axes, copy.index, in_bounds=True)

    return graph.rewritten(rule)


def _is_reused_window(node: Node, target: Target) -> bool:
    if not isinstance(node.primitive, Reindex) or len(node.args) > 1:
        return False
    map, (source,) = node.primitive.map, node.args
    return (
        bool(map.mask)
        and hint(node.type.size) >= target.min_padded_reads * hint(source.type.size)
        and all(affine(index) for index in map.index)
        and set(map.mask) <= set(bounds_mask(map.index, source.extents))
    )
