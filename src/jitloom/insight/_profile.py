"""The profilers: the engine's counters, kernel times with Chrome traces, and peak memory.

Times and memory are attributed to the lines that recorded the ops. Several profilers may observe
the devices and the runtime at once.
"""

from __future__ import annotations

import gc
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from jitloom._engine.backends.base import LOCK, Device
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.counters import COUNTERS
from jitloom._engine.runtime.call_sites import user_site
from jitloom._engine.runtime.executable import OBSERVERS, PlanRun
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom.insight import _origins
from jitloom.insight._tables import MAX_ROWS, counted, in_units, split_at, table

Observer: TypeAlias = Callable[[list[KernelTiming]], None]

_observers: list[Observer] = []


def observe_kernels(observer: Observer, wanted: bool) -> None:
    """Start or stop reporting kernels to `observer`. With no observer left, none is timed."""
    _observers[:] = [each for each in _observers if each != observer] + [observer] * wanted
    SETTINGS.observer = _report if _observers else None


def observe_runs(watcher: Callable[[PlanRun], AbstractContextManager[None]], wanted: bool) -> None:
    OBSERVERS.of_runs = [each for each in OBSERVERS.of_runs if each != watcher] + [watcher] * wanted


@contextmanager
def measuring(enable: Callable[[bool], None]) -> Iterator[None]:
    """Have a tool on for just the work that a block records."""
    LIVE_TENSORS.flush_all()
    enable(True)
    try:
        yield
        LIVE_TENSORS.flush_all()
    finally:
        enable(False)


def _report(timings: list[KernelTiming]) -> None:
    for observer in _observers:
        observer(timings)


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


MAX_LAUNCHES = 500_000
"""A trace keeps the latest so many. The table counts all."""


@dataclass(eq=False)
class KernelProfile:
    """All the launches of one kernel, on arrays of the same sizes, for the same line."""

    name: str
    """The library call and the primitives in it."""
    op: str
    """The recorded op that it is mainly for."""
    signature: str
    """That op with the shapes of its first operands."""
    line: str
    """Where the program called that op, as "file:line"."""
    ops: list[str]
    """Every recorded op that has a part in it."""
    source: str
    count: int = 0
    nanoseconds: int = 0
    fastest: int = 0
    slowest: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    operations: int = 0

    def _add(self, timing: KernelTiming) -> None:
        self.fastest = min(self.fastest, timing.nanoseconds) if self.count else timing.nanoseconds
        self.slowest = max(self.slowest, timing.nanoseconds)
        self.count += 1
        self.nanoseconds += timing.nanoseconds
        self.bytes_read += timing.bytes_read
        self.bytes_written += timing.bytes_written
        self.operations += timing.operations


_GROUPINGS: dict[str, tuple[tuple[str, ...], Callable[[KernelProfile], tuple[Any, ...]]]] = {
    "kernel": (("line", "op", "kernel"), lambda k: (k.line, k.signature, k.name, id(k))),
    "line": (("line", "source"), lambda k: (k.line, _origins.source_at(k.line))),
    "op": (("op",), lambda k: (k.op,)),
}
"""The columns that name a row, and a kernel's key, which begins with them."""
_FIGURES = ("ms", "%", "calls", "mean us", "GFLOP/s", "GB/s")


