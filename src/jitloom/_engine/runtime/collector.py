"""Keeps Python's cycle collector from walking graphs that reference counts will free anyway.

Whatever outlives two young collections counts toward a full one, which walks the whole heap.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

PLANNING_THRESHOLD = 10_000


@contextmanager
def collecting_only_the_young() -> Iterator[None]:
    """What survives a moment of planning lasts to its end, so older objects need no look."""
    before = gc.get_threshold()
    try:
        gc.set_threshold(before[0] and PLANNING_THRESHOLD, 1 << 30, 1 << 30)
        yield
    finally:
        gc.set_threshold(*before)


class Collector:
    def __init__(self) -> None:
        self._count = 0

    def between_graphs(self) -> None:
        """Collect the middle generation while it is small, if the next graph would make it due."""
        count = gc.get_count()[1]
        if (
            count > self._count
            and 2 * count - self._count > gc.get_threshold()[1]
            and gc.isenabled()
        ):
            gc.collect(1)
            count = 0
        self._count = count


COLLECTOR = Collector()
