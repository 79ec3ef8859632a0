"""Keeps the pending graph and the tape bounded in programs that never stop to read anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jitloom._engine.backends.memory import ALLOCATION_METER
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.faults import FAILED, UNDO_LOG, ForeignCheckFailure
from jitloom._engine.runtime.flush import flush, retained_bytes
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.pending import reachable
from jitloom._engine.runtime.turns import collective_outputs
from jitloom._engine.runtime.value import PENDING_CHECKS, Value, next_serial, worth_storing
from jitloom._engine.tensor.records import GradNode, prune

BUDGET = 4096
"""How many handles may be made before the pending graph is looked at."""
FEW = 256
"""How many may be made before a read forgets the dead, so that they start no cycle collection."""
BYTE_BUDGET = 4 << 20
"""How many bytes may be allocated before it is."""
MOST_RETAINED_BYTES = 4 << 20
"""Of arrays that the program has let go of, and that only pending work still needs."""


@opaque
@intrinsic
class LiveTensors:
    def __init__(self) -> None:
        self.recent: list[Callable[[], Any]] = []
        """Weak references to the handles made or rebound since everything was last computed."""
        self.deadline = BUDGET
        """Once `recent` is longer than this, whoever records must call one of the `run`s."""
        self._look_after = FEW
        self._prune_after = 0
        self._last_cut: object = None
        ALLOCATION_METER.bytes_left, ALLOCATION_METER.on_expiry = BYTE_BUDGET, self._hurry

    def _hurry(self) -> None:
        self.deadline = -1

    def postpone(self) -> None:
        self.deadline = -1 if ALLOCATION_METER.bytes_left < 0 else len(self.recent) + BUDGET

    def after_read(self) -> None:
        """Count from the read, so that a loop is cut, if at all, at the same place each round."""
        if len(self.recent) > self._look_after or ALLOCATION_METER.bytes_left < 0:
            self.run()
        self.postpone()
        COLLECTOR.between_graphs()

    def run_if_in_step(self, place: object) -> None:
        """Wait a little for the place of the last cut, so that a loop's pieces share one plan."""
        if self.deadline < 0:  # just after an upload or a read, which is in step already
            self.run()
        elif len(self.recent) > self.deadline + BUDGET // 4 or self._last_cut in (None, place):
            self._last_cut = place
            self.run()

    def run(self) -> None:
        if not capturing():
            SIGNALS.deferred(self._flush, None, may_interrupt=True)

    def flush_all(self, also: Iterable[Value] = ()) -> None:
        """Compute `also` and every value that a handle holds, or views, apart from failures."""
        if not capturing():
            SIGNALS.deferred(self._flush, also, may_interrupt=True)
            COLLECTOR.between_graphs()

    def prune(self, roots: Iterable[GradNode]) -> None:
        """Unless so little has been recorded since the last time that it would not pay."""
        if next_serial() > self._prune_after and not capturing():
            remaining = prune(roots)
            self._prune_after = next_serial() + 2 * remaining

    def _flush(self, asked: Iterable[Value] | None) -> None:
        """With nothing `asked` for, only if the pending graph has grown long or heavy."""
        with LOCK:
            held = self._held()
            calls = len(reachable(held)) if asked is None else 0
            if asked is not None or calls > BUDGET // 2 or _is_heavy(held):
                calls = 0
                _flush_apart_from_failures(held, [*(asked or ())])
                count = len(self.recent)
                self.recent[:count] = [
                    r
                    for r in self.recent[:count]
                    if (h := r()) is not None and h._storage.stored.call is not None
                ]
            ALLOCATION_METER.bytes_left, self._look_after = (
                BYTE_BUDGET,
                len(self.recent) + calls + FEW,
            )
            self.postpone()

    def _held(self) -> list[Value]:
        """The values worth computing; forgets the handles that hold none."""
        count = len(self.recent)
        alive = {id(h): (r, h) for r in self.recent[:count] if (h := r()) is not None}
        if next_serial() > self._prune_after + 4 * BUDGET:
            self.prune([handle._grad_fn for _, handle in alive.values()])
        waiting = [
            (reference, value, stored)
            for reference, handle in alive.values()
            if (value := handle._storage.stored).call is not None
            and value.status is not FAILED
            and (stored := worth_storing(value))
        ]
        self.recent[:count] = [reference for reference, _, _ in waiting]
        for reference, value, _ in waiting:
            value.holder = reference
        return [each for _, _, stored in waiting for each in stored] + collective_outputs()


def _is_heavy(held: list[Value]) -> bool:
    return ALLOCATION_METER.bytes_left < 0 and retained_bytes(held) > MOST_RETAINED_BYTES


def _flush_apart_from_failures(held: list[Value], asked: list[Value]) -> None:
    """A fault is raised once, and only in a thread that recorded it or wrote from it."""
    while True:
        if PENDING_CHECKS:
            UNDO_LOG.mark_dependents(held)
            held = [value for value in held if value.status is not FAILED]
            if failed := UNDO_LOG.own_failed_writes() + [x for x in asked if x.status is FAILED]:
                flush(failed)
        try:
            return flush(held + asked, is_asked=False)
        except ForeignCheckFailure:
            continue


LIVE_TENSORS = LiveTensors()


@intrinsic
def compute(values: Sequence[Value]) -> None:
    refuse_capture("it has an op that runs outside the compiler")
    flush(values)
    LIVE_TENSORS.after_read()
