"""Loop transformations: which loops a nest has, in what order, and which is vectorised.

A small operand that is read many times over is copied into a layout that suits those loops.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.lanes import transposable, window_vectors
from jitloom._engine.compiler.nest import (
    Kernel,
    LoopProgram,
    Nest,
    Store,
    is_strided,
    once_per_nest,
)
from jitloom._engine.compiler.target import SimdTarget, Target
from jitloom._engine.compiler.terms import Accumulator, Buffer, Load, Substitution, Term, is_inner
from jitloom._engine.ir.algebra import (
    bounds,
    bounds_mask,
    coordinates,
    divide_exactly,
    floordiv,
    indices,
    ravel,
    split_axes,
    substitute,
    unravel,
)
from jitloom._engine.ir.elementwise import WHERE
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    affine,
    axes_of,
    coefficients,
    extents_of,
    hint,
    product,
    step_hint,
    stride_along,
    volume,
)

MAX_INTERLEAVED = 4
"""The arrays that one vector may take its lanes from, in turn."""
Copied = tuple[Nest, list[Nest]]
"""A nest, and those that make the copies which it reads."""
LoopPass = Callable[[LoopProgram, Target], LoopProgram]


def _nest_pass(rule: Callable[[Nest, Target], Nest]) -> LoopPass:
    """A pass that applies `rule` to each nest but the epilogues, whose loops are their call's."""

    def run(program: LoopProgram, target: Target) -> LoopProgram:
        apply = once_per_nest(lambda _, nest: rule(nest, target))

        def rewritten(kernel: Kernel) -> Kernel:
            nest = apply(kernel, kernel.nest) if kernel.nest and not kernel.extern else kernel.nest
            return kernel if nest is kernel.nest else replace(kernel, nest=nest)

        return program._replace(kernels=list(map(rewritten, program.kernels)))

    return run


def _copying_pass(rule: Callable[[Nest, Target], Copied]) -> LoopPass:
    def run(program: LoopProgram, target: Target) -> LoopProgram:
        kernels, apply = [], once_per_nest(lambda _, nest: rule(nest, target))
        for kernel in program.kernels:
            if kernel.nest and not (kernel.extern or kernel.is_operand_copy):
                nest, copies = apply(kernel, kernel.nest)
                renamed = kernel.renamed
                if renamed and copies:  # it shares the nests of the copies, but not their results
                    results = [store.buffer for copy in copies for store in copy.stores]
                    renamed = {**renamed, **{each: replace(each) for each in results}}
                kernels += [Kernel(x, None, kernel.origins, True, None, renamed) for x in copies]
                kernel = replace(kernel, nest=nest, renamed=renamed) if copies else kernel
            kernels.append(kernel)
        return program._replace(kernels=kernels)

    return run


@_nest_pass
def split_loops(nest: Nest, target: Target) -> Nest:
    """Split each axis that an index divides, which makes the index affine."""
    axes, values = split_axes(nest.rows + nest.inner, nest.indices)
    rows = tuple(axis for axis in axes if not is_inner(axis))
    return nest.reindexed(rows, tuple(filter(is_inner, axes)), values)


