"""From a fused group to a loop nest: which loops there are, in what order, and which is wide."""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.axes import split_axes
from jitloom._engine.compiler.copies import can_align, with_aligned_copies, with_joinable_copies
from jitloom._engine.compiler.fuse import Group
from jitloom._engine.compiler.nest import Kernel, Nest, Store
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Buffer, Load, Substitution, Term, Total, is_inner, make
from jitloom._engine.ir.algebra import (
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
        if group.routine:
            origins.add(group.routine.node.origin)
        elif nest:
            nest, joined = with_joinable_copies(_sorted(_split(nest)), target.lanes)
            nest, aligned = with_aligned_copies(_chosen_vector(_merged(nest), target.lanes))
            for copy in joined + aligned:
                ready = _finished(_chosen_vector(_merged(copy), target.lanes))
                kernels.append(Kernel(ready, None, frozenset(origins)))
            nest = _finished(nest)
        kernels.append(Kernel(nest, group.routine, frozenset(origins)))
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
    if group.routine and group.routine.buffer in wanted:
        tile = group.routine.buffer
        offset = ravel(coordinates(outer), [axis.extent for axis in outer])
        stores.append(Store(tile, offset, terms.load(tile, offset)))
    for stage, placement in group.members:
        by = Substitution({a: substitute(i, renamed) for a, i in placement.items()}, values.get)
        value = by.term(stage.value)
        if stage.reduced:
            value = make(Total, value.dtype, (value,), stage.op)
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
            if any(not isinstance(x, terms.Data) and x.axes & {a, b} for x in tangled):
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
    totals = sum(isinstance(term, Total) for term in nest.terms)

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
