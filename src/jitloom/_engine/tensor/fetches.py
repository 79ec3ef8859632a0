"""Reading values without waiting for the device, and calling back once they have arrived."""

from __future__ import annotations

import atexit
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitloom._engine.backends.base import Download
from jitloom._engine.ir.graph import Order, logical_view
from jitloom._engine.ir.node import Shape
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.value import LOCK, Value
from jitloom._engine.tensor.upkeep import compute


class _Arrival(NamedTuple):
    reading: Download
    shape: Shape
    order: Order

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
            self._waiting.append(([_start(value) for value in values], callback))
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


def _start(value: Value) -> _Arrival:
    type = value.type
    reading = value.device.read_async(value.memory, type.dtype, type.size)  # type: ignore[arg-type]
    return _Arrival(reading, type.shape, value.order)


FETCHES = Fetches()
