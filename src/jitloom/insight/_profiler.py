"""`jt.profiler`: the time and throughput of each kernel."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.devices.disk_cache import kernel_cache
from jitloom._engine.devices.settings import KernelTiming
from jitloom.insight._log import LOG
from jitloom.insight._observers import is_observing, observe

COLUMNS = (
    *("Name", "FileName", "Count", "TotalTime", "AvgTime", "MinTime", "MaxTime"),
    *("Input", "Output", "InOut", "Compute"),
)


@dataclass
class _Tally:
    fastest: int
    slowest: int = 0
    count: int = 0
    nanoseconds: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    operations: int = 0

    def add(self, timing: KernelTiming) -> None:
        self.fastest = min(self.fastest, timing.nanoseconds)
        self.slowest = max(self.slowest, timing.nanoseconds)
        self.count += 1
        self.nanoseconds += timing.nanoseconds
        self.bytes_read += timing.bytes_read
        self.bytes_written += timing.bytes_written
        self.operations += timing.operations

    def figures(self) -> list[int]:
        """The columns from Count on."""
        moved = self.bytes_read + self.bytes_written
        amounts = self.bytes_read, self.bytes_written, moved, self.operations
        times = self.nanoseconds, self.nanoseconds // self.count, self.fastest, self.slowest
        return [self.count, *times, *(n * 10**9 // max(self.nanoseconds, 1) for n in amounts)]


class Profiler:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}

    @property
    def enabled(self) -> bool:
        return is_observing(self._add)

    @enabled.setter
    def enabled(self, wanted: bool) -> None:
        observe(self._add, wanted)

    def start(self, warmup: int = 0, rerun: int = 0) -> None:
        """Forget earlier timings, and time each kernel that runs from now on.

        Jittor repeats each kernel `warmup` and `rerun` times. Here a kernel may write over its
        input, so it runs once whatever they are.
        """
        if warmup or rerun:
            LOG.w("The profiler runs each kernel once; for warmup and rerun, repeat the work.")
        self._tallies = {}
        self.enabled = True

    def stop(self) -> None:
        self.enabled = False

    def report(self, sort_key: str = "TotalTime") -> list[list[str]]:
        """Log a table, and return the column names and then a row for each kernel, largest first.

        Times are in nanoseconds. The last four columns are bytes or operations per second.
        FileName is a file that holds the kernel's source.
        """
        if sort_key not in COLUMNS[2:]:
            raise ValueError(f"report got sort_key={sort_key!r}; use one of {COLUMNS[2:]}.")
        kernels = [(*key, tally.figures()) for key, tally in self._tallies.items()]
        kernels.sort(key=lambda kernel: -kernel[2][COLUMNS.index(sort_key) - 2])
        LOG.i(_table([(name, figures) for name, _, figures in kernels]))
        rows = [
            [name, str(kernel_cache().store([], source.encode())), *map(str, figures)]
            for name, source, figures in kernels
        ]
        return [list(COLUMNS), *rows]

    def _add(self, timings: list[KernelTiming]) -> None:
        for timing in timings:
            key = timing.name, timing.source
            self._tallies.setdefault(key, _Tally(timing.nanoseconds)).add(timing)


def _table(kernels: list[tuple[str, list[int]]]) -> str:
    lines = ["Profile", f"{'count':>7} {'total ms':>10} {'mean us':>10} {'GB/s':>8} {'Gop/s':>8}"]
    for name, (count, total, mean, *_, moved, computed) in kernels:
        times = f"{total / 1e6:10.3f} {mean / 1e3:10.1f}"
        lines.append(f"{count:7} {times} {moved / 1e9:8.1f} {computed / 1e9:8.1f}  {name}")
    return "\n".join(lines)


profiler = Profiler()
