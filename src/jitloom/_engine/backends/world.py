"""This process's rank in an MPI job, and the order of its collectives.

Importing this module starts MPI and joins the job, if a launcher has started the process.
"""

from __future__ import annotations

import atexit
import faulthandler
import importlib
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

from jitloom._engine.errors import DistributedError
from jitloom._engine.purity import opaque

if TYPE_CHECKING:
    from jitloom._engine.backends.communicator import Communicator
    from jitloom._engine.ir.collective import Start


MPI_SWITCH = "JITLOOM_MPI"
"""With "0", a process stays alone whoever started it."""
START_TIMEOUT = "JITLOOM_MPI_START_SECONDS"

_RANKS = "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"


def start_mpi() -> Any:
    """The module `mpi4py.MPI` if a launcher has started this process, else None."""
    if os.environ.get(MPI_SWITCH) == "0":
        return None
    has_mpi = any(name in os.environ for name in _RANKS)
    _refuse_other_launchers(has_mpi)
    if not has_mpi:
        return None
    launched = next((int(os.environ[name]) for name in _SIZES if name in os.environ), None)
    try:
        mpi = _wait_for_every_rank_to_start(float(os.environ.get(START_TIMEOUT, 300)))
    except (ImportError, RuntimeError) as error:
        if launched == 1:
            return None
        raise DistributedError(
            f"An MPI launcher started this process, but mpi4py cannot be loaded: {error}.",
            hint=f'Install the "mpi" extra, or set {MPI_SWITCH}=0 to run independent processes.',
        ) from error
    if launched not in (None, mpi.COMM_WORLD.size):
        raise DistributedError(
            f"The launcher started {launched} processes, but MPI sees {mpi.COMM_WORLD.size}.",
            hint="Use the launcher that belongs to the MPI library that mpi4py loads.",
        )
    os.environ[MPI_SWITCH] = "0"  # a child inherits the launcher's variables, but is no rank
    return mpi


def _refuse_other_launchers(has_mpi: bool) -> None:
    """Their processes would each train alone, on all the data, and save over one another."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or ("RANK" in os.environ and not has_mpi)
    if is_torchrun and _is_several("WORLD_SIZE"):
        cause, remedy = "WORLD_SIZE", "`mpiexec -n N python ...` in place of torchrun"
    elif not has_mpi and _is_several("SLURM_STEP_NUM_TASKS"):
        cause, remedy = "SLURM_STEP_NUM_TASKS", "`srun --mpi=pmix`, or another of `srun --mpi=list`"
    else:
        return
    raise DistributedError(
        f"{cause} says that this is one of {os.environ[cause]} processes, but no MPI launcher "
        "has started them, so they cannot find each other.",
        hint=f"Use {remedy}, or set {MPI_SWITCH}=0 to run independent processes.",
    )


def _is_several(name: str) -> bool:
    count = os.environ.get(name, "")
    return count.isdecimal() and int(count) > 1


def _wait_for_every_rank_to_start(seconds: float) -> Any:
    """A launcher may not notice a process that has ended before it started MPI.

    MPI holds the GIL meanwhile, so only the fault handler's thread can give up. It shows this
    function's name.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        return importlib.import_module("mpi4py.MPI")
    finally:
        faulthandler.cancel_dump_traceback_later()


OUTPUT_SECONDS = 0.2
"""A launcher drops the output that it has not forwarded when the job is aborted."""


class Fingerprint(NamedTuple):
    """Identifies a collective. All ranks must agree on its action and its operands."""

    action: str
    """It completes "Rank 1 is at ..."."""
    operands: tuple[str, ...] = ()
    where: Callable[[], str] = str


@opaque
class World:
    communicator: Communicator
    host_file: int
    """The descriptor of an unlinked file that all ranks on this host have open."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.local_rank, self.local_size = 0, 1
        """Among the ranks on this host."""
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

        self._mpi, self._report = mpi, sys.excepthook
        sys.excepthook = self.abort
        host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self.local_rank, self.local_size = host.rank, host.size
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        self.sharing_cores = sum(not cores.isdisjoint(each) for each in host.allgather(cores))
        self.communicator = Communicator(mpi, spans_hosts=self.local_size < self.size)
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

    def _leave(self) -> None:
        """Exiting counts as a collective, so that no rank waits for one that has gone."""
        if self.can_communicate:
            try:
                with self.communicating():
                    self.communicator.match(Fingerprint("the end of its program"))
            except BaseException as error:
                self.abort(type(error), error.with_traceback(None), None)


Bytes = NDArray[np.uint8]


def start_on_host(parts: Sequence[Bytes], result: Bytes) -> Callable[[], None]:
    """Start the next collective on host memory, and return the function that waits for it."""
    fingerprint, start = WORLD.next_collective()
    collective = start.collective
    own = result.reshape(WORLD.size, -1)[WORLD.rank] if collective.kind == "all_gather" else result
    if not parts:
        own.fill(0)
    elif not np.may_share_memory(parts[0], own):  # a lone part may lie there already
        np.concatenate(parts, out=own)
    elements: NDArray[Any] = result.view(start.dtype.numpy)
    work = WORLD.communicator.start(fingerprint, collective, elements)

    def wait() -> None:
        WORLD.communicator.wait(work)
        if collective.kind == "reduce" and WORLD.rank != collective.root:
            result.fill(0)

    return wait


WORLD = World()
if (_mpi := start_mpi()) is not None:
    WORLD.join(_mpi)
