"""Pattern matching of contractions: matmuls and convolutions, found by their structure alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jitloom._engine.ir.algebra import (
    bounds_mask,
    coordinates,
    indices,
    mask_of,
    split_axes,
    substitute,
)
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import CAST, MUL, Elementwise
from jitloom._engine.ir.expr import Axis, Index, Mask, affine, axes_of, hint, step_hint, volume
from jitloom._engine.ir.node import Node, Primitive, stored
from jitloom._engine.ir.reindex import IndexMap, Reindex, Tf32Factor, index_map, reindex

MIN_RUN = 16
"""An axis that a view cuts into shorter runs, as a pool's gradient does, makes a GEMM crawl."""
MIN_WEIGHTS = 3
"""Fewer matrices are more likely a solver's, which a loop nest multiplies with no packing."""


@dataclass(frozen=True)
class Factor:
    """`node[index]`. The mask holds only bounds of `node`: outside it, the factor is zero."""

    node: Node
    index: tuple[Index, ...]
    mask: Mask = ()
    skips_padding: bool = False
    """Whether there is no product at all outside the mask, so that an infinite partner makes no
    NaN there. A padded copy then has -0 in those places, and in no others."""
    is_weight: bool = False
    """Whether `node` is an input that outlives the run, and that nothing else reads."""

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return axes_of(*self.index)

    @property
    def is_windowed(self) -> bool:
        """Whether it is read through padding or an overlapping window."""
        return bool(self.mask) or extent_hint(self.axes) > hint(self.node.type.size)

    def substituted(self, values: dict[Axis, Index]) -> Factor:
        index = tuple([substitute(i, values) for i in self.index])
        return replace(self, index=index, mask=mask_of(substitute(c, values) for c in self.mask))

    def cast(self, dtype: DType) -> Factor:
        is_weight = self.is_weight and self.node.dtype is dtype
        return replace(self, node=self.node.cast(dtype), is_weight=is_weight)

    def stored_with_last(self, axes: Iterable[Axis], order: Sequence[int]) -> Factor:
        """The same values, stored in `order` but with those that `axes` index moved to its end."""
        moved = set(axes)
        order = sorted(order, key=lambda number: not moved.isdisjoint(axes_of(self.index[number])))
        return replace(self, node=stored(self.node, order))

    def over(self, axes: Sequence[Axis]) -> Factor:
        """The same values, from a view that has exactly `axes`."""
        view = reindex(self.node, axes, self.index, where=self.mask, in_bounds=True)
        return Factor(view, coordinates(axes))


@dataclass(frozen=True)
class Window:
    """Products are added at `axis = position * stride + tap * dilation + offset`.

    This is how a convolution's data gradient, or a transposed convolution, arrives.
    """

    axis: Axis
    position: Axis
    tap: Axis
    stride: int
    dilation: int
    offset: Index


@dataclass(frozen=True)
class Contraction:
    """result[batch, m, n] = the sum over k of lhs * rhs, where each name is a group of axes.

    Only `lhs` has M, and only `rhs` has N. In a convolution, groups are batch axes and `lhs` is the
    image: its index adds an M and a K axis. Each of the `windows` gives the result one of its M
    axes, from a position in `lhs` and a tap in `rhs`.
    """

    lhs: Factor
    rhs: Factor
    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]
    windows: tuple[Window, ...] = ()
    rounded_to: DType | None = None
    """A 16-bit type that every reader casts the result to, so that it may be rounded at once."""
    biased_to: DType | None = None
    """The same, if a bias is added first."""
    has_tf32_factor: bool = False
    is_transposed: bool = False
    """Whether the factors have been exchanged, so that the rhs is the image or the like."""

    @property
    def dtype(self) -> DType:
        """Of the products, the sum and the result. A factor may be stored in fewer bits."""
        return self.lhs.node.dtype.working

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.batch + self.m + self.n

    @property
    def hints(self) -> tuple[int, ...]:
        """The sizes of batch, M, N and K when first seen."""
        return tuple(map(extent_hint, (self.batch, self.m, self.n, self.k)))

    def transposed(self) -> Contraction:
        """With the factors exchanged; for one that has no windows."""
        swapped = replace(self, lhs=self.rhs, rhs=self.lhs, m=self.n, n=self.m)
        return replace(swapped, is_transposed=not self.is_transposed)


