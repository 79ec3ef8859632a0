"""Which array a joined one is, as a number that a replay carries only if a result needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import ref

from jitloom._capture.program.numbers import Host, Number
from jitloom._engine.tensor.base import TensorBase

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

UNKNOWN = 0
"""The origin of an array from an earlier round of a loop: this round's has taken its code."""


class Origins:
    """A handle's code is the time of its birth, or negative if it is older than the call."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._of: dict[int, tuple[Callable[[], TensorBase | None], Host]] = {}
        self._handles: dict[int, Callable[[], TensorBase | None]] = {}
        self._kept: list[TensorBase] = []
        self._feeds: dict[Number, list[tuple[Host, int | None]]] = defaultdict(list)
        """What may be moved to each; with the start of the round, if by a loop's back edge."""

    def of_join(self, handle: TensorBase) -> Number | None:
        reference, origin = self._of.get(id(handle), (None, None))
        return origin if reference and reference() is handle and type(origin) is Number else None

    def of(self, handle: TensorBase) -> Host:
        reference, origin = self._of.get(id(handle), (None, UNKNOWN))
        if reference is None or reference() is not handle:
            origin = self._trace.journal.birth(handle) or -1 - len(self._handles)
            self._of[id(handle)], self._handles[origin] = (ref(handle), origin), ref(handle)
        if any(each is not handle for each in self._trace.front_end.related(handle)):
            self._kept.append(handle)  # what it shares its elements with may be given out
        return origin

    def joined(self, handle: TensorBase, origin: Number, sources: list[Host]) -> None:
        self._of[id(handle)] = ref(handle), origin
        self._feeds[origin] += [(each, None) for each in sources]

    def carried(self, origin: Number, source: TensorBase, round_start: int) -> Host:
        """What the back edge of a loop moves to `origin`."""
        code, calculate = self.of(source), self._trace.recorder.calculate
        self._feeds[origin].append((code, round_start))
        moved: Host = calculate("mul", code, calculate("le", code, round_start))
        return moved

    def handle(self, code: int) -> TensorBase | None:
        return self._handles[code]()

    def possible(self, origin: Number) -> tuple[set[int], set[int]]:
        """The codes that it may be, and those for which it may be `UNKNOWN` instead."""
        known: set[int] = set()
        lost: set[int] = set()
        seen: set[tuple[int, float]] = set()
        waiting: list[tuple[Host, float]] = [(origin, float("inf"))]
        while waiting:
            each, latest = waiting.pop()
            if type(each) is not Number:
                (known if each <= latest else lost).add(int(each))
            elif (id(each), latest) not in seen:
                seen.add((id(each), latest))
                waiting += [(x, min(latest, start or latest)) for x, start in self._feeds[each]]
        return known, lost
