"""A snapshot of the engine's counters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from jitloom._engine.counters import COUNTERS


@dataclass(frozen=True)
class Stats(Mapping[str, int]):
    """Counts since the process began. Read them as attributes or keys; subtract two to compare."""

    traces: int
    """Composite bodies that were run in Python."""
    plans: int
    """Graphs that went through the compiler's passes."""
    compiles: int
    """Kernels that were in neither the memory nor the disk cache."""
    launches: int
    """Kernels that were run."""
    flushes: int

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __sub__(self, earlier: Stats) -> Stats:
        return Stats(**{name: count - earlier[name] for name, count in self.items()})


def stats() -> Stats:
    """How many traces, plans, compiles, kernel launches and flushes there have been so far."""
    return Stats(**asdict(COUNTERS))
