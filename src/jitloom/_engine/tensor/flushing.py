"""When the values of live tensors are computed.

That is on request, automatically to bound the pending graph and the tape, or for an asynchronous
read, which calls back once the elements have arrived.
"""

from __future__ import annotations

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import ALLOCATION_METER
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.ir.graph import logical_view
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.checks import FAILED, PENDING_CHECKS, UNDO_LOG, ForeignCheckFailure
from jitloom._engine.runtime.collectives import collective_outputs
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.flush import flush, retained_bytes
from jitloom._engine.runtime.value import Value, next_serial, reachable, worth_storing
from jitloom._engine.tensor.tape import GradNode, prune

BUDGET = 4096
"""How many tensors may be made before the pending graph is measured."""
SWEEP_AFTER = 256
"""How many may be made before a read drops the dead references, which would start a collection."""
BYTE_BUDGET = 4 << 20
"""How many bytes may be allocated before the pending graph is measured."""
MOST_RETAINED_BYTES = 4 << 20
"""Of arrays that the program has released, and that only pending work still needs."""


@opaque
@intrinsic
class LiveTensors:
    def __init__(self) -> None:
        self.recent: list[Callable[[], Any]] = []
        """Weak references to the tensors made or rebound since everything was last computed."""
        self.deadline = BUDGET
        """Once `recent` is longer than this, whoever records an op must call `auto_flush`."""
        self._sweep_after = SWEEP_AFTER
        self._prune_after = 0
        self._last_site: object = None
        ALLOCATION_METER.bytes_left, ALLOCATION_METER.on_expiry = BYTE_BUDGET, self._expire

    def _expire(self) -> None:
        self.deadline = -1

    def postpone(self) -> None:
        self.deadline = -1 if ALLOCATION_METER.bytes_left < 0 else len(self.recent) + BUDGET

    def after_read(self) -> None:
        """Count from the read, so that a loop flushes, if at all, at the same op each time."""
        if len(self.recent) > self._sweep_after or ALLOCATION_METER.bytes_left < 0:
            self.auto_flush()
        self.postpone()
        COLLECTOR.between_graphs()

    def auto_flush_at(self, site: object) -> None:
        """Wait a little for the site of the last one, so that a loop's flushes share a plan."""
        if self.deadline < 0:  # just after an upload or a read, which is a regular site already
            self.auto_flush()
        elif len(self.recent) > self.deadline + BUDGET // 4 or self._last_site in (None, site):
            self._last_site = site
            self.auto_flush()
            COLLECTOR.postpone_full_collection()

    def auto_flush(self) -> None:
        if not capturing():
            SIGNALS.deferred(self._flush, None, may_interrupt=True)

    def flush_all(self, also: Iterable[Value] = ()) -> None:
        """Compute `also` and every value that a tensor holds or views, except failed ones."""
        if not capturing():
            SIGNALS.deferred(self._flush, also, may_interrupt=True)
            COLLECTOR.between_graphs()

    def prune(self, roots: Iterable[GradNode]) -> None:
        """Prune the tape, if enough has been recorded since the last time to pay for that."""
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
                _flush_except_failed(held, [*(asked or ())])
                count = len(self.recent)
                live = [(r, x) for r in self.recent[:count] if (x := r()) is not None]
                self.recent[:count] = [r for r, x in live if x._storage.stored.call is not None]
            ALLOCATION_METER.bytes_left = BYTE_BUDGET
            self._sweep_after = len(self.recent) + calls + SWEEP_AFTER
            self.postpone()

    def _held(self) -> list[Value]:
        """The values worth computing; drops the references to tensors that hold none."""
        count = len(self.recent)
        alive = {id(x): (r, x) for r in self.recent[:count] if (x := r()) is not None}
        if next_serial() > self._prune_after + 4 * BUDGET:
            self.prune([tensor._grad_fn for _, tensor in alive.values()])
        pending = [
            (reference, value, stored)
            for reference, tensor in alive.values()
            if (value := tensor._storage.stored).call is not None
            and value.status is not FAILED
            and (stored := worth_storing(value))
        ]
        self.recent[:count] = [reference for reference, _, _ in pending]
        for reference, value, _ in pending:
            value.holder = reference
        return [each for _, _, stored in pending for each in stored] + collective_outputs()


def _is_heavy(held: list[Value]) -> bool:
    return ALLOCATION_METER.bytes_left < 0 and retained_bytes(held) > MOST_RETAINED_BYTES


def _flush_except_failed(held: list[Value], asked: list[Value]) -> None:
    """A failed check is raised once, and only in a thread that recorded it or wrote from it."""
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


class _Arrival:
    def __init__(self, value: Value) -> None:
        type: Any = value.type
        self.reading = value.device.read_async(value.memory, type.dtype, type.size)
        self.shape, self.order = type.shape, value.order

    def array(self) -> NDArray[Any]:
        return logical_view(self.reading.result(), self.shape, self.order).copy()


@opaque
@intrinsic
class Fetches:
    """Callbacks run in the order of their requests, on a thread that calls `add` or `deliver`."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[_Arrival], Callable[..., object]]] = deque()
        self._exit_handler_owner = 0

    def add(self, values: Sequence[Value], callback: Callable[..., object]) -> None:
        with LOCK:
            compute(values)
            self._waiting.append(([_Arrival(value) for value in values], callback))
        self.deliver(wait=False)
        if self._waiting and self._exit_handler_owner != os.getpid():
            self._exit_handler_owner = os.getpid()
            atexit.register(self.deliver, wait=True)
            os.register_at_fork(after_in_child=self._waiting.clear)

    def deliver(self, *, wait: bool) -> None:
        """Call back for what has arrived, or with `wait` for everything."""
        while self._waiting:
            with LOCK:
                if not self._waiting:
                    return
                if not wait and not all(each.reading.ready() for each in self._waiting[0][0]):
                    return
                arrivals, callback = self._waiting.popleft()
            callback(*[each.array() for each in arrivals])


FETCHES = Fetches()
