"""What a launcher has left in this process: its variables, and its binding to cores."""

from __future__ import annotations

import faulthandler
import importlib
import os
from contextlib import suppress
from typing import Any

from jitloom._engine.errors import DistributedError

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
    is_numbered = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or (is_numbered and not has_mpi)
    if is_torchrun and _is_several("WORLD_SIZE"):
        cause, remedy = "WORLD_SIZE", "`jitloom run --nproc-per-node N` or mpiexec, not torchrun"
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


def count_sharing_cores(host: Any) -> int:
    """How many ranks of the communicator `host` may run on the cores that this one may."""
    if not hasattr(os, "sched_getaffinity"):
        return int(host.size)
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        _release_idle_cores(host.allgather(os.sched_getaffinity(0)))
    cores = os.sched_getaffinity(0)
    return sum(not cores.isdisjoint(each) for each in host.allgather(cores))


def _release_idle_cores(bound: list[set[int]]) -> None:
    """Open MPI binds each rank as if it had one thread, and does not say whether it was asked to.

    If that leaves some of the launcher's cores idle, the ranks get them all.
    """
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) <= min(map(len, bound)):
        return
    with suppress(OSError):  # the launcher may be another user's, or outside a container
        offered = os.sched_getaffinity(os.getppid())
        if offered > set().union(*bound):
            os.sched_setaffinity(0, offered)
