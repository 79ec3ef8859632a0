"""Keeps the pending graph and the tape bounded in programs that never stop to read anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jitloom._engine.handles.records import Record, prune
from jitloom._engine.ir.capture import capturing
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.flush import FAILED, LOCK, flush
from jitloom._engine.runtime.pending import reachable
from jitloom._engine.runtime.turns import waiting_values
from jitloom._engine.runtime.value import Value, next_serial, worth_storing

BUDGET = 4096
"""How many handles may be made before the pending graph is looked at."""
LONG = 256
"""From so many handles on, a graph is long enough for the cycle collector to wait for its end."""


class Upkeep:
    def __init__(self) -> None:
        self.recent: list[Callable[[], Any]] = []
        """Weak references to the handles made or rebound since everything was last computed."""
        self.deadline = LONG
        """Once `recent` is longer than this, whoever records must call one of the `run`s."""
        self._budget_end = BUDGET
        self._prune_after = 0
        self._last_cut: object = None

    def postpone(self) -> None:
        self._budget_end = len(self.recent) + BUDGET
        self.deadline = len(self.recent) + min(LONG, BUDGET)

    def after_read(self) -> None:
        """Count from the read, so that a loop is cut, if at all, at the same place each round."""
        if len(self.recent) > BUDGET:
            self.run()
        self.postpone()
        COLLECTOR.resume()

    def run_if_in_step(self, place: object) -> None:
        """Wait a little for the place of the last cut, so that a loop's pieces share one plan."""
        if len(self.recent) <= self._budget_end:
            self.deadline = self._budget_end
            if not capturing():
                with LOCK:  # or a plan in another thread would restore the collector behind us
                    COLLECTOR.wait()
            return
        is_overdue = len(self.recent) > self._budget_end + BUDGET // 4
        if is_overdue or self._last_cut in (None, place):
            self._last_cut = place
            self.run()

    def run(self) -> None:
        if capturing():
            return
        with LOCK:
            held = self._held()
            if len(reachable(held)) > BUDGET // 2:
                self._flush(held)
            self.postpone()
            COLLECTOR.resume()

    def settle(self, also: Iterable[Value] = ()) -> None:
        """Compute `also` and every value that a handle holds, or views, apart from failures."""
        if capturing():
            return
        with LOCK:
            self._flush([*self._held(), *also])
            self.postpone()
            COLLECTOR.resume()

    def prune(self, roots: Iterable[Record]) -> None:
        """Unless so little has been recorded since the last time that it would not pay."""
        if next_serial() > self._prune_after and not capturing():
            remaining = prune(roots)
            self._prune_after = next_serial() + 2 * remaining

    def _flush(self, values: list[Value]) -> None:
        flush(values)
        count = len(self.recent)
        self.recent[:count] = [
            r for r in self.recent[:count] if (h := r()) is not None and h._stored.call is not None
        ]

    def _held(self) -> list[Value]:
        """The values worth computing; forgets the handles that hold none."""
        count = len(self.recent)
        alive = {id(h): (r, h) for r in self.recent[:count] if (h := r()) is not None}
        if next_serial() > self._prune_after + 4 * BUDGET:
            self.prune([handle._record for _, handle in alive.values()])
        waiting = [
            (reference, value, stored)
            for reference, handle in alive.values()
            if (value := handle._stored).call is not None
            and value.history is not FAILED
            and (stored := worth_storing(value))
        ]
        self.recent[:count] = [reference for reference, _, _ in waiting]
        for reference, value, _ in waiting:
            value.holder = reference
        return [each for _, _, stored in waiting for each in stored] + waiting_values()


UPKEEP = Upkeep()
