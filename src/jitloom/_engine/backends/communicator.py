"""Non-blocking collectives over MPI, which begin only once all ranks have asked for the same one.

MPI leaves a mismatch undefined: it may hang, or mix unrelated arrays. So the ranks first compare
a hash of each collective's fingerprint, on a communicator of its own.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.mailbox import Mailbox, Transfer
from jitloom._engine.backends.world import Fingerprint
from jitloom._engine.errors import DistributedError
from jitloom._engine.ir.collective import Collective, Ranks

Report = tuple[str, tuple[str, ...], str]
"""A fingerprint as it is sent to other ranks."""


def _mismatch(reports: Mapping[int, Report]) -> DistributedError:
    """`reports` has each rank's fingerprint. Of many operands, the first that differs is named."""
    columns = zip_longest(*(operands for _, operands, _ in reports.values()))
    first = next((n for n, column in enumerate(columns) if len(set(column)) > 1), 0)
    ranks: dict[str, list[int]] = {}
    for rank, (action, operands, where) in reports.items():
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
MAX_COUNT = 1 << 30
"""The elements of one call. Before version 4 of the standard, MPI counts them in an `int`."""
PIECE_BYTES = 512 << 10
"""For each rank of a group, within a host. A call's temporary arrays then stay in the cache."""

Piece: TypeAlias = Callable[[], Any]
"""Makes one call of MPI, and returns its request."""


@dataclass(eq=False)
class Work:
    """A collective in progress."""

    group: Group
    fingerprint: Fingerprint
    hashes: NDArray[np.int64]
    """The hash and its negative. Both are their own maximum over the ranks only if all agree."""
    requests: list[Any]
    """For the hashes, then for the pieces that are moving."""
    pieces: deque[Piece]
    """Those that have yet to move."""
    is_done: bool = False


