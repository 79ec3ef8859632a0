"""Keeps Python's cycle collector from walking graphs that reference counts will free anyway.

Whatever outlives two young collections counts toward a full one, which walks the whole heap. Left
alone, those take a quarter of a long step. Thresholds change only for the length of a call: a
model's, a backward pass, or planning.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.purity import intrinsic, opaque

PLANNING_THRESHOLD, RECORDING_THRESHOLD = 10_007, 200_003
"""In objects. Nobody else would choose these numbers, so they show whose setting is in force."""


@opaque
@intrinsic
class Collector:
    __slots__ = ("_count", "_usual", "is_deferred", "is_planning")

    def __init__(self) -> None:
        self.is_deferred = self.is_planning = False
        self._usual = gc.get_threshold()
        self._count = 0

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
        young, count, _ = gc.get_count()
        is_due = count > self._count and 2 * count - self._count > self._usual[1]
        if (is_due or young > self._usual[0]) and self._usual[0] and gc.isenabled():
            gc.collect(int(is_due))
        self._count = 0 if is_due else count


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
