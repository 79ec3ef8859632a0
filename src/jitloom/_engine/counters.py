"""Process-wide counts of the work that the caches exist to avoid."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    traces: int = 0
    plans: int = 0
    compiles: int = 0
    launches: int = 0
    flushes: int = 0


COUNTERS = Counters()
