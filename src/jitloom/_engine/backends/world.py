"""This process's rank in an MPI job, and the order of its collectives.

Importing this module starts MPI and joins the job, if a launcher has started the process.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.launchers import count_sharing_cores, start_mpi
from jitloom._engine.errors import DistributedError
from jitloom._engine.purity import opaque

if TYPE_CHECKING:
    from jitloom._engine.backends.communicator import Communicator
    from jitloom._engine.ir.collective import Ranks, Start


OUTPUT_SECONDS = 0.2
"""A launcher drops the output that it has not forwarded when the job is aborted."""


class Fingerprint(NamedTuple):
    """Identifies a collective. All ranks must agree on its action and its operands."""

    action: str
    """It completes "Rank 1 is at ..."."""
    operands: tuple[str, ...] = ()
    where: Callable[[], str] = str


@opaque
class RankInfo(NamedTuple):
    """A process's place in a group."""

    rank: int
    size: int


@opaque
class World:
    communicator: Communicator
    host_file: int
    """The descriptor of an unlinked file that all ranks on this host have open."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.local_rank, self.local_size = 0, 1
        """Among the ranks on this host."""
        self.host, self.hosts = 0, 1
        """Its host's number, and how many there are."""
        self.sharing_cores = 1
        """How many ranks may run on the cores that this one may."""
        self.is_launched = False
        self.is_active = False
        """Whether ops work with the other ranks. If not, they act as in a job of one."""
        self.sequence_number = 0
        """How many collectives this rank has begun."""
        self._pid = os.getpid()
        self._expected: deque[tuple[Fingerprint, Start]] = deque()
        self._failure = ""

    def join(self, mpi: Any) -> None:
        # A process that is alone should not pay for it.
        from jitloom._engine.backends.communicator import Communicator  # noqa: PLC0415
        from jitloom._engine.backends.heartbeat import Heartbeat  # noqa: PLC0415

        self._mpi, self._report = mpi, sys.excepthook
        sys.excepthook = self.abort
        host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self.local_rank, self.local_size = host.rank, host.size
        leaders = mpi.COMM_WORLD.allgather(host.bcast(self.rank))
        self.host, self.hosts = sorted(set(leaders)).index(leaders[self.rank]), len(set(leaders))
        self.sharing_cores = count_sharing_cores(host)
        # Within a host the cores do the copying, and the launcher sees a rank die.
        has_threads = self.hosts > 1 and mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self.communicator = Communicator(mpi, spans_hosts=self.hosts > 1, in_background=has_threads)
        self._heartbeat = Heartbeat(mpi, self._abort_with) if has_threads else None
        import tempfile  # noqa: PLC0415 - slow to import

        with tempfile.NamedTemporaryFile(prefix="jitloom-") as own:
            self.host_file = os.open(host.bcast(own.name), os.O_RDWR)
            host.Barrier()
        self.is_launched = self.is_active = True
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.local_rank),
            LOCAL_WORLD_SIZE=str(self.local_size),
        )
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_active", False))
        atexit.register(self._leave)

    def place_in(self, ranks: Ranks) -> RankInfo:
        if not ranks:
            return RankInfo(self.rank, self.size)
        return RankInfo(ranks.index(self.rank), len(ranks))

    @property
    def can_communicate(self) -> bool:
        is_rank = self.is_launched and os.getpid() == self._pid
        return is_rank and not self._mpi.Is_finalized()

    @contextmanager
    def communicating(self, expected: Sequence[tuple[Fingerprint, Start]] = ()) -> Iterator[None]:
        """Scope of the `expected` collectives. Other ranks cannot roll back: failure is final."""
        if self._failure:
            raise DistributedError(f"The ranks are out of step since this error: {self._failure}")
        if not self.can_communicate:
            raise DistributedError("A collective cannot run after a fork or after MPI has ended.")
        self._expected.extend(expected)
        try:
            yield
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._expected.clear()
            self.communicator.abandon()
            raise

    def next_collective(self) -> tuple[Fingerprint, Start]:
        """The recorded collective that a running plan is about to start."""
        if not self._expected:
            raise DistributedError(
                "A collective would run out of order.",
                hint=self._failure and f"The ranks are out of step since {self._failure}",
            )
        return self._expected.popleft()

    def abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Report an error that nobody has caught, and end every rank."""
        if not self.can_communicate:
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

    def _abort_with(self, error: BaseException) -> None:
        self.abort(type(error), error.with_traceback(None), None)

    def _leave(self) -> None:
        if self.can_communicate:
            try:
                with self.communicating():
                    self.communicator.leave()
                if self._heartbeat is not None:
                    self._heartbeat.stop()
            except BaseException as error:
                self._abort_with(error)


Bytes = NDArray[np.uint8]


def start_on_host(parts: Sequence[Bytes], result: Bytes) -> Callable[[], None]:
    """Start the next collective on host memory, and return the function that waits for it."""
    fingerprint, start = WORLD.next_collective()
    collective = start.collective
    rank, size = WORLD.place_in(collective.ranks)
    own = result.reshape(size, -1)[rank] if collective.kind == "all_gather" else result
    if not parts:
        own.fill(0)
    elif not np.may_share_memory(parts[0], own):  # a lone part may lie there already
        np.concatenate(parts, out=own)
    elements: NDArray[Any] = result.view(start.dtype.numpy)
    work = WORLD.communicator.start(fingerprint, collective, elements)

    def wait() -> None:
        WORLD.communicator.wait(work)
        if collective.kind == "reduce" and rank != collective.root:
            result.fill(0)

    return wait


WORLD = World()
if (_mpi := start_mpi()) is not None:
    WORLD.join(_mpi)
