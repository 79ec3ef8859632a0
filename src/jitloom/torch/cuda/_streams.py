"""Streams and events. All work goes to one stream, which keeps any order that they ask for."""

from __future__ import annotations

from typing import Any, Self

from jitloom._engine.backends import device_named
from jitloom._engine.backends.cuda import driver
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch import _device


class Event:
    """Recording it first launches every tensor that the program holds, so that timings are true."""

    __module__ = "jitloom.torch.cuda"

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed = enable_timing
        self._marker: driver.Event | None = None

    def record(self, stream: Stream | None = None) -> None:
        LIVE_TENSORS.flush_all()
        self._marker = driver.Event(driver.driver(), timed=self._is_timed).record()

    def query(self) -> bool:
        return self._marker is None or self._marker.query()

    def synchronize(self) -> None:
        if self._marker is not None:
            self._marker.wait()

    def wait(self, stream: Stream | None = None) -> None:
        """Later work follows it anyway."""

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if not (self._is_timed and end_event._is_timed and self._marker and end_event._marker):
            raise RuntimeError("Both events need enable_timing=True, and must have been recorded.")
        end_event.synchronize()
        return end_event._marker.nanoseconds_since(self._marker) / 1e6


class Stream:
    __module__ = "jitloom.torch.cuda"

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = _device.use(_device.GPU if device is None else device)
        self.priority = priority

    def synchronize(self) -> None:
        LIVE_TENSORS.flush_all()
        device_named("cuda").synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def wait_stream(self, stream: Stream | Event) -> None:
        """Later work follows it anyway."""

    wait_event = wait_stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None
