"""Collectives over MPI, each of which begins only when all ranks have asked for the same one.

MPI leaves a mismatch undefined: it may hang, or mix unrelated arrays. So the ranks first compare
a hash of each turn, on a communicator of its own, and without blocking.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.job.errors import DistributedError
from jitloom._engine.backends.job.turns import Turn, disagreement
from jitloom._engine.ir.collective import Collective

SPIN_SECONDS = 0.005
"""A rank that has waited so long for another to arrive begins to sleep between its looks."""
NAP_SECONDS = 0.0002


@dataclass(eq=False)
class Exchange:
    turn: Turn
    hashes: NDArray[np.int64]
    """The hash and its negative. Both are their own maximum over the ranks only if all agree."""
    request: Any
    """For the hashes, then for the elements."""
    begin: Callable[[], Any] | None
    is_done: bool = False


class Channel:
    def __init__(self, mpi: Any, *, spans_hosts: bool) -> None:
        self.mpi = mpi
        self.control, self.data = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self._ops = {"add": mpi.SUM, "mul": mpi.PROD, "maximum": mpi.MAX, "minimum": mpi.MIN}
        self._proposed: deque[Exchange] = deque()
        self._moving: list[Exchange] = []
        self._lock = threading.Lock()
        self._is_busy = threading.Event()
        self._is_abandoned = False
        # Within a host the cores do the copying, so there is nothing to gain from a thread.
        if spans_hosts and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._drive, name="jitloom-mpi", daemon=True).start()

    def agree(self, turn: Turn) -> None:
        """Return when every rank has come to this same turn."""
        self.wait(self._propose(turn, None))

    def start(self, turn: Turn, collective: Collective, array: NDArray[Any]) -> Exchange:
        """Begin to replace the elements of the flat `array` by the collective's result."""
        return self._propose(turn, lambda: self._begin(collective, array))

    def wait(self, exchange: Exchange) -> None:
        patience = time.monotonic() + SPIN_SECONDS
        while True:
            if (refused := self._advance()) is not None:
                action, operands, where = refused.turn
                raise disagreement(self.data.allgather((action, operands, where())))
            if exchange.is_done:
                return
            self._check_wanted()
            if self._moving or time.monotonic() < patience:
                os.sched_yield()
            else:
                time.sleep(NAP_SECONDS)

    def abandon(self) -> None:
        """Stop for good: move no more elements, and release any other thread that is waiting."""
        with self._lock:
            self._is_abandoned = True
            self._proposed.clear()
            self._moving.clear()

    def _check_wanted(self) -> None:
        """A long flush goes on in a thread of its own, which may outlive an interrupt."""
        if self._is_abandoned:
            raise DistributedError("The ranks are out of step since a collective was given up.")

    def _propose(self, turn: Turn, begin: Callable[[], Any] | None) -> Exchange:
        digest = hashlib.blake2b(repr(turn[:2]).encode(), digest_size=7).digest()
        hashes = np.array([1, -1], np.int64) * int.from_bytes(digest)
        with self._lock:
            self._check_wanted()
            request = self.control.Iallreduce(self.mpi.IN_PLACE, hashes, self.mpi.MAX)
            self._proposed.append(exchange := Exchange(turn, hashes, request, begin))
        if begin is not None:
            self._advance()
            self._is_busy.set()
        return exchange

    def _begin(self, collective: Collective, array: NDArray[Any]) -> Any:
        data, in_place, op = self.data, self.mpi.IN_PLACE, self._ops[collective.op]
        match collective.kind:
            case "all_reduce":
                return data.Iallreduce(in_place, array, op)
            case "reduce":
                sides = (in_place, array) if data.rank == collective.root else (array, None)
                return data.Ireduce(*sides, op, collective.root)
            case "broadcast":
                return data.Ibcast(_as_words(array), collective.root)
            case "all_gather":
                return data.Iallgather(in_place, _as_words(array))

    def _advance(self) -> Exchange | None:
        """MPI moves data only during its calls. Returns an exchange that the ranks differ on."""
        with self._lock:
            while self._proposed and self._proposed[0].request.Test():
                exchange = self._proposed[0]
                if exchange.hashes.sum():
                    return exchange
                self._proposed.popleft()
                if exchange.begin is not None:
                    exchange.request = exchange.begin()
                self._moving.append(exchange)
            for exchange in self._moving:
                exchange.is_done = exchange.request.Test()
            self._moving = [each for each in self._moving if not each.is_done]
        return None

    def _drive(self) -> None:
        """Keep the network busy while the kernels run."""
        while self._is_busy.wait():
            self._is_busy.clear()
            while (self._proposed or self._moving) and self._advance() is None:
                time.sleep(NAP_SECONDS)


def _as_words(array: NDArray[Any]) -> NDArray[Any]:
    """MPI has no 16-bit floats, and needs none to move them."""
    return array.view(f"u{array.itemsize}")