class Profile:
    """What `profile` has measured. Printing it gives the table by kernel."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[Any, ...], KernelProfile] = {}
        self._launches: deque[Launch] = deque(maxlen=MAX_LAUNCHES)
        self._running: tuple[PlanRun, int] | None = None
        self._spent: Counter[str] = Counter()
        self._enabled_at: Counter[str] | None = None

    @property
    def kernels(self) -> list[KernelProfile]:
        """Those that took longest come first."""
        return sorted(self._kernels.values(), key=lambda kernel: -kernel.nanoseconds)

    def table(
        self, by: Literal["kernel", "line", "op"] = "kernel", limit: int | None = MAX_ROWS
    ) -> str:
        """A row for each kernel, line or op, the slowest `limit` of them."""
        if by not in _GROUPINGS:
            raise ValueError(f"A profile is tabled by {', '.join(_GROUPINGS)}, not by {by!r}.")
        names, key = _GROUPINGS[by]
        groups: dict[tuple[Any, ...], list[KernelProfile]] = {}
        for kernel in self._kernels.values():
            groups.setdefault(key(kernel), []).append(kernel)
        ranked = sorted(groups.items(), key=lambda item: -_nanoseconds(item[1]))
        shown, rest = split_at(ranked, limit)
        total = _nanoseconds(self.kernels)
        rows = [
            [*_figures(group, total), _origins.short_line(first), *others[: len(names) - 1]]
            for (first, *others), group in shown
        ]
        if rest:
            remaining = [kernel for _, group in rest for kernel in group]
            padding = [""] * (len(names) - 1)
            rows.append([*_figures(remaining, total), f"({len(rest):,} more)", *padding])
        return f"{self._summary()}\n{table(_FIGURES + names, rows, figures=len(_FIGURES))}"

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write each launch in Chrome's trace format, which Perfetto opens."""
        import json  # noqa: PLC0415 - every program imports this module

        with Path(path).open("w", encoding="utf-8") as file:
            json.dump({"displayTimeUnit": "ns", "traceEvents": list(_events(self._launches))}, file)

    def __repr__(self) -> str:
        return self.table()

    def _summary(self) -> str:
        spent = self._totals()
        elapsed, plans, compiles = spent["nanoseconds"], spent["plans"], spent["compiles"]
        launches = sum(kernel.count for kernel in self._kernels.values())
        busy = _nanoseconds(self.kernels)
        text = f"{counted(launches, 'kernel call')} took {busy / 1e6:.3f} of {elapsed / 1e6:.3f} ms"
        if plans or compiles:
            made = f"{counted(plans, 'plan')} and {counted(compiles, 'compile')}"
            return f"{text}, which include {made}; warm up first to leave them out."
        return f"{text}."

    def _totals(self) -> Counter[str]:
        """How far the clocks have moved while it was enabled."""
        if self._enabled_at is None:
            return self._spent
        return self._spent + (_clocks() - self._enabled_at)

    def _enable(self, wanted: bool) -> None:
        self._spent, self._enabled_at = self._totals(), _clocks() if wanted else None
        observe_kernels(self._add, wanted)
        observe_runs(self._around, wanted)

    @contextmanager
    def _around(self, run: PlanRun) -> Iterator[None]:
        self._running = run, time.perf_counter_ns()
        try:
            yield
        finally:
            self._running = None

    def _add(self, timings: list[KernelTiming]) -> None:
        if self._running is None:  # custom code, which runs at its call and has just ended
            start = time.perf_counter_ns() - sum(timing.nanoseconds for timing in timings)
            fused = [_origins.FusedOps([], [], None, user_site())] * len(timings)
        else:
            run, start = self._running
            fused = _origins.fused_ops(run)
        thread = threading.current_thread().name
        for timing, calls in zip(timings, fused, strict=True):
            if not timing.nanoseconds:  # it was skipped, as packing is for a prepacked weight
                continue
            kernel = self._kernel(timing, calls)
            kernel._add(timing)
            self._launches.append(Launch(kernel, thread, start, timing.nanoseconds))
            start += timing.nanoseconds

    def _kernel(self, timing: KernelTiming, fused: _origins.FusedOps) -> KernelProfile:
        call, site = fused.leading, fused.site
        work = timing.bytes_read, timing.bytes_written, timing.operations
        key = timing.name, timing.source, work, call, site
        if key not in self._kernels:
            self._kernels[key] = KernelProfile(
                name=timing.name,
                op=call.op.name if call else timing.name,
                signature=_origins.signature(call) if call else timing.name,
                line=_origins.line_of(site),
                ops=[each.op.name for each in fused.calls],
                source=timing.source,
            )
        return self._kernels[key]


def _clocks() -> Counter[str]:
    return Counter(nanoseconds=time.perf_counter_ns(), **asdict(COUNTERS))


def _nanoseconds(kernels: list[KernelProfile]) -> int:
    return sum(kernel.nanoseconds for kernel in kernels)


def _figures(kernels: list[KernelProfile], total: int) -> list[str]:
    elapsed, count = _nanoseconds(kernels), sum(kernel.count for kernel in kernels)
    operations = sum(kernel.operations for kernel in kernels)
    moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in kernels)
    return [
        *(f"{elapsed / 1e6:.3f}", f"{100 * elapsed / max(total, 1):.1f}"),
        *(str(count), f"{elapsed / count / 1e3:.1f}"),
        *(f"{amount / max(elapsed, 1):.1f}" for amount in (operations, moved)),
    ]


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the kernels of a block.

    What is pending is computed before the block and again at its end, so the block is charged with
    the work that it records.
    """
    measured = Profile()
    with measuring(measured._enable):
        yield measured


class Launch(NamedTuple):
    kernel: KernelProfile
    thread: str
    start: int
    nanoseconds: int


def _events(launches: Collection[Launch]) -> Iterator[dict[str, Any]]:
    """Each thread that ran kernels gets a track. Times are in microseconds from the first."""
    pid, zero = os.getpid(), min((launch.start for launch in launches), default=0)
    threads = dict.fromkeys(launch.thread for launch in launches)
    tracks = {thread: {"pid": pid, "tid": tid} for tid, thread in enumerate(threads, 1)}
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": "jitloom"}}
    for thread, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"Kernels of {thread}"}}
    for kernel, thread, start, nanoseconds in launches:
        per_nanosecond = 1 / (kernel.count * max(nanoseconds, 1))  # its figures sum its launches
        details = {
            "line": kernel.line,
            "op": kernel.signature,
            "fused ops": ", ".join(kernel.ops),
            "kernel": kernel.name,
            "GFLOP/s": round(kernel.operations * per_nanosecond, 2),
            "GB/s": round((kernel.bytes_read + kernel.bytes_written) * per_nanosecond, 2),
        }
        span = {"ts": (start - zero) / 1e3, "dur": nanoseconds / 1e3, **tracks[thread]}
        yield {"ph": "X", "cat": "kernel", "name": kernel.op, **span, "args": details}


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
                newest[memory] = value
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
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
