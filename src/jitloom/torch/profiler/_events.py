"""What a profiler has recorded: events, their sums, tables and Chrome traces."""

from __future__ import annotations

import gzip
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from jitloom.insight._tables import in_units, table

_SUMMED = (
    "count cpu_time_total self_cpu_time_total device_time_total self_device_time_total flops "
    "cpu_memory_usage self_cpu_memory_usage device_memory_usage self_device_memory_usage"
)


@dataclass
class FunctionEvent:
    """A labelled block, a kernel's launch, or the sum of several. Times are in microseconds.

    The figures that begin with `self_` leave out what is nested in a block. Memory is the bytes
    that kernels wrote.
    """

    name: str
    start: float = 0
    duration: float = 0
    thread: str = ""
    is_user_annotation: bool = False
    count: int = 1
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0
    device_time_total: float = 0
    self_device_time_total: float = 0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    device_memory_usage: int = 0
    self_device_memory_usage: int = 0
    flops: int = 0
    input_shapes: list[list[int]] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.name

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    @property
    def device_time(self) -> float:
        return self.device_time_total / max(self.count, 1)

    def add(self, other: FunctionEvent) -> None:
        for name in _SUMMED.split():
            setattr(self, name, getattr(self, name) + getattr(other, name))


def _figure(name: str) -> Any:
    """Gets the figure of this name, in which a GPU may be called "cuda" or "device"."""
    attribute = name.replace("cuda", "device")
    if attribute not in (*_SUMMED.split(), "cpu_time", "device_time"):
        raise ValueError(f"An event has no figure {name!r}, only {', '.join(_SUMMED.split())}.")
    return attrgetter(attribute)


def _time(microseconds: float) -> str:
    unit, size = next(x for x in (("s", 1e6), ("ms", 1e3), ("us", 0)) if microseconds >= x[1])
    return f"{microseconds / (size or 1):.3f}{unit}"


class EventList(list[FunctionEvent]):
    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(
        self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0
    ) -> EventList:
        sums: dict[str, FunctionEvent] = {}
        for event in self:
            name = re.sub(r"^ProfilerStep#\d+$", "ProfilerStep*", event.name)
            shapes = event.input_shapes if group_by_input_shapes else []
            stack = event.stack[:group_by_stack_n]
            if (key := repr((name, event.is_user_annotation, shapes, stack))) in sums:
                sums[key].add(event)
            else:
                sums[key] = replace(event, name=name, input_shapes=shapes, stack=stack)
        return EventList(sums.values())

    def total_average(self) -> FunctionEvent:
        total = FunctionEvent("Total", count=0)
        for event in self:
            total.add(event)
        return total

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int | None = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
    ) -> str:
        """A negative `row_limit` shows all. Columns that are empty in every row are left out."""
        events = self if sort_by is None else sorted(self, key=_figure(sort_by), reverse=True)
        total = self.self_cpu_time_total
        figures: dict[str, tuple[str, Any]] = {
            "Self CPU %": ("self_cpu_time_total", lambda time: f"{time / total:.2%}"),
            "Self CPU": ("self_cpu_time_total", _time),
            "CPU total": ("cpu_time_total", _time),
            "CPU time avg": ("cpu_time", _time),
            "Self CUDA": ("self_device_time_total", _time),
            "CUDA total": ("device_time_total", _time),
            "CPU Mem": ("cpu_memory_usage", in_units),
            "Self CPU Mem": ("self_cpu_memory_usage", in_units),
            "CUDA Mem": ("device_memory_usage", in_units),
            "FLOPs": ("flops", "{:,}".format),
            "# of Calls": ("count", str),
        }
        texts: dict[str, tuple[str, Any]] = {
            "Name": ("name", lambda name: name[:max_name_column_width]),
            "Input Shapes": ("input_shapes", lambda x: str(x or "")[:max_shapes_column_width]),
            "Source Location": ("stack", lambda x: "".join(x)[-(max_src_column_width or 0) :]),
        }
        columns = {
            title: column
            for title, column in (figures | texts).items()
            if any(getattr(event, column[0]) for event in self)
        }
        rows = [
            [show(getattr(event, name)) for name, show in columns.values()]
            for event in events[: None if row_limit < 0 else row_limit]
        ]
        body = table(list(columns), rows, figures=len(columns.keys() & figures.keys()))
        return "\n".join(filter(None, [header, body, f"Self CPU time total: {_time(total)}"]))

    def __str__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: Any, metadata: Mapping[str, Any] | None = None) -> None:
        """The file is compressed if its name ends in ".gz"."""
        spans = [
            {
                "ph": "X",
                "cat": "user_annotation" if event.is_user_annotation else "kernel",
                "name": event.name,
                "ts": event.start,
                "dur": event.duration,
                "pid": os.getpid(),
                "tid": event.thread,
                "args": {"Input Dims": event.input_shapes, "Call stack": ";".join(event.stack)},
            }
            for event in self
        ]
        opened: Any = gzip.open if os.fspath(path).endswith(".gz") else open
        with opened(path, "wt", encoding="utf-8") as file:
            json.dump({**(metadata or {}), "traceEvents": spans}, file)

    def export_stacks(self, path: Any, metric: str) -> None:
        """A line for each kernel's launch, as flame graphs take them."""
        figure = _figure(metric)
        with open(path, "w", encoding="utf-8") as file:  # noqa: PTH123 - it may be a str
            for event in filter(attrgetter("stack"), self):
                frames = ";".join([*event.stack, event.name]).replace(" ", "_")
                print(frames, round(figure(event)), file=file)


def nest(events: list[FunctionEvent]) -> EventList:
    """The events in order of time, with each block's figures including what it encloses."""
    ordered = EventList(sorted(events, key=lambda event: (event.start, -event.duration)))
    open_blocks: dict[str, list[FunctionEvent]] = {}
    for event in ordered:
        blocks = open_blocks.setdefault(event.thread, [])
        blocks[:] = [each for each in blocks if event.start < each.start + each.duration]
        if blocks:
            left = blocks[-1].self_cpu_time_total - event.cpu_time_total
            blocks[-1].self_cpu_time_total = max(left, 0)
        for block in blocks:
            block.device_time_total += event.self_device_time_total
            block.cpu_memory_usage += event.self_cpu_memory_usage
            block.device_memory_usage += event.self_device_memory_usage
        if event.is_user_annotation:
            blocks.append(event)
    return ordered
