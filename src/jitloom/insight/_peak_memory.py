"""The most memory that a block had in use, by the lines that made the arrays."""

from __future__ import annotations

import gc as collector
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.memory import Memory
from jitloom._engine.runtime.executable import PlanRun
from jitloom._engine.runtime.value import LOCK, Value
from jitloom._engine.tensor.context import PLACEMENT
from jitloom.insight import _origins
from jitloom.insight._observers import measuring, observe_runs
from jitloom.insight._tables import MAX_ROWS, in_units, split_at, table


@dataclass
class LineMemory:
    """What one line of the program accounted for at the peak."""

    line: str
    """As "file:line", or empty for the arrays that no line is known for."""
    held_bytes: int = 0
    """In arrays that outlive a flush: inputs, parameters, results, saved activations."""
    temporary_bytes: int = 0
    """In arrays that pass from kernel to kernel within a flush."""
    arrays: int = 0

    @property
    def nbytes(self) -> int:
        return self.held_bytes + self.temporary_bytes


class MemoryProfile:
    """What `profile_memory` has measured. Printing it gives the table by line."""

    def __init__(self, device: Device) -> None:
        self.peak_bytes = 0
        self.lines: list[LineMemory] = []
        """The largest come first. They leave out gaps, and what a device keeps for itself."""
        self._device = device
        self._widest: PlanRun | None = None
        """The run with the most temporary bytes, which has sized the arena that all runs share."""
        self._arena_bytes = 0

    def table(self, limit: int | None = MAX_ROWS) -> str:
        """A row for each of the largest `limit` lines."""
        shown, rest = split_at(self.lines, limit)
        rows = [
            [
                *self._share(each.nbytes),
                *(in_units(each.held_bytes), in_units(each.temporary_bytes), str(each.arrays)),
                *(_origins.short_line(each.line) or "(unknown)", _origins.source_at(each.line)),
            ]
            for each in shown
        ]
        others = {
            f"({len(rest):,} more)": sum(each.nbytes for each in rest),
            "(other)": self.peak_bytes - sum(each.nbytes for each in self.lines),
        }
        rows += [[*self._share(n), "", "", "", name, ""] for name, n in others.items() if n]
        header = "total", "%", "held", "temporary", "arrays", "line", "source"
        summary = f"The peak on {self._device.name} was {in_units(self.peak_bytes)}."
        return f"{summary}\n{table(header, rows, figures=5)}"

    def __repr__(self) -> str:
        return self.table()

    def _share(self, nbytes: int) -> tuple[str, str]:
        return in_units(nbytes), f"{100 * nbytes / max(self.peak_bytes, 1):.1f}"

    def _enable(self, wanted: bool) -> None:
        with LOCK:
            if wanted:
                self._device.release_cache()  # the arena of an earlier plan is not the block's
            observe_runs(self._around, wanted)
            self._measure()

    @contextmanager
    def _around(self, run: PlanRun) -> Iterator[None]:
        yield
        if run.device.pool is self._device.pool:
            if (nbytes := run.plan.temporary_bytes(run.sizes)) > self._arena_bytes:
                self._widest, self._arena_bytes = run, nbytes
            self._measure()

    def _measure(self) -> None:
        """Only a new peak is taken apart, since that scans Python's heap."""
        pool = self._device.pool
        if pool.used_bytes <= self.peak_bytes:
            return
        self.peak_bytes = pool.used_bytes
        lines: dict[str, LineMemory] = {}

        def counted_for(line: str) -> LineMemory:
            entry = lines.setdefault(line, LineMemory(line))
            entry.arrays += 1
            return entry

        for value in self._held():
            nbytes = math.prod(value.type.shape) * value.type.dtype.itemsize
            counted_for(_origins.line_of(value.site)).held_bytes += nbytes
        if self._widest is not None:
            fused = _origins.fused_ops(self._widest)
            for each in _origins.peak_temporaries(self._widest):
                line = _origins.line_of(fused[each.writer].site)
                counted_for(line).temporary_bytes += each.nbytes
        self.lines = sorted(lines.values(), key=lambda each: -each.nbytes)

    def _held(self) -> list[Value]:
        """A value for each block in use: the newest, where one was written over another."""
        newest = {}
        for value in sorted(live_instances(Value), key=attrgetter("serial")):
            memory = getattr(value, "memory", None)
            if isinstance(memory, Memory) and memory.pool is self._device.pool:
                newest[memory.address] = value
        return list(newest.values())


@contextmanager
def profile_memory() -> Iterator[MemoryProfile]:
    """Find the most memory that is in use on the current device during a block, and what for.

    What is pending is computed before the block and again at its end.
    """
    measured = MemoryProfile(PLACEMENT.device)
    with measuring(measured._enable):
        yield measured


def _with_subclasses(kind: type) -> list[type]:
    direct: list[type] = kind.__subclasses__()
    return [kind, *(each for sub in direct for each in _with_subclasses(sub))]


def live_instances(*kinds: type) -> list[Any]:
    """Every instance, found through its reference to its class: recording keeps no count."""
    classes = [each for kind in kinds for each in _with_subclasses(kind)]
    return [each for each in collector.get_referrers(*classes) if type(each) in classes]
