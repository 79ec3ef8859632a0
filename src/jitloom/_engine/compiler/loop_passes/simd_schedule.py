"""The schedule of a nest on a CPU, and the passes that fill it in."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitloom._engine.compiler.lanes import transposable, window_vectors
from jitloom._engine.compiler.loop_passes.register_blocking import block_for_vectors
from jitloom._engine.compiler.nest import Kernel, LoopProgram, Nest, Schedule, Store, schedule_pass
from jitloom._engine.compiler.target import SimdTarget
from jitloom._engine.compiler.terms import (
    Accumulator,
    Apply,
    Buffer,
    Load,
    Predicate,
    Term,
    indirect_terms,
    is_inner,
)
from jitloom._engine.ir.algebra import NEVER, ceildiv, divide_exactly, mask_of, substitute
from jitloom._engine.ir.elementwise import EXPENSIVE
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    Mask,
    axes_of,
    coefficients,
    hint,
    is_size,
    product,
    step_hint,
    stride_along,
    volume,
)
from jitloom._engine.ir.sizes import as_size

Access = Load | Store
Prefetch = tuple[Buffer, Index]


class Interior(NamedTuple):
    """The rows whose windows lie wholly inside their arrays. They get loops without masks."""

    where: Mask
    """Of the outer axes, and alike in every lane."""
    implied: frozenset[Index]
    """The conditions that then hold at every tap."""
    unrolled: tuple[Axis, ...] = ()

    def __repr__(self) -> str:
        return f"({len(self.implied)} masks dropped, unrolled={self.unrolled})"


class Cached(NamedTuple):
    """A term that a row keeps in scratch memory, rather than compute it again in a later sweep."""

    term: Term
    sweep: int
    """The one that computes it."""
    scratch_offset: int

    def __repr__(self) -> str:
        return f"{getattr(self.term, 'op', self.term.dtype)} from sweep {self.sweep}"


@dataclass(frozen=True, repr=False)
class SimdSchedule(Schedule):
    lanes: int = 0
    epilogue_of: Buffer | None = None
    """The library call's result, which the nest then reads from a block in cache."""
    blocked_vectors: int = 1
    """Along an outer vector axis."""
    is_tile: bool = False
    """Whether its accumulators are the outer product of a few vectors and a few scalars."""
    adds_by_fma: bool = False
    """Whether sums run on the multipliers, which give the same bits and would else stand idle."""
    transposed: tuple[Load, ...] = ()
    """The loads that are transposed in registers. A task then takes a band of `lanes` rows."""
    task_axes: tuple[Axis, ...] = ()
    """Threads divide the points of these among them."""
    segment: int | None = None
    """If the vector axis is among those, how much of it a task takes."""
    split_length: Index | None = None
    """How much of the first inner loop each split of a reduction takes."""
    has_main_loop: bool = True
    """Whether the vector axis may have a whole step."""
    cached: tuple[Cached, ...] = ()
    interior: Interior | None = None
    unroll_factor: int = 1
    row_prefetches: tuple[Prefetch, ...] = ()
    sweep_prefetches: tuple[tuple[Prefetch, ...], ...] = ()

    @property
    def step(self) -> int:
        """Of the loop along the vector axis."""
        return self.lanes * self.blocked_vectors

    @property
    def tasks(self) -> Index:
        return volume(self.task_axes)


def choose_lanes(program: LoopProgram, target: SimdTarget) -> LoopProgram:
    """Start each schedule, with the width of its vectors and the dtype of its accumulators."""

    def scheduled(kernel: Kernel, nest: Nest) -> SimdSchedule:
        if kernel.extern:
            nest = replace(nest, vector=nest.outer[-1])
        elif _scatters_in_long_runs(nest, target):
            nest = replace(nest, vector=nest.inner[-1])
        elif _scatters_across_rows(nest):
            nest = replace(nest, vector=None)
        lanes = _lanes_for(nest, target.lanes)
        result = kernel.extern.buffer if kernel.extern else None
        is_long = _has_long_sums(nest, lanes, target)
        return SimdSchedule(nest, float64_sums=is_long, lanes=lanes, epilogue_of=result)

    return program.with_schedules(scheduled)


def _is_expensive(term: Term) -> bool:
    return isinstance(term, Apply) and term.op.cost >= EXPENSIVE


def _scatters_in_long_runs(nest: Nest, target: SimdTarget) -> bool:
    """Whether its last ordered loop fills vectors, and no other has adjacent places to update."""
    if not (nest.base and nest.inner) or 2 * hint(nest.inner[-1].extent) < target.lanes:
        return False
    return nest.vector is None or stride_along(nest.stores[0].offset, nest.vector) != 1


