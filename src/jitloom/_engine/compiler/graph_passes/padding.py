"""Materialise padding, so that a window which reads an array many times over needs no mask."""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.graph_passes.contraction import Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.algebra import bounds, bounds_mask, coordinates, indices
from jitloom._engine.ir.expr import affine, axes_of, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import Reindex, reindex


def _is_padded(factor: Factor, number: int) -> bool:
    edges = bounds_mask([factor.index[number]], [factor.node.extents[number]])
    return not set(edges).isdisjoint(factor.mask)


def padded(factor: Factor) -> Factor:
    """The same values, from a view that reaches as far as the index does."""
    ranges = []
    for number, (index, extent) in enumerate(zip(factor.index, factor.node.extents, strict=True)):
        low, high = bounds(index) if _is_padded(factor, number) else (0, extent - 1)
        assert low is not None
        assert high is not None
        ranges.append((low, high - low + 1))
    space = indices(*(extent for _, extent in ranges))
    at = [axis + low for axis, (low, _) in zip(coordinates(space), ranges, strict=True)]
    shifted = tuple([i - low for i, (low, _) in zip(factor.index, ranges, strict=True)])
    return Factor(reindex(factor.node, space, at), shifted)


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
    """For the windows that no library call has claimed, such as those of a custom convolution."""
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
