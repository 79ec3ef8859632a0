"""Messages from one rank to another, over MPI.

They are matched here rather than by MPI, so that any size and any tag will do, and so that a rank
that ends can tell whether another still waits for it.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jitloom._engine.errors import DistributedError

REMIND_SECONDS = 1.0
"""After so long, a receiver tells the sender that it is waiting."""
_MESSAGE, _REMINDER = range(2)


@dataclass(eq=False)
class Transfer:
    """A send or a receive in progress."""

    peer: int | None
    """None receives from any rank, and is replaced by the sender."""
    tag: Hashable
    content: Any = None
    is_done: bool = False
    posted: float = field(default_factory=time.monotonic)


class Mailbox:
    """Its caller holds the communicator's lock."""

    def __init__(self, mpi: Any, ranks: Any) -> None:
        """`ranks` is a communicator of `mpi4py.util.pkl5`, which has no limit on sizes."""
        self._mpi, self._ranks = mpi, ranks
        self._sending: dict[Transfer, Any] = {}
        self._receiving: list[Transfer] = []
        self._arrived: list[Transfer] = []
        self._sent, self._received = Counter[int](), Counter[int]()
        self._reminders: dict[int, int] = {}
        """How many of this rank's messages each other rank had when it last waited for one."""

    @property
    def is_busy(self) -> bool:
        return bool(self._sending or self._receiving)

    def send(self, content: Any, peer: int, tag: Hashable) -> Transfer:
        transfer = Transfer(peer, tag)
        self._sending[transfer] = self._ranks.isend((tag, content), peer, _MESSAGE)
        self._sent[peer] += 1
        return transfer

    def receive(self, peer: int | None, tag: Hashable) -> Transfer:
        self._receiving.append(transfer := Transfer(peer, tag))
        return transfer

    def advance(self) -> None:
        self._take_in()
        for wanted in self._receiving:
            fitting = (x for x in self._arrived if x.tag == wanted.tag)
            if found := next((x for x in fitting if wanted.peer in (None, x.peer)), None):
                self._arrived.remove(found)
                wanted.peer, wanted.content, wanted.is_done = found.peer, found.content, True
        self._receiving = [each for each in self._receiving if not each.is_done]
        for transfer, request in [*self._sending.items()]:
            if request.test()[0]:
                transfer.is_done = True
                del self._sending[transfer]

    def remind(self, wanted: Transfer) -> None:
        """Of a receive that this rank is blocked in."""
        is_late = time.monotonic() - wanted.posted > REMIND_SECONDS
        if is_late and wanted.peer is not None and wanted in self._receiving:
            wanted.posted = time.monotonic()
            request = self._ranks.isend(self._received[wanted.peer], wanted.peer, _REMINDER)
            self._sending[Transfer(wanted.peer, None)] = request

    def check_nothing_is_due(self) -> None:
        """At the end of this rank's program."""
        self.advance()
        if self._arrived:
            sender = self._arrived[0].peer
            raise DistributedError(f"This rank ends without receiving what rank {sender} has sent.")
        for peer, count in self._reminders.items():
            if count == self._sent[peer]:
                raise DistributedError(f"This rank ends, but rank {peer} waits to receive from it.")

    def _take_in(self) -> None:
        status = self._mpi.Status()
        while message := self._ranks.improbe(status=status):
            peer, kind, body = status.source, status.tag, message.recv()
            if kind == _REMINDER:
                self._reminders[peer] = body
            else:
                self._received[peer] += 1
                self._arrived.append(Transfer(peer, *body))