def is_widening(source: DType, target: DType) -> bool:
    return source is not target and source.working is target


def extent_hint(axes: Iterable[Axis]) -> int:
    return hint(volume(axes))


def _views(node: Node) -> Iterator[Factor]:
    """`node` as a factor, then the same through each widening and affine reindex beneath it."""
    axes = indices(*node.extents)
    factor = Factor(node, coordinates(axes))
    while True:
        yield factor
        primitive = factor.node.primitive
        if primitive is CAST and is_widening(factor.node.args[0].dtype, factor.node.dtype):
            factor = replace(factor, node=factor.node.args[0])  # a device may multiply 16 bits
            continue
        if not isinstance(primitive, Reindex) or len(factor.node.args) > 1:
            return
        source = factor.node.args[0]
        index, mask = primitive.map.at(factor.index)
        mask = mask_of(mask + factor.mask)
        finer, values = split_axes(axes, index)
        runs = [a.extent for whole in values.values() for a in finer if step_hint(whole, a) == 1]
        is_fragmented = any(hint(run) < MIN_RUN for run in runs)
        if is_fragmented and isinstance(source.primitive, Elementwise | Reindex):
            return  # it has to be stored anyway, and is better stored with its axes whole
        if not set(mask) <= set(bounds_mask(index, source.extents)) or not all(
            affine(substitute(i, values)) for i in index
        ):
            return
        factor = Factor(source, index, mask)


def find_factors(node: Node) -> tuple[Factor, Factor] | None:
    """The arrays that a product multiplies, seen through their reindexes."""
    if node.primitive is not MUL or not node.dtype.is_float:
        return None
    *_, lhs = _views(node.args[0])
    *_, rhs = _views(node.args[1])
    return lhs, rhs


def match_contraction(
    node: Node, map: IndexMap, weights: Collection[Primitive] = ()
) -> tuple[Contraction, IndexMap] | None:
    """The sum of `node` along `map` as a contraction, and the map from its result to the sum's.

    A vector times a matrix is one only if that matrix is one of a model's `weights`.
    """
    if node.primitive is not MUL or not node.dtype.is_float:
        return None
    for lhs, rhs in _factor_choices(node, axes_of(*map.index), weights):
        axes, values = split_axes(map.axes, [*lhs.index, *rhs.index, *map.index])
        lhs, rhs = lhs.substituted(values), rhs.substituted(values)
        index = [substitute(i, values) for i in map.index]
        mask = mask_of(substitute(condition, values) for condition in map.mask)
        if all(affine(i) for i in (*lhs.index, *rhs.index, *index)):
            found = _classify(axes, lhs, rhs, index, mask, map.target)
            if found:
                is_marked = any(isinstance(arg.primitive, Tf32Factor) for arg in node.args)
                return replace(found[0], has_tf32_factor=is_marked), found[1]
    return None


def _factor_choices(
    node: Node, kept: frozenset[Axis], weights: Collection[Primitive]
) -> Iterator[tuple[Factor, Factor]]:
    """Deepest views first. A shallower one restores the axes of a factor that is a broadcast,
    such as the gradient of a sum, or leaves an awkward reshape to be copied."""
    live = {axis for axis in indices(*node.extents) if axis.extent != 1}
    size = hint(node.type.size)

    def reused(arg: Node) -> Iterator[Factor]:
        for view in _views(arg):
            is_weight = view.node.primitive in weights
            if 2 * hint(view.node.type.size) <= size or (is_weight and len(weights) >= MIN_WEIGHTS):
                yield replace(view, is_weight=True) if is_weight else view

    lhs_views, rhs_views = ([*reused(arg)][::-1] for arg in node.args)
    for lhs, rhs in ((lhs, rhs) for lhs in lhs_views for rhs in rhs_views):
        if all((a in lhs.axes) + (a in rhs.axes) + (a in kept) >= 2 for a in live):
            yield lhs, rhs


