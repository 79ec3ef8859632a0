"""Layout propagation: the order in which each node's axes would lie in memory.

Logical shapes never change. A library call writes in the order that suits it, and that order
propagates to whatever is computed from its result, so a network needs no transposes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from jitloom._engine.ir.algebra import indices, ravel
from jitloom._engine.ir.elementwise import CheckIndex, Elementwise
from jitloom._engine.ir.expr import Axis, Index, Lookup, affine, axes_of, hint, step_hint
from jitloom._engine.ir.graph import Input, Order, row_major
from jitloom._engine.ir.node import LibraryCall, Node, Stored, topological
from jitloom._engine.ir.reindex import IndexMap, Reduce, Reindex, ReindexReduce


class _Layout(NamedTuple):
    footprint: int
    """Its distinct elements. The argument with the largest footprint decides a node's layout."""
    from_library: bool
    order: Order
    broadcast: frozenset[int] = frozenset()
    """The axes along which the array that decided the layout is only repeated."""


class Layouts:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self._varying = {each.node for each in inputs if each.is_invariant is False}
        self._known = {i.node: _Layout(hint(i.node.type.size), False, i.order) for i in inputs}

    def order(self, node: Node) -> Order:
        if node not in self._known:
            for each in topological([node], lambda n: () if n in self._known else n.args):
                if each not in self._known:
                    self._known[each] = self._derive(each)
        return self._known[node].order

    def is_invariant(self, node: Node) -> bool:
        """Whether it is in a loop's body, and is laid out only once for all rounds."""
        return bool(self._varying) and self._varying.isdisjoint(topological([node]))

    def offset(self, node: Node, index: Sequence[Index]) -> Index:
        """Where `node[index]` lies once `node` is stored."""
        return offset_in(self.order(node), node.extents, index)

    def strides(self, node: Node, index: Sequence[Index]) -> tuple[dict[Axis, Index], Index]:
        """The stride of each axis of an affine `index`, and where it starts."""
        form = affine(self.offset(node, index))
        assert form is not None
        return form

    def _derive(self, node: Node) -> _Layout:
        size = hint(node.type.size)
        natural = row_major(node.type)
        layouts = [self._known[arg] for arg in node.args]
        match node.primitive:
            case Elementwise() | CheckIndex():
                return max(layouts, key=lambda layout: layout[:2])
            case Reindex(map=map):
                footprint, from_library, order, broadcast = layouts[0]
                # Padding, or a gather, of a source that is no broadcast keeps the whole footprint.
                footprint = size if 4 * footprint >= size else footprint
                return _Layout(footprint, from_library, *_order_through(map, order, broadcast))
            case Reduce():
                order = tuple([axis for axis in layouts[0].order if axis < node.ndim])
                return _Layout(size, layouts[0].from_library, order)
            case Stored(order=None):
                return _Layout(size, *layouts[0][1:3])
            case Stored(order=tuple() as order):
                order = tuple([axis for axis in order if axis in natural])
                return _Layout(size, layouts[0].from_library, order)
            case ReindexReduce(onto=True):
                return _Layout(size, *layouts[-1][1:3])
            case ReindexReduce(map=map) if _keeps_axes(map) and {*layouts[0].order} == {*natural}:
                return _Layout(size, *layouts[0][1:3])
            case LibraryCall():
                return _Layout(size, True, natural)
        return _Layout(size if node.args else 0, False, natural)


def offset_in(order: Order, extents: Sequence[Index], index: Sequence[Index]) -> Index:
    return ravel([index[axis] for axis in order], [extents[axis] for axis in order])


def _keeps_axes(map: IndexMap) -> bool:
    """Whether it only moves elements along their own axes, as resizing and padding do."""
    pairs = zip(map.index, map.axes, strict=False)
    return len(map.index) == len(map.axes) and all(axes_of(i) <= {axis} for i, axis in pairs)


@lru_cache(maxsize=4096)
def _order_through(
    map: IndexMap, source_order: Order, broadcast: frozenset[int]
) -> tuple[Order, frozenset[int]]:
    """Sort the axes by how far they move in the source. Those that do not move stay in place.

    Also gives the axes that move along none but the source's `broadcast` ones.
    """
    offset = offset_in(source_order, map.target, map.index)
    unit = indices(*map.target)
    strides = [step_hint(offset_in(source_order, map.target, unit), axis) for axis in unit]

    def step(axis: Axis) -> int:
        """A non-affine or indirect axis gets the stride of the source axis that it indexes."""
        indexed = {n for n, i in enumerate(map.index) if axis in axes_of(i)}
        if indexed & broadcast and indexed - broadcast:  # as a pool's gradient joins taps to rows
            return min(strides[n] for n in indexed - broadcast)
        pick = max if all(isinstance(map.index[n], Lookup) for n in indexed) else min
        return step_hint(offset, axis) or pick((strides[n] for n in indexed), default=0)

    steps = {n: step(axis) for n, axis in enumerate(map.axes) if axis.extent != 1}
    moving = iter(sorted((n for n in steps if steps[n]), key=lambda n: -steps[n]))
    real = axes_of(*(i for n, i in enumerate(map.index) if n not in broadcast))
    order = tuple([next(moving) if steps[n] else n for n in steps])
    return order, frozenset(n for n in steps if map.axes[n] not in real)
