"""Keeps Python's cycle collector from walking the whole heap over and over during planning."""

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