def _classify(
    axes: Sequence[Axis],
    lhs: Factor,
    rhs: Factor,
    index: list[Index],
    mask: Mask,
    target: tuple[Index, ...],
) -> tuple[Contraction, IndexMap] | None:
    kept = [axis for i in index for axis in axes if axis in axes_of(i)]
    shared = lhs.axes & rhs.axes
    k = tuple(axis for axis in axes if axis.extent != 1 and axis not in kept)
    if not (set(k) <= shared and set(kept) <= lhs.axes | rhs.axes):
        return None
    if _should_be_lhs(rhs, lhs, index):
        lhs, rhs = rhs, lhs

    found = {n: _window(n, index, target, lhs, rhs) for n in range(len(index))}
    windows = {n: window for n, window in found.items() if window}
    placed = [windows[n].axis if n in windows else i for n, i in enumerate(index)]
    sliding = axes_of(*(index[n] for n in windows))
    implied = {c for n in windows for c in bounds_mask([index[n]], [target[n]])}
    remaining = [condition for condition in mask if condition not in implied]
    if axes_of(*remaining, *placed) & (sliding | set(k)):
        return None

    free = [axis for axis in dict.fromkeys(kept) if axis not in sliding]
    contraction = Contraction(
        lhs,
        rhs,
        batch=tuple(axis for axis in free if axis in shared),
        m=(*(axis for axis in free if axis not in rhs.axes), *(w.axis for w in windows.values())),
        n=tuple(axis for axis in free if axis not in lhs.axes),
        k=k,
        windows=tuple(windows.values()),
    )
    output_map = index_map(contraction.result_axes, target, placed, where=remaining, in_bounds=True)
    return contraction, output_map


def _should_be_lhs(a: Factor, b: Factor, index: list[Index]) -> bool:
    """The image is the lhs, so that channels, or else the result's last axis, are N."""
    if a.is_windowed != b.is_windowed:
        return a.is_windowed
    mixed = axes_of(*(i for i in index if axes_of(i) - a.axes and axes_of(i) - b.axes))
    span_a, span_b = extent_hint(mixed - b.axes), extent_hint(mixed - a.axes)
    if max(span_a, span_b) > 4 * min(span_a, span_b):
        return span_a > span_b
    own_a, own_b = (
        [n for n, i in enumerate(index) if axes_of(i) - other.axes - mixed] for other in (b, a)
    )
    if mixed and not (own_a and own_b):
        if a.axes & b.axes <= axes_of(*index):  # depthwise: the image has the samples, if any
            return (len(own_a), span_a) > (len(own_b), span_b)
        return not own_a
    if len(own_a) != len(own_b):
        return len(own_a) > len(own_b)
    if own_a[-1:] == own_b[-1:] != []:  # they share a result axis: the coarser steps are the lhs
        last = index[own_a[-1]]
        finest_a, finest_b = (
            min(step_hint(last, x) for x in axes_of(last) - o.axes) for o in (b, a)
        )
        return finest_a > finest_b
    return own_a[-1:] < own_b[-1:]


def _window(
    number: int, index: list[Index], target: tuple[Index, ...], lhs: Factor, rhs: Factor
) -> Window | None:
    """The window that result axis `number` slides by, if its steps overlap."""
    strides, offset = affine(index[number]) or ({}, 0)
    positions = [axis for axis in strides if axis not in rhs.axes]
    taps = [axis for axis in strides if axis not in lhs.axes]
    if (len(strides), len(positions), len(taps)) != (2, 1, 1) or target[number] == 1:
        return None
    (position,), (tap,) = positions, taps
    stride, dilation = strides[position], strides[tap]
    if not (isinstance(stride, int) and isinstance(dilation, int) and min(stride, dilation) > 0):
        return None
    if hint(tap.extent - 1) * dilation < stride or hint(position.extent - 1) * stride < dilation:
        return None
    return Window(Axis(f"w{number}", target[number]), position, tap, stride, dilation, offset)
