"""Non-blocking collectives over MPI, which begin only once all ranks have asked for the same one.

MPI leaves a mismatch undefined: it may hang, or mix unrelated arrays. So the ranks first compare
a hash of each collective's fingerprint, on a communicator of its own.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.world import Fingerprint
from jitloom._engine.errors import DistributedError
from jitloom._engine.ir.collective import Collective

Report = tuple[str, tuple[str, ...], str]
"""A fingerprint as it is sent to other ranks."""


def _mismatch(reports: Sequence[Report]) -> DistributedError:
    """`reports` has each rank's fingerprint. Of many operands, the first that differs is named."""
    columns = zip_longest(*(operands for _, operands, _ in reports))
    first = next((n for n, column in enumerate(columns) if len(set(column)) > 1), 0)
    ranks: dict[str, list[int]] = {}
    for rank, (action, operands, where) in enumerate(reports):
        shown = "".join(f", with {each}" for each in operands[first : first + 1])
        among = f" among {len(operands)} arrays" if len(operands) > 1 else ""
        place = f", at {where}" if where else ""
        ranks.setdefault(f"{action}{shown}{among}{place}", []).append(rank)
    lines = [f"  rank {', '.join(map(str, each))}: {text}\n" for text, each in ranks.items()]
    return DistributedError(
        f"The ranks disagree about their next collective.\n{''.join(lines)}"
        "Every rank must record the same collectives, in one order, on arrays of the same types."
    )


SPIN_SECONDS = 0.005
"""A rank that has waited so long for another to arrive begins to sleep between polls."""
POLL_SECONDS = 0.0002


@dataclass(eq=False)
class Work:
    """A collective in progress."""

    fingerprint: Fingerprint
    hashes: NDArray[np.int64]
    """The hash and its negative. Both are their own maximum over the ranks only if all agree."""
    request: Any
    """For the hashes, then for the elements."""
    begin: Callable[[], Any] | None
    is_done: bool = False


class Communicator:
    def __init__(self, mpi: Any, *, spans_hosts: bool) -> None:
        self.mpi = mpi
        self.control, self.data = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self._ops = {"add": mpi.SUM, "mul": mpi.PROD, "maximum": mpi.MAX, "minimum": mpi.MIN}
        self._proposed: deque[Work] = deque()
        self._in_flight: list[Work] = []
        self._lock = threading.Lock()
        self._is_busy = threading.Event()
        self._is_abandoned = False
        # Within a host the cores do the copying, so there is nothing to gain from a thread.
        if spans_hosts and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._progress_thread, name="jitloom-mpi", daemon=True).start()

    def match(self, fingerprint: Fingerprint) -> None:
        """A barrier, which raises unless every rank has the same fingerprint."""
        self.wait(self._propose(fingerprint, None))

    def start(self, fingerprint: Fingerprint, collective: Collective, array: NDArray[Any]) -> Work:
        """Begin to replace the elements of the flat `array` by the collective's result."""
        return self._propose(fingerprint, lambda: self._begin(collective, array))

    def wait(self, work: Work) -> None:
        deadline = time.monotonic() + SPIN_SECONDS
        while True:
            if (refused := self._advance()) is not None:
                action, operands, where = refused.fingerprint
                raise _mismatch(self.data.allgather((action, operands, where())))
            if work.is_done:
                return
            self._check_not_abandoned()
            if self._in_flight or time.monotonic() < deadline:
                os.sched_yield()
            else:
                time.sleep(POLL_SECONDS)

    def abandon(self) -> None:
        """Stop for good: move no more elements, and release any other thread that is waiting."""
        with self._lock:
            self._is_abandoned = True
            self._proposed.clear()
            self._in_flight.clear()

    def _check_not_abandoned(self) -> None:
        """A long flush goes on in a thread of its own, which may outlive an interrupt."""
        if self._is_abandoned:
            raise DistributedError("The ranks are out of step since a collective was given up.")

    def _propose(self, fingerprint: Fingerprint, begin: Callable[[], Any] | None) -> Work:
        digest = hashlib.blake2b(repr(fingerprint[:2]).encode(), digest_size=7).digest()
        hashes = np.array([1, -1], np.int64) * int.from_bytes(digest)
        with self._lock:
            self._check_not_abandoned()
            request = self.control.Iallreduce(self.mpi.IN_PLACE, hashes, self.mpi.MAX)
            self._proposed.append(work := Work(fingerprint, hashes, request, begin))
        if begin is not None:
            self._advance()
            self._is_busy.set()
        return work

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

    def _advance(self) -> Work | None:
        """MPI moves data only during its calls. Returns a collective that the ranks differ on."""
        with self._lock:
            while self._proposed and self._proposed[0].request.Test():
                work = self._proposed[0]
                if work.hashes.sum():
                    return work
                self._proposed.popleft()
                if work.begin is not None:
                    work.request = work.begin()
                self._in_flight.append(work)
            for work in self._in_flight:
                work.is_done = work.request.Test()
            self._in_flight = [each for each in self._in_flight if not each.is_done]
        return None

    def _progress_thread(self) -> None:
        """Keep the network busy while the kernels run."""
        while self._is_busy.wait():
            self._is_busy.clear()
            while (self._proposed or self._in_flight) and self._advance() is None:
                time.sleep(POLL_SECONDS)


def _as_words(array: NDArray[Any]) -> NDArray[Any]:
    """MPI has no 16-bit floats, and needs none to move them."""
    return array.view(f"u{array.itemsize}")
