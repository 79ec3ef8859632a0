"""What a nest should prefetch: the large arrays whose next use the processor does not foresee."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jitloom._engine.compiler.nest import Nest, Store
from jitloom._engine.compiler.terms import Buffer, Load, data_in, is_inner
from jitloom._engine.devices.cpu.routines import TILE_ROWS
from jitloom._engine.devices.host_memory import CACHE_LINE
from jitloom._engine.ir.algebra import ceildiv, substitute
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    coefficients,
    hint,
    product,
    step_hint,
    stride_along,
)

LEAST_BYTES = 1 << 19
NEAR_BYTES = 1 << 16
LONGEST_WINDOW = 64
WINDOW_LEAD_BYTES = 4096

Access = TypeVar("Access", bound=Load | Store)
Prefetch = tuple[Buffer, Index]


def in_sweep(nest: Nest, sweep: int, step: int) -> list[Prefetch]:
    """At each element: further along a walk across the grain, or in the next row while this one
    is swept in the cache."""
    if nest.vector is None or not nest.inner or _is_window(nest):
        return []
    loads = [x for x in _streams(nest, nest.loads) if x.axes >= {*nest.inner} and not x.mask]
    if not is_inner(nest.vector):
        return _by_line((x, _across(nest, x, step)) for x in loads) if sweep == 0 else []
    if sweep != max(len(nest.sweeps) // 2, 1) or not nest.outer:
        return []
    return _by_line((x, stride_along(x.offset, nest.outer[-1])) for x in loads)


def in_row(nest: Nest) -> list[Prefetch]:
    """Before the sweeps of a sliding window: ahead of its new taps, and ahead of its result."""
    if nest.vector is None or is_inner(nest.vector) or not _is_window(nest):
        return []
    found: list[tuple[Load | Store, Index | None]] = []
    for access in _streams(nest, nest.accesses):
        lead = WINDOW_LEAD_BYTES // access.buffer.dtype.itemsize
        for taps in itertools.product(*(_new_taps(nest, access.offset, a) for a in nest.inner)):
            at = substitute(access.offset, dict(zip(nest.inner, taps, strict=True)))
            found.append((access, at - access.offset + lead))
    return _by_line(found)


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
    for access in accesses:
        is_large = hint(access.buffer.nbytes) >= LEAST_BYTES
        is_foreseeable = not any(data_in([access.offset]))
        if is_large and is_foreseeable and stride_along(access.offset, nest.vector) == 1:
            yield access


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
