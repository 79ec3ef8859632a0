"""Keeps Python's cycle collector from walking graphs that reference counts will free anyway.

Whatever outlives two young collections counts toward a full one, which walks the whole heap. Left
alone, those take a third of a long step.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

PLANNING_THRESHOLD = 10_000
RECORDING_THRESHOLD = 200_003
"""In objects. Nobody else would choose this number, so it shows whose setting is in force."""


@contextmanager
def collecting_only_the_young() -> Iterator[None]:
    """What survives a moment of planning lasts to its end, so older objects need no look."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and PLANNING_THRESHOLD, 1 << 30, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class Collector:
    """Waits while a long graph is recorded, and looks at what is left once that has run."""

    def __init__(self) -> None:
        self._usual = 0

    def wait(self) -> None:
        young = gc.get_threshold()[0]
        if 0 < young < RECORDING_THRESHOLD:
            self._usual = young
            gc.set_threshold(RECORDING_THRESHOLD)

    def resume(self) -> None:
        if self._usual and gc.get_threshold()[0] == RECORDING_THRESHOLD:
            gc.set_threshold(self._usual)


COLLECTOR = Collector()
