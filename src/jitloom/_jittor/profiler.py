"""`jt.profiler`: a profile with Jittor's switches and columns."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager

from jitloom._engine.backends.kernel_cache import kernel_cache
from jitloom._engine.backends.settings import KernelTiming
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._jittor.log import LOG
from jitloom.insight._profile import KernelProfile, Profile, profile

COLUMNS = (
    *("Name", "FileName", "Count", "TotalTime", "AvgTime", "MinTime", "MaxTime"),
    *("Input", "Output", "InOut", "Compute"),
)


class Profiler:
    """Times kernels between `start` and `stop`."""

    def __init__(self) -> None:
        self._profile = Profile()
        self._marks: dict[str, KernelProfile] = {}
        self._warmup = self._rerun = self._record_shape = 0
        """The flags `profiler_warmup`, `profiler_rerun` and `profiler_record_shape`."""

    @property
    def enabled(self) -> bool:
        return self._profile._enabled_at is not None

    @enabled.setter
    def enabled(self, wanted: bool) -> None:
        self._profile._enable(wanted)
        OBSERVERS.repeats = (self._warmup, self._rerun) if wanted else (0, 0)

    def start(self, warmup: int = 0, rerun: int = 0) -> None:
        """Forget earlier timings, and time each kernel that runs from now on.

        Each first runs `warmup` times untimed, and is then timed `rerun` + 1 times. A 0 stands for
        the flag `profiler_warmup` or `profiler_rerun`.
        """
        repeats = operator.index(warmup or self._warmup), operator.index(rerun or self._rerun)
        if min(repeats) < 0:
            raise ValueError(f"The profiler's warmup and rerun cannot be negative: {repeats}.")
        self.stop()
        self._profile, self._marks = Profile(), {}
        self.enabled, OBSERVERS.repeats = True, repeats

    def stop(self) -> None:
        self.enabled = False

    def report(self, sort_key: str = "TotalTime") -> list[list[str]]:
        """Log a table, and return the column names and then a row for each kernel, largest first.

        Times are in nanoseconds. The last four columns are bytes or operations per second.
        FileName is a file that holds the kernel's source.
        """
        if sort_key not in COLUMNS[2:]:
            raise ValueError(f"report got sort_key={sort_key!r}; use one of {COLUMNS[2:]}.")
        marks = (f"{mark.name} {mark.nanoseconds / 1e6:.3f} ms" for mark in self._marks.values())
        LOG.i("\n".join([self._profile.table(limit=None), *marks]))
        column = COLUMNS.index(sort_key) - 2
        kernels = [*self._profile.kernels, *self._marks.values()]
        kernels.sort(key=lambda kernel: -_figures(kernel)[column])
        sources = {kernel.source for kernel in kernels}
        files = {source: str(kernel_cache().store([], source.encode())) for source in sources}
        rows = [[self._name(k), files[k.source], *map(str, _figures(k))] for k in kernels]
        return [list(COLUMNS), *rows]

    def _name(self, kernel: KernelProfile) -> str:
        return f"{kernel.name} {kernel.signature}".strip() if self._record_shape else kernel.name

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write each launch in Chrome's trace format, which Perfetto opens."""
        self._profile.save_trace(path)


def _figures(kernel: KernelProfile) -> list[int]:
    """The columns from Count on."""
    elapsed, read, written = kernel.nanoseconds, kernel.bytes_read, kernel.bytes_written
    times = elapsed, elapsed // kernel.count, kernel.fastest, kernel.slowest
    amounts = read, written, read + written, kernel.operations
    return [kernel.count, *times, *(n * 10**9 // max(elapsed, 1) for n in amounts)]


profiler = Profiler()
"""Times kernels between `start` and `stop`, for a `report` in Jittor's columns."""


@contextmanager
def profile_mark(mark_name: str) -> Iterator[None]:
    """While the profiler runs, give its report a row that sums the kernels of this block."""
    if not profiler.enabled:
        yield
        return
    with profile() as marked:
        yield
    name = f"Marks: {mark_name}"
    figures = [(k.nanoseconds, k.bytes_read, k.bytes_written, k.operations) for k in marked.kernels]
    sums = map(sum, zip((0, 0, 0, 0), *figures, strict=True))
    mark = profiler._marks.setdefault(name, KernelProfile(name, "", "", "", [], ""))
    mark._add(KernelTiming(name, "", *sums))
