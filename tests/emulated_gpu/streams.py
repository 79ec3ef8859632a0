"""Streams that run nothing until something waits for it, with their events and graphs."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emulated_gpu.memory import Span


class Work(NamedTuple):
    name: str
    run: Callable[[], None]
    spans: Sequence[Span] = ()
    """The device memory that it is known to touch."""


@dataclass
class Graph:
    nodes: list[Work] = field(default_factory=list)
    is_invalidated: bool = False
    is_relaxed: bool = False


@dataclass
class GraphExec:
    nodes: tuple[Work, ...]


class Stream:
    def __init__(self):
        self.waiting = deque()
        self.queued = self.started = 0
        self.capture = None

    def add(self, work):
        if self.capture is not None:
            self.capture.nodes.append(work)
        else:
            self.add_uncaptured(work)

    def add_uncaptured(self, work):
        self.queued += 1
        self.waiting.append(work)

    def run_until(self, count):
        while self.started < count:
            self.started += 1
            self.waiting.popleft().run()


@dataclass
class Event:
    is_timed: bool
    stream: Stream | None = None
    position: int = 0
    is_captured: bool = False
    polls: int = 0

    @property
    def is_reached(self):
        return self.stream is None or self.stream.started >= self.position

    def wait(self):
        if self.stream is not None:
            self.stream.run_until(self.position)
