"""What a nest should prefetch: the large arrays whose next use the processor does not foresee."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jitloom._engine.backends.cpu.launch import TILE_ROWS
from jitloom._engine.backends.memory import CACHE_LINE
from jitloom._engine.compiler.loop_passes.register_blocking import Blocked
from jitloom._engine.compiler.nest import Nest, Store
from jitloom._engine.compiler.terms import Buffer, Load, indirect_terms, is_inner
from jitloom._engine.ir.algebra import ceildiv, substitute
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    axes_of,
    coefficients,
    hint,
    is_size,
    product,
    step_hint,
    stride_along,
)

LEAST_BYTES = 1 << 19
NEAR_BYTES = 1 << 16
LONGEST_WINDOW = 64
LEAD_BYTES = 4096
SHORT_ROW = 32
"""Rows of at most so many elements are read so nearly in order that the processor sees it."""

Access = TypeVar("Access", bound=Load | Store)
Prefetch = tuple[Buffer, Index]


def in_sweep(blocked: Blocked, sweep: int) -> list[Prefetch]:
    """At each element: further along a walk across the grain, or in the next row while this one
    is swept in the cache."""
    nest, _, step, is_tile = blocked
    if is_tile:
        return _later_rows(nest)
    if nest.vector is None or not nest.inner or _is_window(nest):
        return []
    loads = [x for x in _streams(nest, nest.loads) if x.axes >= {*nest.inner} and not x.mask]
    if not is_inner(nest.vector):
        return _by_line((x, _across(nest, x, step)) for x in loads) if sweep == 0 else []
    if sweep != max(len(nest.sweeps) // 2, 1) or not nest.outer:
        return []
    return _by_line((x, stride_along(x.offset, nest.outer[-1])) for x in loads)


def in_row(blocked: Blocked) -> list[Prefetch]:
    """Before the sweeps of a tile or a sliding window: ahead of its result, and of its new taps."""
    nest = blocked.nest
    if nest.vector is None or is_inner(nest.vector) or not (blocked.is_tile or _is_window(nest)):
        return []
    vectors: dict[Prefetch, None] = {}
    for access in _streams(nest, nest.accesses):
        taps = [tap for tap in nest.inner if tap in axes_of(access.offset)]
        if not (taps and blocked.is_tile):
            for new in itertools.product(*(_new_taps(nest, access.offset, tap) for tap in taps)):
                offset = substitute(access.offset, dict(zip(taps, new, strict=True)))
                vectors[access.buffer, offset] = None
    return [each for run in _runs(vectors, nest.vector) for each in _ahead_of(run, blocked)]


def _runs(vectors: Iterable[Prefetch], axis: Axis) -> list[list[Prefetch]]:
    """Those that together fill a stretch of memory as `axis` goes from end to end."""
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


def _ahead_of(run: list[Prefetch], blocked: Blocked) -> list[Prefetch]:
    """The loops hop through such a stretch. In order, the processor's own prefetcher joins in."""
    (buffer, first), vector = run[0], blocked.nest.vector
    assert vector is not None
    elements, size = len(run) * blocked.lanes, buffer.dtype.itemsize
    start = first + vector * (max(elements // blocked.step, 1) - 1) + LEAD_BYTES // size
    return [(buffer, start + n) for n in range(0, elements, CACHE_LINE // size)]


def _later_rows(nest: Nest) -> list[Prefetch]:
    """Where a tile's rows of numbers run on in memory, each step fetches a share of later ones."""
    depth = nest.inner[-1]
    loads = [x for x in nest.loads if nest.vector not in x.axes and depth in x.axes]
    if not loads:
        return []
    first, rows = loads[0], len(loads)
    run_on = all(x.offset == first.offset + n * depth.extent for n, x in enumerate(loads))
    if not (run_on and _is_stream(first, depth)) or hint(depth.extent) <= SHORT_ROW:
        return []
    return [(first.buffer, first.offset + depth * (rows - 1) + 2 * rows * depth.extent)]


def _new_taps(nest: Nest, offset: Index, tap: Axis) -> range:
    """Those that the window before has not read."""
    extent, stride = hint(tap.extent), hint(stride_along(offset, tap) or 0)
    if stride <= 0:
        return range(1)
    moves = [step // stride for a in nest.outer if (step := step_hint(offset, a)) >= stride]
    return range(max(extent - min(moves, default=1), extent - 2, 0), extent)


def in_epilogue(nest: Nest, tile: Buffer) -> list[Prefetch]:
    """Its accesses come in bursts between the strips, so each fetches two strips ahead."""
    row = nest.outer[1]
    streams = [
        a for a in _streams(nest, nest.accesses) if a.buffer is not tile or isinstance(a, Store)
    ]
    return _by_line((a, (stride_along(a.offset, row) or 0) * 2 * TILE_ROWS) for a in streams)


def _is_window(nest: Nest) -> bool:
    length = product(axis.extent for axis in nest.inner)
    return len(nest.inner) > 1 and not nest.part and hint(length) <= LONGEST_WINDOW


def _streams(nest: Nest, accesses: Iterable[Access]) -> Iterator[Access]:
    assert nest.vector is not None
    return (access for access in accesses if _is_stream(access, nest.vector))


def _is_stream(access: Load | Store, along: Axis) -> bool:
    is_large = hint(access.buffer.nbytes) >= LEAST_BYTES
    is_foreseeable = not any(indirect_terms([access.offset]))
    return is_large and is_foreseeable and stride_along(access.offset, along) == 1


def _across(nest: Nest, load: Load, step: int) -> Index | None:
    """To the next part, if that is near, and else to some later lanes."""
    first = nest.inner[0]
    if nest.part and (stride := stride_along(load.offset, first)):
        share = ceildiv(first.extent, nest.part.extent) * stride
        if hint(share) * load.dtype.itemsize <= NEAR_BYTES:
            return share
    is_read_once = hint(nest.points) <= hint(load.buffer.size)
    return 2 * max(step, CACHE_LINE // load.dtype.itemsize) if is_read_once else None


def _by_line(distances: Iterable[tuple[Load | Store, Index | None]]) -> list[Prefetch]:
    lines: dict[object, Prefetch] = {}
    for access, distance in distances:
        if distance:
            buffer, offset = access.buffer, access.offset + distance
            constant = hint(coefficients(offset).get((), 0))
            line = buffer, constant * buffer.dtype.itemsize // CACHE_LINE
            lines.setdefault(line, (buffer, offset))
    return list(lines.values())
