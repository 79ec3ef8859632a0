"""Read a small array that is used many times over from a copy that suits the loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.nest import Nest, Store
from jitloom._engine.compiler.terms import Buffer, Load, Substitution, Term
from jitloom._engine.ir.algebra import bounds_mask, indices, ravel, substitute
from jitloom._engine.ir.expr import Axis, Index, affine, hint, product, stride_along
from jitloom._engine.ir.ranges import bounds

LEAST_REUSE = 8
LEAST_POINTS = 1 << 14

Copied = tuple[Nest, list[Nest]]
"""A nest, and those that make the copies which it reads."""


def is_reused(load: Load, nest: Nest) -> bool:
    points = hint(nest.points)
    return points >= max(LEAST_POINTS, LEAST_REUSE * hint(load.buffer.size)) and not load.inputs


def can_align(load: Load, nest: Nest, vector: Axis) -> bool:
    if not is_reused(load, nest):
        return False
    return _span([load], vector) is not None or _is_compact(load)


def with_aligned_copies(nest: Nest) -> Copied:
    """In the copies, the lanes of a vector are neighbours."""
    vector = nest.vector
    if vector is None:
        return nest, []
    alike: dict[tuple[Buffer, Index | None], list[Load]] = {}
    for load in nest.loads:
        stride = stride_along(load.offset, vector)
        if stride not in {0, 1} and is_reused(load, nest):
            alike.setdefault((load.buffer, stride), []).append(load)

    replaced: dict[Term, Term] = {}
    copies = []
    for (buffer, stride), loads in alike.items():
        if stride is not None and (span := _span(loads, vector)) is not None:
            first, count = span
            row, lane = indices(count, vector.extent)
            copies.append(_copying(buffer, first + row + lane * stride, (row, lane)))
            for load in loads:
                at = (substitute(load.offset, {vector: 0}) - first) * vector.extent + vector
                replaced[load] = terms.load(copies[-1].stores[0].buffer, at, load.mask)
            continue
        for load in filter(_is_compact, loads):
            axes = [a for a in nest.outer + nest.inner if a in load.axes and a != vector]
            replaced[load] = _spread_over(load, [*axes, vector], copies)
    return _reading(nest, replaced), copies


def with_joinable_copies(nest: Nest, lanes: int) -> Copied:
    """Let the last two outer loops become one, where the last is too short for vectors."""
    if len(nest.outer) < 2 + bool(nest.part) or nest.start:
        return nest, []
    *others, far, near = nest.outer
    if not isinstance(near.extent, int) or near.extent >= 4 * lanes or near.extent % lanes == 0:
        return nest, []

    def runs_on(offset: Index) -> bool:
        step = stride_along(offset, near)
        return step is not None and stride_along(offset, far) == step * near.extent

    def expanded(load: Load) -> list[Axis]:
        return [*(axis for axis in (*others, *nest.inner) if axis in load.axes), far, near]

    def is_small(load: Load) -> bool:
        size = hint(product(axis.extent for axis in expanded(load)))
        fits = is_reused(load, nest) and LEAST_REUSE * size <= hint(nest.points)
        return fits and not load.mask and affine(load.offset) is not None

    hindering = [load for load in nest.loads if not runs_on(load.offset)]
    walks = any(stride_along(x.offset, near) == 1 for x in nest.loads if x not in hindering)
    if not (
        walks and all(map(is_small, hindering)) and all(runs_on(s.offset) for s in nest.stores)
    ):
        return nest, []
    copies: list[Nest] = []
    replaced: dict[Term, Term] = {x: _spread_over(x, expanded(x), copies) for x in hindering}
    return _reading(nest, replaced), copies


def _span(loads: Sequence[Load], vector: Axis) -> tuple[int, int] | None:
    """The first offset at which lane 0 may read, and how many follow, if those are few."""
    if stride_along(loads[0].offset, vector) is None:
        return None
    ends = [end for load in loads for end in bounds(substitute(load.offset, {vector: 0}))]
    numbers = [end for end in ends if isinstance(end, int)]
    if len(numbers) < len(ends):
        return None
    count = max(numbers) - min(numbers) + 1
    is_small = count * hint(vector.extent) <= 2 * hint(loads[0].buffer.size)
    return (min(numbers), count) if is_small else None


def _is_compact(load: Load) -> bool:
    """Whether a copy with an element for each point of its axes is no larger than its source."""
    size = hint(product(axis.extent for axis in load.axes))
    return affine(load.offset) is not None and size <= hint(load.buffer.size)


def _spread_over(load: Load, axes: Sequence[Axis], copies: list[Nest]) -> Term:
    extents = [axis.extent for axis in axes]
    own = indices(*extents)
    offset = substitute(load.offset, dict(zip(axes, own, strict=True)))
    copies.append(_copying(load.buffer, offset, own))
    return terms.load(copies[-1].stores[0].buffer, ravel(axes, extents), load.mask)


def _copying(source: Buffer, offset: Index, axes: Sequence[Axis]) -> Nest:
    extents = [axis.extent for axis in axes]
    value = terms.load(source, offset, bounds_mask([offset], [source.size]))
    store = Store(Buffer(source.dtype, product(extents)), ravel(axes, extents), value)
    return Nest(tuple(axes), (), (store,))


def _reading(nest: Nest, replaced: dict[Term, Term]) -> Nest:
    if not replaced:
        return nest
    by = Substitution({}, given=replaced)
    return replace(nest, stores=tuple([store.substituted(by) for store in nest.stores]))
