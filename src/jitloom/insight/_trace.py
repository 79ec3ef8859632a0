"""Write kernel launches in Chrome's trace event format."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jitloom.insight._profile import KernelProfile


class Launch(NamedTuple):
    kernel: KernelProfile
    thread: str
    start: int
    nanoseconds: int


def write_trace(path: str | os.PathLike[str], launches: Collection[Launch]) -> None:
    import json  # noqa: PLC0415 - every program imports this module

    with Path(path).open("w", encoding="utf-8") as file:
        json.dump({"displayTimeUnit": "ns", "traceEvents": list(_events(launches))}, file)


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
