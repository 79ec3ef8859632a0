"""Keeps Python's cycle collector from walking graphs that reference counts will free anyway.

Whatever outlives two young collections counts toward a full one, which walks the whole heap. Left
alone, those take a quarter of a long step. Thresholds change only for the length of a call: a
model's, a backward pass, or planning. Between calls, a full collection is put off if the last one
found nothing, for as long as memory does not grow.
"""

from __future__ import annotations

import gc
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jitloom._engine.backends.memory import ALLOCATION_METER
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.purity import intrinsic, opaque

PLANNING_THRESHOLD, RECORDING_THRESHOLD = 10_007, 200_003
"""In objects. Nobody else would choose these numbers, so they show whose setting is in force."""
GROWTH, MAX_POSTPONED = 96 << 20, 200
"""Cycles may hold memory, which shows as growth in bytes, or files, which do not."""
FROZEN_BY_PYTHON = 1000
"""It freezes some hundreds of its own objects. A program's `gc.freeze` takes far more."""
PAGE_COUNTS = Path("/proc/self/statm")


def resident_bytes() -> int:
    return int(PAGE_COUNTS.read_bytes().split()[1]) * mmap.PAGESIZE


@opaque
@intrinsic
class Collector:
    __slots__ = (
        "_count",
        "_full",
        "_limit",
        "_postponed",
        "_refused_at",
        "_usual",
        "is_deferred",
        "is_planning",
    )

    def __init__(self) -> None:
        self.is_deferred = self.is_planning = False
        self._usual = gc.get_threshold()
        self._count = self._postponed = 0
        self._full: dict[str, int] = {}
        """The statistics of full collections, as last seen."""
        self._limit = 0
        """The memory that calls for the next one."""
        self._refused_at = 0
        """The count of middle collections at which it last let one come. Looking again is slow."""

    def defer(self) -> None:
        """While a graph is recorded. A nested caller that finds it `is_deferred` does nothing."""
        if not CAPTURES:  # a capture that gives up would not come to `resume`
            self.is_deferred = True
            self.apply()

    def resume(self) -> None:
        self.is_deferred = False
        self.apply()

    def apply(self) -> None:
        found = gc.get_threshold()
        if found[0] != RECORDING_THRESHOLD and found[0] != PLANNING_THRESHOLD:
            self._usual = found
        young, middle, old = self._usual
        if young and self.is_planning:
            young, middle, old = PLANNING_THRESHOLD, 1 << 30, 1 << 30
        elif young and self.is_deferred:
            young = RECORDING_THRESHOLD
        gc.set_threshold(young, middle, old)

    def between_graphs(self) -> None:
        """Few young objects are alive now, so collect them if that is due, or soon will be."""
        young, count, aged = gc.get_count()
        if aged > 2 and self.postpone_full_collection():
            return
        is_due = count > self._count and 2 * count - self._count > self._usual[1]
        if (is_due or young > self._usual[0]) and self._usual[0] and gc.isenabled():
            gc.collect(int(is_due))
        self._count = 0 if is_due else count

    def postpone_full_collection(self) -> bool:
        """Python counts all objects that have aged toward it, though a graph's have died since."""
        aged = gc.get_count()[2]
        is_near = aged > 2 and aged != self._refused_at and self._usual[0] and gc.isenabled()
        if not (is_near and PAGE_COUNTS.exists()):
            return False
        self._refused_at = aged
        memory = resident_bytes() + ALLOCATION_METER.bytes_held
        if (full := gc.get_stats()[-1]) != self._full:
            found_cycles = self._full and self._full["collected"] < full["collected"]
            self._full, self._postponed = full, 0
            self._limit = 0 if found_cycles else memory + GROWTH
        if memory > self._limit or self._postponed >= MAX_POSTPONED:
            return False
        if gc.get_freeze_count() > FROZEN_BY_PYTHON:
            self._limit = 0
            return False
        gc.collect(1)
        gc.freeze()  # the only way to reset the counts; with no young object left, it does no more
        gc.unfreeze()
        self._postponed, self._count, self._refused_at = self._postponed + 1, 0, 0
        return True


COLLECTOR = Collector()
os.register_at_fork(after_in_child=COLLECTOR.resume)


@contextmanager
def young_collections_only() -> Iterator[None]:
    """What survives a moment of planning lasts to its end, so older objects need no scan."""
    before = COLLECTOR.is_planning
    try:
        COLLECTOR.is_planning = True
        COLLECTOR.apply()
        yield
    finally:
        COLLECTOR.is_planning = before
        COLLECTOR.apply()
