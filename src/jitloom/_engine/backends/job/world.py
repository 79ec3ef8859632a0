"""This process's place in its job. Importing this module joins the job, if there is one."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from jitloom._engine.backends.job.errors import DistributedError
from jitloom._engine.backends.job.launcher import start_mpi
from jitloom._engine.backends.job.turns import LAST_TURN, Turn

if TYPE_CHECKING:
    from jitloom._engine.backends.job.channel import Channel
    from jitloom._engine.backends.job.ledger import Ledger
    from jitloom._engine.ir.collective import Start

OUTPUT_SECONDS = 0.2
"""A launcher drops the output that it has not forwarded when the job is aborted."""


class World:
    channel: Channel
    ledger: Ledger

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.local_rank, self.local_size = 0, 1
        """Among the ranks on this host."""
        self.sharing_cores = 1
        """How many ranks may run on the cores that this one may."""
        self.is_launched = False
        self.is_active = False
        """Whether ops work with the other ranks. If not, they act as in a job of one."""
        self.turns = 0
        """How many this rank has begun."""
        self._pid = os.getpid()
        self._expected: deque[tuple[Turn, Start]] = deque()
        self._failure = ""

    def join(self, mpi: Any) -> None:
        # A process that is alone should not pay for these.
        from jitloom._engine.backends.job.channel import Channel  # noqa: PLC0415
        from jitloom._engine.backends.job.ledger import Ledger  # noqa: PLC0415

        self._mpi, self._report = mpi, sys.excepthook
        sys.excepthook = self.abort
        host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self.local_rank, self.local_size = host.rank, host.size
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        self.sharing_cores = sum(not cores.isdisjoint(each) for each in host.allgather(cores))
        self.channel = Channel(mpi, spans_hosts=self.local_size < self.size)
        self.ledger = Ledger(host)
        self.is_launched = self.is_active = True
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.local_rank),
            LOCAL_WORLD_SIZE=str(self.local_size),
        )
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_active", False))
        atexit.register(self._leave)

    @property
    def can_talk(self) -> bool:
        is_rank = self.is_launched and os.getpid() == self._pid
        return is_rank and not self._mpi.Is_finalized()

    @contextmanager
    def talking(self, expected: Sequence[tuple[Turn, Start]] = ()) -> Iterator[None]:
        """Around work with other ranks. They cannot undo their half, so a failure is final."""
        if self._failure:
            raise DistributedError(f"The ranks are out of step since this error: {self._failure}")
        if not self.can_talk:
            raise DistributedError("A collective cannot run after a fork or after MPI has ended.")
        self._expected.extend(expected)
        try:
            yield
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._expected.clear()
            self.channel.abandon()
            raise

    def next_turn(self) -> tuple[Turn, Start]:
        """What the start that a running plan has come to was recorded as."""
        if not self._expected:
            raise DistributedError(
                "A collective would run out of its turn.",
                hint=self._failure and f"The ranks are out of step since {self._failure}",
            )
        return self._expected.popleft()

    def abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Report an error that nobody has caught, and end every rank."""
        if not self.can_talk:
            self._report(kind, error, trace)
            return
        try:
            from traceback import format_exception  # noqa: PLC0415 - it is slow to import

            heading = f"Rank {self.rank} of {self.size} has failed, which ends the job.\n"
            if self._report is sys.__excepthook__:  # in one piece, since other ranks may write too
                sys.stderr.write("".join([heading, *format_exception(kind, error, trace)]))
            else:
                sys.stderr.write(heading)
                self._report(kind, error, trace)
        finally:
            self._end_job()

    def _end_job(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        time.sleep(OUTPUT_SECONDS)
        self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def _leave(self) -> None:
        """Ending is a turn too, so that no rank waits for one that has gone."""
        if self.can_talk:
            try:
                with self.talking():
                    self.channel.agree(LAST_TURN)
            except BaseException as error:
                self.abort(type(error), error.with_traceback(None), None)


WORLD = World()
if (_mpi := start_mpi()) is not None:
    WORLD.join(_mpi)