def _scatters_across_rows(nest: Nest) -> bool:
    """Each lane would then have a cache line of its own, which only expensive ops repay."""
    if not (nest.base and nest.inner and nest.vector) or any(map(_is_expensive, nest.terms)):
        return False
    return stride_along(nest.stores[0].offset, nest.vector) != 1


def _lanes_for(nest: Nest, lanes: int) -> int:
    """Half as many for 64-bit work: a vector that takes two registers is spilled."""
    axis = nest.vector
    wide = [
        t
        for t in nest.terms
        if t.dtype.itemsize == 8
        and (isinstance(t, Accumulator) or (axis in t.axes if axis else t.axes))
    ]
    is_wide = any(isinstance(t, Accumulator) or t.dtype.is_float or _is_expensive(t) for t in wide)
    if axis and wide and not is_wide:  # a shuffled load may read only one register past the end
        apart = [x for x in nest.loads if stride_along(x.offset, axis) != 1]
        windows = [x for x in apart if window_vectors(x.offset, axis, lanes)]
        is_wide = any(x in wide for x in windows + transposable(nest, axis, lanes))
    return max(lanes // 2, 4) if is_wide or (wide and axis is None) else lanes


def _has_long_sums(nest: Nest, lanes: int, target: SimdTarget) -> bool:
    length = nest.reduction_length
    partial_sums = nest.splits * (lanes if nest.vector and is_inner(nest.vector) else 1)
    # Where data is reused, arithmetic is the cost; such a sum is as exact as a matmul's.
    if hint(nest.points) >= 8 * max(hint(access.buffer.size) for access in nest.accesses):
        partial_sums *= 8
    return not isinstance(length, int) or length > target.max_float32_sum * partial_sums


@schedule_pass
def block_registers(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    if not old.nest.inner:
        return old
    nest, rows, count, is_tile = block_for_vectors(old.nest, old.lanes, target)
    new = replace(old, nest=nest, blocked_rows=rows, blocked_vectors=count, is_tile=is_tile)
    is_busy = any(len(each.accumulators) >= target.max_accumulators for each in nest.sweeps[:1])
    return replace(new, adds_by_fma=is_busy)


@schedule_pass
def transpose_tiles(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    vector = None if old.epilogue_of else old.nest.vector
    loads = vector and transposable(old.nest, vector, old.lanes)
    return replace(old, transposed=tuple(loads)) if loads else old


@schedule_pass
def partition(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    """Divide the outer loops into tasks, and the vector axis into whole steps and a tail."""
    nest, vector, step = old.nest, old.nest.vector, old.step
    axes, segment, split_length = [axis for axis in nest.outer if axis != vector], None, None
    if old.transposed:
        axes[-1] = Axis("band", ceildiv(axes[-1].extent, old.lanes))
    if vector and not is_inner(vector):
        row = max(hint(nest.reduction_length) // nest.splits, 1)
        length = max(target.task_elements // row // step, 1) * step
        if not (axes and isinstance(vector.extent, int) and vector.extent <= length):
            axes.append(Axis("segment", ceildiv(vector.extent, segment := length)))
    if nest.split and nest.inner:
        unit = old.lanes if nest.inner[0] == vector else 1
        split_length = ceildiv(nest.inner[0].extent, nest.split.extent * unit) * unit
    extent = vector.extent if vector else step
    new = replace(
        old,
        has_main_loop=not isinstance(extent, int) or extent >= step,
        has_tail=divide_exactly(extent, step) is None,
        split_length=split_length,
    )
    return new if old.epilogue_of else replace(new, task_axes=tuple(axes), segment=segment)


@schedule_pass
def cache_subexpressions(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    """Keep the costly terms that several sweeps of a row need, such as a softmax's exponentials."""
    nest = old.nest
    if len(nest.sweeps) < 2:
        return old
    first_sweep: dict[Term, int] = {}
    cached: list[Term] = []

    def is_new(term: Term, seen: set[Term]) -> bool:
        return term not in seen and term not in cached and any(map(is_inner, term.axes))

    def cost(term: Term, seen: set[Term]) -> int:
        if not is_new(term, seen):
            return 0
        seen.add(term)
        own = term.op.cost if isinstance(term, Apply) else 0
        return own + sum(cost(each, seen) for each in term.inputs)

    def visit(roots: Sequence[Term], sweep: int, seen: set[Term]) -> None:
        for term in (term for term in roots if is_new(term, seen)):
            seen.add(term)
            is_repeated = first_sweep.setdefault(term, sweep) < sweep
            fits = is_repeated and len(cached) < target.max_cached_terms
            if fits and cost(term, set()) >= target.min_cached_cost:
                cached.append(term)
            else:
                visit(term.inputs, sweep, seen)

    for number, sweep in enumerate(nest.sweeps):
        visit(sweep.roots, number, set())
    steps = product(ceildiv(a.extent, old.lanes if a == nest.vector else 1) for a in nest.inner)
    if not cached or as_size(steps) > target.max_cached_steps:
        return old
    stride = (target.max_cached_steps + 1) * 128  # the bytes of the widest vector
    slots = (Cached(term, first_sweep[term], n * stride) for n, term in enumerate(cached))
    return replace(old, cached=tuple(slots))


@schedule_pass
def peel_loops(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    """Peel the rows at a sliding window's edges off the interior, which then needs no masks."""
    nest = old.nest
    if nest.split or len(nest.sweeps) != 1 or hint(nest.points) < target.min_peeled_points:
        return old
    conditions = {c for t in nest.terms if isinstance(t, Load | Predicate) for c in t.mask}
    worst = {each: least for each in conditions if (least := _at_worst_tap(each, nest)) is not None}
    where = mask_of(worst.values())
    return old if where in ((), NEVER) else replace(old, interior=Interior(where, frozenset(worst)))


def _at_worst_tap(condition: Index, nest: Nest) -> Index | None:
    """Its value at the tap that is nearest to failing, if that tap is always the same."""
    axes = axes_of(condition)
    if nest.vector in axes or not any(map(is_inner, axes)) or any(indirect_terms([condition])):
        return None
    taps: dict[Axis, Index] = {}
    for tap in filter(is_inner, axes):
        stride = stride_along(condition, tap)
        if not isinstance(stride, int):
            return None
        taps[tap] = 0 if stride > 0 else tap.extent - 1
    return substitute(condition, taps)


@schedule_pass
def unroll(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    """The innermost loop if it is very short, and in an interior the next one too."""
    nest, limit = old.nest, target.max_unrolled_trips
    last_two = (axis for axis in nest.inner[-2:] if axis != nest.vector)
    short = tuple(a for a in last_two if isinstance(a.extent, int) and a.extent <= limit)
    if not short:
        return old
    innermost = tuple(axis for axis in short if axis == nest.inner[-1])
    interior = old.interior and old.interior._replace(unrolled=short)
    return replace(old, unrolled=innermost, interior=interior, unroll_factor=limit)


@schedule_pass
def prefetch(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    """Prefetch the large arrays whose next use the hardware does not predict."""
    if old.nest.vector is None or not (old.nest.inner or old.epilogue_of):
        return old
    prefetcher = _Prefetcher(old, old.nest.vector, target)
    in_row = tuple(prefetcher.in_epilogue() if old.epilogue_of else prefetcher.in_row())
    in_sweeps = tuple(tuple(prefetcher.in_sweep(n)) for n in range(len(old.nest.sweeps)))
    return replace(old, row_prefetches=in_row, sweep_prefetches=in_sweeps * any(in_sweeps))


class _Prefetcher:
    def __init__(self, schedule: SimdSchedule, vector: Axis, target: SimdTarget) -> None:
        self.schedule, self.nest, self.vector, self.target = schedule, schedule.nest, vector, target
        is_short = hint(self.nest.reduction_length) <= target.max_window
        self.is_window = len(self.nest.inner) > 1 and not self.nest.split and is_short
        self.streams = [x for x in self.nest.accesses if self.is_stream(x, vector)]

    def is_stream(self, access: Access, along: Axis) -> bool:
        target, is_epilogue = self.target, self.schedule.epilogue_of is not None
        least = target.min_prefetched_in_epilogue if is_epilogue else target.min_prefetched_bytes
        is_large = hint(access.buffer.nbytes) >= least
        is_direct = is_large and not any(indirect_terms([access.offset]))
        return is_direct and stride_along(access.offset, along) == 1

    def in_epilogue(self) -> Iterable[Prefetch]:
        """Its accesses come in bursts between the strips, so each fetches two strips ahead."""
        row, ahead = self.nest.outer[1], 2 * self.target.gemm_tile_rows
        result = self.schedule.epilogue_of
        streams = (x for x in self.streams if x.buffer is not result or isinstance(x, Store))
        return self.by_line((x, (stride_along(x.offset, row) or 0) * ahead) for x in streams)

    def in_row(self) -> Iterator[Prefetch]:
        """Before the sweeps of a tile or a window: ahead of its result, and of its new taps."""
        schedule, vector, line = self.schedule, self.vector, self.target.cache_line
        if is_inner(vector) or not (schedule.is_tile or self.is_window):
            return
        vectors: dict[Prefetch, None] = {}
        for access in self.streams:
            taps = [tap for tap in self.nest.inner if tap in axes_of(access.offset)]
            if not (taps and schedule.is_tile):
                for new in itertools.product(*(self.new_taps(access.offset, t) for t in taps)):
                    offset = substitute(access.offset, dict(zip(taps, new, strict=True)))
                    vectors[access.buffer, offset] = None
        # The loops hop through each run. Fetched in order, it wakes the hardware prefetcher too.
        for (buffer, first), *others in _contiguous_runs(vectors, vector):
            elements, size = (1 + len(others)) * schedule.lanes, buffer.dtype.itemsize
            start = first + vector * (max(elements // schedule.step, 1) - 1)
            start += self.target.prefetch_lead // size
            yield from ((buffer, start + n) for n in range(0, elements, line // size))

    def in_sweep(self, sweep: int) -> Iterable[Prefetch]:
        """At each element: ahead of a strided traversal, or in the next row during this one."""
        nest = self.nest
        if self.schedule.is_tile:
            return self.later_rows()
        if self.is_window:
            return ()
        streams = (x for x in self.streams if isinstance(x, Load) and not x.mask)
        loads = [load for load in streams if load.axes >= {*nest.inner}]
        if not is_inner(self.vector):
            return self.by_line((x, self.strided_distance(x)) for x in loads) if sweep == 0 else ()
        if sweep != max(len(nest.sweeps) // 2, 1) or not nest.outer:
            return ()
        return self.by_line((x, stride_along(x.offset, nest.outer[-1])) for x in loads)

    def later_rows(self) -> list[Prefetch]:
        """Where a tile's rows of scalars are contiguous, each step fetches part of later ones."""
        k = self.nest.inner[-1]
        loads = [x for x in self.nest.loads if self.vector not in x.axes and k in x.axes]
        if not loads or hint(k.extent) <= self.target.short_row:
            return []
        first, rows = loads[0], len(loads)
        is_dense = all(x.offset == first.offset + n * k.extent for n, x in enumerate(loads))
        ahead = first.offset + k * (rows - 1) + 2 * rows * k.extent
        return [(first.buffer, ahead)] if is_dense and self.is_stream(first, k) else []

    def new_taps(self, offset: Index, tap: Axis) -> range:
        """Those that the window before has not read."""
        extent, stride = hint(tap.extent), hint(stride_along(offset, tap) or 0)
        if stride <= 0:
            return range(1)
        moves = [
            step // stride for a in self.nest.outer if (step := step_hint(offset, a)) >= stride
        ]
        return range(max(extent - min(moves, default=1), extent - 2, 0), extent)

    def strided_distance(self, load: Load) -> Index | None:
        """To the next split, if that is near, and else to some later lanes."""
        nest, size = self.nest, load.dtype.itemsize
        if nest.split and (stride := stride_along(load.offset, nest.inner[0])):
            distance = ceildiv(nest.inner[0].extent, nest.split.extent) * stride
            if hint(distance) * size <= self.target.max_prefetch_distance:
                return distance
        is_read_once = hint(nest.points) <= hint(load.buffer.size)
        return 2 * max(self.schedule.step, self.target.cache_line // size) if is_read_once else None

    def by_line(self, distances: Iterable[tuple[Access, Index | None]]) -> Iterable[Prefetch]:
        """One for each cache line."""
        lines: dict[object, Prefetch] = {}
        for access, distance in distances:
            if distance:
                buffer, offset = access.buffer, access.offset + distance
                constant = hint(coefficients(offset).get((), 0))
                line = buffer, constant * buffer.dtype.itemsize // self.target.cache_line
                lines.setdefault(line, (buffer, offset))
        return lines.values()


def _contiguous_runs(vectors: Iterable[Prefetch], axis: Axis) -> list[list[Prefetch]]:
    """The vectors that together fill a range of memory as `axis` goes from end to end."""
    runs: list[list[Prefetch]] = []
    for buffer, offset in sorted(vectors, key=lambda each: hint(each[1])):
        for run in runs:
            gap = offset - run[-1][1]
            if run[-1][0] is buffer and is_size(gap) and hint(gap) <= hint(axis.extent):
                run.append((buffer, offset))
                break
        else:
            runs.append([(buffer, offset)])
    return runs
