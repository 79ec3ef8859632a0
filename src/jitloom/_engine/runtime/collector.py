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


def collect_between_graphs() -> None:
    """Collect the young now that few are alive, and so not in the middle of the next graph."""
    if gc.get_count()[1] > 1 and gc.isenabled():
        gc.collect(1)
