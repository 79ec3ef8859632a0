"""Software prefetching of the large arrays whose next use the hardware does not predict."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jitloom._engine.compiler.loop_passes.simd_schedule import Prefetch, SimdSchedule
from jitloom._engine.compiler.nest import Store, schedule_pass
from jitloom._engine.compiler.target import SimdTarget
from jitloom._engine.compiler.terms import Load, indirect_terms, is_inner
from jitloom._engine.ir.algebra import ceildiv, substitute
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    axes_of,
    coefficients,
    hint,
    is_size,
    step_hint,
    stride_along,
)

Access = Load | Store


@schedule_pass
def prefetch(old: SimdSchedule, target: SimdTarget) -> SimdSchedule:
    if old.nest.vector is None or not (old.nest.inner or old.epilogue_of):
        return old
    planner = _Planner(old, old.nest.vector, target)
    in_row = tuple(planner.in_epilogue() if old.epilogue_of else planner.in_row())
    in_sweeps = tuple(tuple(planner.in_sweep(n)) for n in range(len(old.nest.sweeps)))
    return replace(old, row_prefetches=in_row, sweep_prefetches=in_sweeps * any(in_sweeps))


class _Planner:
    def __init__(self, schedule: SimdSchedule, vector: Axis, target: SimdTarget) -> None:
        self.schedule, self.nest, self.vector, self.target = schedule, schedule.nest, vector, target
        is_short = hint(self.nest.reduction_length) <= target.max_window
        self.is_window = len(self.nest.inner) > 1 and not self.nest.split and is_short
        self.streams = [x for x in self.nest.accesses if self.is_stream(x, vector)]

    def is_stream(self, access: Access, along: Axis) -> bool:
        is_large = hint(access.buffer.nbytes) >= self.target.min_prefetched_bytes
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