class Group:
    """Ranks that run collectives together.

    Within a host the cores do the copying, which is fastest in small pieces, one at a time.
    Between hosts everything moves at once.
    """

    def __init__(self, mpi: Any, control: Any, *, spans_hosts: bool) -> None:
        self.control, self.data = control, control.Dup()
        self.objects = _for_objects(self.data)
        self.proposed: deque[Work] = deque()
        self.agreed: list[Work] = []
        self.timeout: float | None = None
        """How many seconds a rank waits for the others."""
        self._spans_hosts, self._in_place, self._are_done = (
            spans_hosts,
            mpi.IN_PLACE,
            mpi.Request.Testall,
        )
        self._ops = {"add": mpi.SUM, "mul": mpi.PROD, "maximum": mpi.MAX, "minimum": mpi.MIN}

    def advance(self) -> Work | None:
        """Returns a collective that the ranks differ on."""
        while self.proposed and self._are_done(self.proposed[0].requests):
            if self.proposed[0].hashes.sum():
                return self.proposed[0]
            self.agreed.append(self.proposed.popleft())
        for work in self.agreed:
            while work.pieces and (self._spans_hosts or self._are_done(work.requests)):
                work.requests = [*filter(None, work.requests), work.pieces.popleft()()]
            work.is_done = not work.pieces and self._are_done(work.requests)
            if work.pieces:  # every rank must make its calls in the same order
                break
        self.agreed = [each for each in self.agreed if not each.is_done]
        return None

    def pieces(self, collective: Collective, array: NDArray[Any]) -> list[Piece]:
        """The calls that replace the elements of the flat `array` by the result."""
        kind, length = collective.kind, MAX_COUNT
        if kind == "all_gather" and array.size <= length:
            return [partial(self.data.Iallgather, self._in_place, _as_words(array))]
        if collective.reduces and not self._spans_hosts:
            length = min(length, PIECE_BYTES * self.data.size // array.itemsize)
        parts = [(collective.root, array)]
        if kind in ("all_gather", "reduce_scatter"):  # each rank is the root of its share
            parts = [*enumerate(array.reshape(self.data.size, -1))]
        return [
            partial(self._begin_piece, collective, root, part[start : start + length])
            for root, part in parts
            for start in range(0, part.size, length)
        ]

    def _begin_piece(self, collective: Collective, root: int, piece: NDArray[Any]) -> Any:
        op = self._ops[collective.op]
        if collective.kind == "all_reduce":
            return self.data.Iallreduce(self._in_place, piece, op)
        if collective.reduces:
            sides = (self._in_place, piece) if self.data.rank == root else (piece, None)
            return self.data.Ireduce(*sides, op, root)
        return self.data.Ibcast(_as_words(piece), root)


class Communicator:
    """A wait for anything keeps everything moving, since ranks may wait in different orders."""

    def __init__(self, mpi: Any, *, spans_hosts: bool, in_background: bool) -> None:
        self.mpi, self._new_group = mpi, partial(Group, mpi, spans_hosts=spans_hosts)
        self.groups: dict[Ranks, Group] = {(): self._new_group(mpi.COMM_WORLD.Dup())}
        self._mailbox = Mailbox(mpi, _for_objects(mpi.COMM_WORLD.Dup()))
        self._lock = threading.Lock()
        self._is_busy = threading.Event()
        self._is_abandoned = False
        if in_background:
            threading.Thread(target=self._progress_thread, name="jitloom-mpi", daemon=True).start()

    def join_group(self, ranks: Ranks) -> None:
        """Only the members call it."""
        if ranks not in self.groups:
            world = self.groups[()].control
            group = self._new_group(world.Create_group(world.group.Incl(ranks)))
            with self._lock:
                self.groups[ranks] = group

    def match(self, fingerprint: Fingerprint, ranks: Ranks = ()) -> None:
        """A barrier, which raises unless every rank has the same fingerprint."""
        self.wait(self._propose(self.groups[ranks], fingerprint))

    def start(self, fingerprint: Fingerprint, collective: Collective, array: NDArray[Any]) -> Work:
        """Begin to replace the elements of the flat `array` by the collective's result."""
        group = self.groups[collective.ranks]
        return self._propose(group, fingerprint, group.pieces(collective, array))

    def wait(self, work: Work) -> None:
        self._poll(lambda: work.is_done, work.group.timeout, work.fingerprint.action)

    def send(self, content: Any, peer: int, tag: Hashable) -> Transfer:
        with self._lock:
            transfer = self._mailbox.send(content, peer, tag)
        self._is_busy.set()
        return transfer

    def receive(self, peer: int | None, tag: Hashable) -> Transfer:
        with self._lock:
            return self._mailbox.receive(peer, tag)

    def is_done(self, transfer: Transfer) -> bool:
        self._advance()
        return transfer.is_done

    def finish(self, transfer: Transfer, ranks: Ranks, timeout: float | None) -> None:
        def is_done() -> bool:
            with self._lock:
                self._mailbox.remind(transfer)
            return transfer.is_done

        self._poll(is_done, timeout or self.groups[ranks].timeout, "a send or a receive")

    def leave(self) -> None:
        """Ending is a collective of each group, so that no rank waits for one that has gone."""
        end = Fingerprint("the end of its program")
        works = [self._propose(group, end) for group in self.groups.values()]

        def is_done() -> bool:
            with self._lock:
                self._mailbox.check_nothing_is_due()
            return all(work.is_done for work in works)

        self._poll(is_done, None, end.action)
        self.abandon()

    def abandon(self) -> None:
        """Stop for good: move no more elements, and release any other thread that is waiting."""
        with self._lock:
            self._is_abandoned = True

    def _poll(self, is_done: Callable[[], bool], timeout: float | None, action: str) -> None:
        start = time.monotonic()
        while True:
            if (refused := self._advance()) is not None:
                theirs, operands, where = refused.fingerprint
                reports = refused.group.objects.allgather(
                    (self.mpi.COMM_WORLD.rank, (theirs, operands, where()))
                )
                raise _mismatch(dict(reports))
            if is_done():
                return
            self._check_not_abandoned()
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                raise DistributedError(
                    f"The timeout of {timeout:g} seconds has run out at {action}."
                )
            if waited < SPIN_SECONDS or any(each.agreed for each in self.groups.values()):
                os.sched_yield()
            else:
                time.sleep(POLL_SECONDS)

    def _check_not_abandoned(self) -> None:
        """A long flush goes on in a thread of its own, which may outlive an interrupt."""
        if self._is_abandoned:
            raise DistributedError("The ranks are out of step since a collective was given up.")

    def _propose(
        self, group: Group, fingerprint: Fingerprint, pieces: Sequence[Piece] = ()
    ) -> Work:
        digest = hashlib.blake2b(repr(fingerprint[:2]).encode(), digest_size=7).digest()
        hashes = np.array([1, -1], np.int64) * int.from_bytes(digest)
        with self._lock:
            self._check_not_abandoned()
            request = group.control.Iallreduce(self.mpi.IN_PLACE, hashes, self.mpi.MAX)
            group.proposed.append(
                work := Work(group, fingerprint, hashes, [request], deque(pieces))
            )
        if pieces:
            self._advance()
            self._is_busy.set()
        return work

    def _advance(self) -> Work | None:
        """MPI moves data only during its calls. Returns a collective that the ranks differ on."""
        with self._lock:
            if self._is_abandoned:
                return None
            for group in self.groups.values():
                if refused := group.advance():
                    return refused
            if self._mailbox.is_busy:
                self._mailbox.advance()
        return None

    def _has_work(self) -> bool:
        with self._lock:
            has_work = any(group.proposed or group.agreed for group in self.groups.values())
            return (has_work or self._mailbox.is_busy) and not self._is_abandoned

    def _progress_thread(self) -> None:
        """Keep the network busy while the kernels run."""
        while self._is_busy.wait():
            self._is_busy.clear()
            while self._has_work() and self._advance() is None:
                time.sleep(POLL_SECONDS)


def _for_objects(ranks: Any) -> Any:
    """The same communicator, for pickles of any size."""
    return importlib.import_module("mpi4py.util.pkl5").Intracomm(ranks)


def _as_words(array: NDArray[Any]) -> NDArray[Any]:
    """MPI has no 16-bit floats, and needs none to move them."""
    return array.view(f"u{array.itemsize}")
