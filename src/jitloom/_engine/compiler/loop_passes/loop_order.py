"""From a fused group to a loop nest: which loops there are, in what order, and which is wide.

Read a small array that is used many times over from a copy that suits the loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.graph_passes.contraction import split_axes
from jitloom._engine.compiler.loop_passes.fusion import Group
from jitloom._engine.compiler.nest import Kernel, Nest, Store
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import (
    Accumulator,
    Buffer,
    Load,
    Substitution,
    Term,
    is_inner,
    make,
)
from jitloom._engine.ir.algebra import (
    bounds,
    bounds_mask,
    coordinates,
    divide_exactly,
    floordiv,
    indices,
    ravel,
    substitute,
    unravel,
)
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    affine,
    axes_of,
    coefficients,
    hint,
    product,
    step_hint,
    stride_along,
)

GATHER_COST = 8
"""Of an access whose lanes are not neighbours, in plain vector operations."""


def schedule(groups: list[Group], outputs: list[Buffer], target: Target) -> list[Kernel]:
    wanted = set(outputs)
    for group in groups:
        wanted.update(buffer for buffer in group.reads if buffer not in group.writes)
    kernels = []
    for group in groups:
        origins = {origin for stage, _ in group.members for origin in stage.origins}
        nest = _assemble(group, wanted) if group.members else None
        if group.extern:
            origins.add(group.extern.node.origin)
        elif nest:
            nest, joined = with_joinable_copies(_sorted(_split(nest)), target.lanes)
            nest, aligned = with_aligned_copies(_chosen_vector(_merged(nest), target.lanes))
            for copy in joined + aligned:
                ready = _finished(_chosen_vector(_merged(copy), target.lanes))
                kernels.append(Kernel(ready, None, frozenset(origins)))
            nest = _finished(nest)
        kernels.append(Kernel(nest, group.extern, frozenset(origins)))
    return kernels


def _finished(nest: Nest) -> Nest:
    return _renamed(_tiled(nest))


def _assemble(group: Group, wanted: set[Buffer]) -> Nest:
    """Pass values from stage to stage as terms, and store only those wanted elsewhere."""
    first = group.members[0][0]
    inner_axes = group.inner
    if first.start:
        inner_axes = axes_of(*(group.members[0][1][axis] for axis in first.colliding))
    outer = indices(*(axis.extent for axis in group.axes if axis not in inner_axes))
    inner = indices(*(axis.extent for axis in group.axes if axis in inner_axes), prefix="r")
    old = sorted(group.axes, key=lambda axis: axis in inner_axes)
    renamed = dict(zip(old, coordinates(outer + inner), strict=True))

    values: dict[Buffer, Term] = {}
    stores = []
    if group.extern and group.extern.buffer in wanted:
        tile = group.extern.buffer
        offset = ravel(coordinates(outer), [axis.extent for axis in outer])
        stores.append(Store(tile, offset, terms.load(tile, offset)))
    for stage, placement in group.members:
        by = Substitution({a: substitute(i, renamed) for a, i in placement.items()}, values.get)
        value = by.term(stage.value)
        if stage.reduced:
            value = make(Accumulator, value.dtype, (value,), stage.op)
        values[stage.buffer] = value
        if stage.buffer in wanted:
            combine = stage.op if stage.start else None
            stores.append(
                Store(stage.buffer, by.index(stage.offset), value, by.mask(stage.mask), combine)
            )
    part = (group.part,) if group.part else ()
    return Nest(part + outer, inner, tuple(stores), group.part, start=first.start)


def _split(nest: Nest) -> Nest:
    free = tuple(axis for axis in nest.outer + nest.inner if axis != nest.part)
    axes, values = split_axes(free, nest.indices)
    outer = tuple(axis for axis in axes if not is_inner(axis))
    part = (nest.part,) if nest.part else ()
    return nest.reindexed(part + outer, tuple(filter(is_inner, axes)), values)


def _sorted(nest: Nest) -> Nest:
    """Follow the layout of the largest array that each axis walks. A scatter keeps its order."""
    accesses = sorted(nest.accesses, key=lambda access: -hint(access.buffer.size))

    def outermost_first(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        offset = next((a.offset for a in accesses if axes_of(a.offset).issuperset(axes)), 0)
        return tuple(sorted(axes, key=lambda axis: -step_hint(offset, axis)))

    part = nest.outer[: nest.part is not None]
    outer = part + outermost_first(nest.outer[len(part) :])
    return replace(
        nest, outer=outer, inner=nest.inner if nest.start else outermost_first(nest.inner)
    )


def _merged(nest: Nest) -> Nest:
    """Make one loop of two neighbours that every expression steps through as one."""

    def run_on(a: Axis, b: Axis) -> bool:
        for index in nest.indices:
            grouped = coefficients(index)
            tangled = [x for atoms in grouped if atoms not in ((a,), (b,)) for x in atoms]
            if any(not isinstance(x, terms.Indirect) and x.axes & {a, b} for x in tangled):
                return False
            if grouped.get((a,), 0) != grouped.get((b,), 0) * b.extent:
                return False
        return nest.part not in (a, b)

    values: dict[Axis, Index] = {}

    def merge(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        runs: list[list[Axis]] = []
        for axis in axes:
            if runs and run_on(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        merged = [Axis(run[-1].name, product(axis.extent for axis in run)) for run in runs]
        for run, whole in zip(runs, merged, strict=True):
            if len(run) > 1:
                values.update(dict.fromkeys(run[:-1], 0) | {run[-1]: whole})
        return tuple(merged)

    return nest.reindexed(merge(nest.outer), merge(nest.inner), values)


def _chosen_vector(nest: Nest, lanes: int) -> Nest:
    """Make innermost the axis along which a step costs least for each element."""
    length = hint(product(axis.extent for axis in nest.inner))
    totals = sum(isinstance(term, Accumulator) for term in nest.terms)

    def cost(axis: Axis) -> float:
        work = 0.5 * len(nest.terms)
        for access in nest.accesses:
            rate = 1 if not nest.inner or any(map(is_inner, axes_of(access.offset))) else 1 / length
            apart = stride_along(access.offset, axis) not in {0, 1}
            if apart and isinstance(access, Load) and can_align(access, nest, axis):
                rate /= hint(nest.points) / hint(access.buffer.size)
                work += 1
            work += rate * (GATHER_COST * (1.25 if isinstance(access, Store) else 1) * apart + 1)
        extent = hint(axis.extent)
        if not isinstance(axis.extent, int):
            extent = max(extent, 4 * lanes)  # it has changed before, and may well grow
        across_lanes = totals * GATHER_COST / max(length, extent) if is_inner(axis) else 0
        return work * -(-extent // lanes) / extent + across_lanes

    candidates = [a for a in nest.outer + (() if nest.start else nest.inner) if a != nest.part]
    if not candidates:
        return nest
    vector = min(reversed(candidates), key=cost)
    outer, inner = (
        tuple(sorted(axes, key=lambda a: a == vector)) for axes in (nest.outer, nest.inner)
    )
    return replace(nest, outer=outer, inner=inner, vector=vector)


def _tiled(nest: Nest) -> Nest:
    """Walk a transpose in tiles, so that a line that is fetched across the grain is used up."""
    vector = nest.vector
    if nest.inner or vector is None:
        return nest
    across = [a.offset for a in nest.accesses if stride_along(a.offset, vector) not in {0, 1}]
    grain = next((a for i in across for a in nest.outer if stride_along(i, a) == 1), None)
    if grain is None:
        return nest
    values: dict[Axis, Index] = {}

    def cut(axis: Axis, sizes: tuple[int, ...]) -> tuple[tuple[Axis, ...], Axis]:
        size = next((n for n in sizes if divide_exactly(axis.extent, n) not in {None, 1}), None)
        if size is None or hint(axis.extent) <= sizes[0]:
            return (), axis
        high, low = Axis(f"{axis.name}t", floordiv(axis.extent, size)), Axis(f"{axis.name}u", size)
        values[axis] = high * size + low
        return (high,), low

    (vector_tiles, wide), (grain_tiles, short) = cut(vector, (32,)), cut(grain, (16, 8))
    others = tuple(axis for axis in nest.outer if axis not in (vector, grain))
    outer = (*vector_tiles, *others, *grain_tiles, short, wide)
    return replace(nest.reindexed(outer, (), values), vector=wide)


def _renamed(nest: Nest) -> Nest:
    """Number the loops in order, so that equal nests give equal source.

    The first inner loop of a reduction in parts takes in all but the last, to be long enough.
    """
    old = tuple(axis for axis in nest.outer if axis != nest.part)
    outer = indices(*(axis.extent for axis in old))
    values: dict[Axis, Index] = dict(zip(old, outer, strict=True))
    joined = max(len(nest.inner) - 1, 1) if nest.part else 1
    leading = [axis.extent for axis in nest.inner[:joined]]
    extents = [product(leading)] * bool(leading) + [axis.extent for axis in nest.inner[joined:]]
    inner = indices(*extents, prefix="r")
    if inner:
        values.update(zip(nest.inner, (*unravel(inner[0], leading), *inner[1:]), strict=True))
    vector = nest.vector and (inner if is_inner(nest.vector) else outer)[-1]
    changed = {axis: value for axis, value in values.items() if axis != value}
    part = (nest.part,) if nest.part else ()
    return replace(nest.reindexed(part + outer, inner, changed), vector=vector)


LEAST_REUSE = 8
MIN_COPY_POINTS = 1 << 14

Copied = tuple[Nest, list[Nest]]
"""A nest, and those that make the copies which it reads."""


def is_reused(load: Load, nest: Nest) -> bool:
    points = hint(nest.points)
    return points >= max(MIN_COPY_POINTS, LEAST_REUSE * hint(load.buffer.size)) and not load.inputs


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