@_nest_pass
def reorder_loops(nest: Nest, target: Target) -> Nest:
    """Follow the layout of the largest array that the axes index. A scatter keeps its order."""
    accesses = sorted(nest.accesses, key=lambda access: -hint(access.buffer.size))

    def outermost_first(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        offset = next((a.offset for a in accesses if axes_of(a.offset).issuperset(axes)), 0)
        return tuple(sorted(axes, key=lambda axis: -step_hint(offset, axis)))

    inner = nest.inner if nest.base else outermost_first(nest.inner)
    return nest.reindexed(outermost_first(nest.rows), inner, {})


def _merged(nest: Nest, target: Target) -> Nest:
    """Collapse adjacent loops that every expression steps through as one."""

    def can_merge(a: Axis, b: Axis) -> bool:
        for index in nest.indices:
            grouped = coefficients(index)
            nested = [x for atoms in grouped if atoms not in ((a,), (b,)) for x in atoms]
            if any(not isinstance(x, terms.Indirect) and x.axes & {a, b} for x in nested):
                return False
            if grouped.get((a,), 0) != grouped.get((b,), 0) * b.extent:
                return False
        return True

    values: dict[Axis, Index] = {}

    def merge(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        runs: list[list[Axis]] = []
        for axis in axes:
            if runs and can_merge(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        merged = [Axis(run[-1].name, volume(run)) for run in runs]
        for run, whole in zip(runs, merged, strict=True):
            if len(run) > 1:
                values.update(dict.fromkeys(run[:-1], 0) | {run[-1]: whole})
        return tuple(merged)

    return nest.reindexed(merge(nest.rows), merge(nest.inner), values)


def _vector_cost(nest: Nest, axis: Axis, target: Target) -> float:
    """What an element costs with vectors along `axis`."""
    lanes, length = target.lanes, hint(nest.reduction_length)
    work = 0.5 * len(nest.terms)
    for access in nest.accesses:
        rate = 1 if not nest.inner or any(map(is_inner, axes_of(access.offset))) else 1 / length
        penalty = 0.0
        if is_strided(access, axis):
            penalty = target.gather_cost * (1.25 if isinstance(access, Store) else 1)
            if isinstance(access, Load) and _can_transpose(access, nest, axis, target):
                rate /= hint(nest.points) / hint(access.buffer.size)
                work += 1
            elif count := _window_vectors(access, axis, target):
                penalty = count
        work += rate * (penalty + 1)
    extent = hint(axis.extent)
    if not isinstance(axis.extent, int):
        extent = max(extent, 4 * lanes)  # it has changed before, and may well grow
    accumulators = (
        sum(isinstance(term, Accumulator) for term in nest.terms) if is_inner(axis) else 0
    )
    across_lanes = accumulators * target.gather_cost / max(length, extent)
    return work * -(-extent // lanes) / extent + across_lanes


def _window_vectors(access: Load | Store, axis: Axis, target: Target) -> int | None:
    if isinstance(access, Load) and isinstance(target, SimdTarget):
        return window_vectors(access.offset, axis, target.lanes)
    return None


@_nest_pass
def flatten_loops(nest: Nest, target: Target) -> Nest:
    """Join a short last loop to those around it, if that fills vectors which need no gather.

    A batch of 3 x 3 products then takes a few matrices at a time, by permuting what it loads.
    """
    rows = nest.rows
    if nest.base or len(rows) < 2 or hint(nest.points) < target.min_copy_points:
        return nest
    if not isinstance(rows[-1].extent, int) or rows[-1].extent >= target.lanes:
        return nest
    best, least = nest, min(_vector_cost(nest, axis, target) for axis in rows + nest.inner)
    if rows[-1].extent <= MAX_INTERLEAVED:
        nest = _reading(nest, _interleaved_loads(nest, rows[-1], target))
    for count in range(2, len(rows) + 1):
        joined = rows[-count:]
        flat = Axis(rows[-1].name + "f", volume(joined))
        values = dict(zip(joined, unravel(flat, extents_of(joined)), strict=True))
        trial = nest.reindexed((*rows[:-count], flat), nest.inner, values)
        strided = (access for access in trial.accesses if is_strided(access, flat))
        if not all(_window_vectors(access, flat, target) for access in strided):
            break
        if (cost := _vector_cost(trial, flat, target)) < least:
            best, least = trial, cost
        if not isinstance(flat.extent, int) or flat.extent % target.lanes == 0:
            break
    return best


def _interleaved_loads(nest: Nest, axis: Axis, target: Target) -> dict[Term, Term]:
    """Each load that jumps far along `axis`, as a choice among its few positions there."""
    chosen: dict[Term, Term] = {}
    for load in nest.loads:
        if step_hint(load.offset, axis) > target.lanes and not load.inputs:
            value, *others = (Substitution({axis: n}).term(load) for n in range(hint(axis.extent)))
            for n, other in enumerate(others, 1):
                args = terms.predicate((axis - n,)), other, value
                value = terms.make(terms.Apply, load.dtype, args, WHERE)
            chosen[load] = value
    return chosen


def _vectorized(nest: Nest, target: Target) -> Nest:
    """Make innermost the axis along which a step costs least for each element."""
    candidates = nest.rows + (() if nest.base else nest.inner)
    if not candidates:
        return nest
    vector = min(reversed(candidates), key=lambda axis: _vector_cost(nest, axis, target))
    outer, inner = (
        tuple(sorted(axes, key=lambda a: a == vector)) for axes in (nest.outer, nest.inner)
    )
    return replace(nest, outer=outer, inner=inner, vector=vector)


merge_loops, vectorize = _nest_pass(_merged), _nest_pass(_vectorized)


@_nest_pass
def tile_loops(nest: Nest, target: Target) -> Nest:
    """Tile a transpose, so that a cache line which a strided access fetches is used up."""
    vector = nest.vector
    if nest.inner or vector is None:
        return nest
    strided = [x.offset for x in nest.strided_accesses if not _window_vectors(x, vector, target)]
    unit = next((a for i in strided for a in nest.outer if stride_along(i, a) == 1), None)
    if unit is None:
        return nest
    others = tuple(axis for axis in nest.outer if axis not in (vector, unit))
    if isinstance(target, SimdTarget):  # `transpose_tiles` needs only the order of the loops
        ordered = replace(nest, outer=(*others, unit, vector))
        if transposable(ordered, vector, target.lanes):
            return ordered
    values: dict[Axis, Index] = {}

    def cut(axis: Axis, sizes: tuple[int, ...]) -> tuple[tuple[Axis, ...], Axis]:
        size = next((n for n in sizes if divide_exactly(axis.extent, n) not in {None, 1}), None)
        if size is None or hint(axis.extent) <= sizes[0]:
            return (), axis
        high, low = Axis(f"{axis.name}t", floordiv(axis.extent, size)), Axis(f"{axis.name}u", size)
        values[axis] = high * size + low
        return (high,), low

    (vector_tiles, wide), (unit_tiles, short) = cut(vector, (32,)), cut(unit, (16, 8))
    outer = (*vector_tiles, *others, *unit_tiles, short, wide)
    return replace(nest.reindexed(outer, (), values), vector=wide)


@_nest_pass
def skip_unused_loads(nest: Nest, target: Target) -> Nest:
    """Mask a load that only some whole rows select, as in a stack or the gradient of an unbind.

    Otherwise each piece would be read once for every piece.
    """
    vector = nest.vector
    if vector is None or hint(nest.points) < target.min_copy_points:
        return nest
    users: list[Term | Store] = [*nest.terms, *nest.stores]
    uses = Counter(each for user in users for each in user.inputs)
    masked: dict[Term, Term] = {}
    for term in nest.terms:
        if isinstance(term, terms.Apply) and term.op is WHERE:
            test, load, _ = term.args
            if not (isinstance(test, terms.Predicate) and isinstance(load, Load)):
                continue
            is_uniform = vector not in test.axes and not test.inputs
            is_stream = stride_along(load.offset, vector) == 1 and not (load.mask or load.inputs)
            if is_uniform and is_stream and uses[load] == 1:
                masked[load] = terms.load(load.buffer, load.offset, test.mask)
    return _reading(nest, masked)


def _with_work_for_each_split(nest: Nest, target: Target) -> Nest:
    """Cut the last inner loop in two, where those around it are too short to divide evenly."""
    if not nest.split or len(nest.inner) < 2 or not isinstance(nest.inner[-1].extent, int):
        return nest
    *leading, last = nest.inner
    extent, around = hint(last.extent), hint(volume(leading))

    def is_even(trips: int) -> bool:
        return 8 * trips >= 7 * nest.splits * -(-trips // nest.splits)

    # Runs of vectors must stay long enough for their tails not to matter.
    shortest = 4 * target.lanes if last == nest.vector else 1
    counts = range(1, min(extent // shortest, 8 * nest.splits) + 1)
    count = next((n for n in counts if extent % n == 0 and is_even(around * n)), 1)
    if count == 1:
        return nest
    high, low = Axis(f"{last.name}t", count), Axis(f"{last.name}u", extent // count)
    (within,) = coordinates([low])
    inner = (*leading, high, low)
    cut = nest.reindexed(nest.rows, inner, {last: high * low.extent + within})
    return replace(cut, vector=low) if last == nest.vector else cut


@_nest_pass
def canonicalize(nest: Nest, target: Target) -> Nest:
    """Number the loops in order, so that equal nests give equal source.

    The first inner loop of a split reduction absorbs all but the last, to be long enough.
    """
    nest = _with_work_for_each_split(nest, target)
    outer = indices(*extents_of(nest.rows))
    values: dict[Axis, Index] = dict(zip(nest.rows, outer, strict=True))
    joined = max(len(nest.inner) - 1, 1) if nest.split else 1
    leading = extents_of(nest.inner[:joined])
    extents = (product(leading),) * bool(leading) + extents_of(nest.inner[joined:])
    inner = indices(*extents, prefix="r")
    if inner:
        values.update(zip(nest.inner, (*unravel(inner[0], leading), *inner[1:]), strict=True))
    vector = nest.vector and (inner if is_inner(nest.vector) else outer)[-1]
    changed = {axis: value for axis, value in values.items() if axis != value}
    return replace(nest.reindexed(outer, inner, changed), vector=vector)


def _is_reused(load: Load, nest: Nest, target: Target) -> bool:
    enough = max(target.min_copy_points, target.min_copy_reuse * hint(load.buffer.size))
    return hint(nest.points) >= enough and not load.inputs


def _can_transpose(load: Load, nest: Nest, vector: Axis, target: Target) -> bool:
    if not _is_reused(load, nest, target):
        return False
    return _span([load], vector) is not None or _is_compact(load)


@_copying_pass
def transpose_operands(nest: Nest, target: Target) -> Copied:
    """Copy the small operands that vectors would gather from, so that their lanes are adjacent."""
    vector = nest.vector
    if vector is None:
        return nest, []
    alike: dict[tuple[Buffer, Index | None], list[Load]] = {}
    for load in nest.loads:
        if is_strided(load, vector) and _is_reused(load, nest, target):
            alike.setdefault((load.buffer, stride_along(load.offset, vector)), []).append(load)

    replaced: dict[Term, Term] = {}
    copies: list[Nest] = []
    for (buffer, stride), loads in alike.items():
        if stride is not None and (span := _span(loads, vector)) is not None:
            first, count = span
            row, lane = indices(count, vector.extent)
            copy = _add_copy(buffer, first + row + lane * stride, (row, lane), copies)
            for load in loads:
                at = (substitute(load.offset, {vector: 0}) - first) * vector.extent + vector
                replaced[load] = terms.load(copy, at, load.mask)
            continue
        for load in filter(_is_compact, loads):
            axes = [a for a in nest.outer + nest.inner if a in load.axes and a != vector]
            replaced[load] = _expanded(load, [*axes, vector], copies)
    return _reading(nest, replaced), [_vectorized(_merged(x, target), target) for x in copies]


@_copying_pass
def expand_operands(nest: Nest, target: Target) -> Copied:
    """Broadcast small operands into copies, so that a short last loop can merge with the next."""
    if nest.base:
        return nest, []
    # A reduction's own loops count where they run through a whole array in order.
    whole = (x.offset for x in nest.loads if x.buffer.size == nest.points)
    if len(nest.inner) >= 2 and any(stride_along(x, nest.inner[-1]) == 1 for x in whole):
        *others, far, near = nest.rows + nest.inner
    elif len(nest.rows) >= 2:
        *others, far, near = nest.outer
        others += nest.inner
    else:
        return nest, []
    lanes = target.lanes
    if not isinstance(near.extent, int) or near.extent >= 4 * lanes or near.extent % lanes == 0:
        return nest, []

    def is_contiguous(offset: Index) -> bool:
        step = stride_along(offset, near)
        return step is not None and stride_along(offset, far) == step * near.extent

    def axes_for(load: Load) -> list[Axis]:
        return [*(axis for axis in others if axis in load.axes), far, near]

    def is_small(load: Load) -> bool:
        size = hint(volume(axes_for(load)))
        fits = _is_reused(load, nest, target) and target.min_copy_reuse * size <= hint(nest.points)
        return fits and not load.mask and affine(load.offset) is not None

    blockers = [load for load in nest.loads if not is_contiguous(load.offset)]
    streams = any(stride_along(x.offset, near) == 1 for x in nest.loads if x not in blockers)
    stores_merge = all(is_contiguous(store.offset) for store in nest.stores)
    if not (streams and stores_merge and all(map(is_small, blockers))):
        return nest, []
    copies: list[Nest] = []
    replaced: dict[Term, Term] = {x: _expanded(x, axes_for(x), copies) for x in blockers}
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
    size = hint(volume(load.axes))
    return affine(load.offset) is not None and size <= hint(load.buffer.size)


def _expanded(load: Load, axes: Sequence[Axis], copies: list[Nest]) -> Term:
    own = indices(*extents_of(axes))
    offset = substitute(load.offset, dict(zip(axes, own, strict=True)))
    copy = _add_copy(load.buffer, offset, own, copies)
    return terms.load(copy, ravel(axes, extents_of(axes)), load.mask)


def _add_copy(source: Buffer, offset: Index, axes: tuple[Axis, ...], copies: list[Nest]) -> Buffer:
    copy = Buffer(source.dtype, volume(axes))
    value = terms.load(source, offset, bounds_mask([offset], [source.size]))
    copies.append(Nest(axes, (), (Store(copy, ravel(axes, extents_of(axes)), value),)))
    return copy


def _reading(nest: Nest, replaced: dict[Term, Term]) -> Nest:
    if not replaced:
        return nest
    by = Substitution({}, given=replaced)
    return replace(nest, stores=tuple([store.substituted(by) for store in nest.stores]))
