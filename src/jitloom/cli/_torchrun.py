"""`jitloom run --nproc-per-node`: what torchrun does for a script, over MPI."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import NoReturn

from jitloom.cli._main import UsageError

OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
"""Open MPI 4 and 5 would otherwise refuse more ranks than cores."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("in place of torchrun; implies --as torch")
    job.add_argument(
        "--nproc-per-node", "--nproc_per_node", metavar="N", help="a number of ranks, gpu or cpu"
    )
    job.add_argument("--standalone", action="store_true", help="on this host, as is always so")
    job.add_argument("--nnodes", choices=["1"], help="for more hosts, run this under mpiexec")


def find_mpiexec() -> str | None:
    """A wheel puts its launcher beside Python, which need not be on the PATH."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("mpiexec", path=folders)


def _rank_count(given: str) -> int:
    from jitloom._engine.backends import gpu_count  # noqa: PLC0415 - slow to import
    from jitloom._engine.backends.host import usable_cpus  # noqa: PLC0415

    counters: dict[str, Callable[[], int]] = {
        "gpu": gpu_count,
        "cpu": usable_cpus,
        "auto": lambda: gpu_count() or usable_cpus(),
    }
    if given not in counters and not given.isdecimal():
        raise UsageError(f"--nproc-per-node takes a number, gpu, cpu or auto, not {given!r}.")
    if not (count := counters[given]() if given in counters else int(given)):
        raise UsageError(f"--nproc-per-node {given} would start no process.")
    return count


def _is_rank() -> bool:
    world = sys.modules.get("jitloom._engine.backends.world")  # which a rank has imported
    return world is not None and world.WORLD.is_launched


def launch(ranks: str, words: Sequence[str]) -> NoReturn:
    """Become the launcher of `jitloom run WORDS`, so that signals and the status are its own."""
    count = _rank_count(ranks)
    if _is_rank():
        raise UsageError("A launcher has started the ranks already. Leave out --nproc-per-node.")
    if not (importlib.util.find_spec("mpi4py") and (mpiexec := find_mpiexec())):
        raise UsageError("This needs mpi4py and mpiexec. `pip install mpi4py mpich` brings both.")
    command = [mpiexec, "-n", str(count), sys.executable, "-u", "-m", "jitloom", "run", *words]
    variables = OVERSUBSCRIBE | dict(os.environ)
    variables.pop("JITLOOM_MPI", None)  # the ranks would each train alone
    os.execve(mpiexec, command, variables)


def describe_job() -> None:
    """In a rank, set those of torchrun's variables that joining the job has not."""
    if not _is_rank():
        return
    from jitloom._engine.backends.world import WORLD  # noqa: PLC0415

    mpi = WORLD.communicator.mpi
    first_host = mpi.COMM_WORLD.bcast(mpi.Get_processor_name())
    os.environ.setdefault("MASTER_ADDR", first_host if WORLD.hosts > 1 else "localhost")
    os.environ.setdefault("MASTER_PORT", "29500")  # nothing listens there
    os.environ.update(
        GROUP_RANK=str(WORLD.host),
        GROUP_WORLD_SIZE=str(WORLD.hosts),
        ROLE_RANK=str(WORLD.rank),
        ROLE_WORLD_SIZE=str(WORLD.size),
        TORCHELASTIC_RUN_ID="none",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
    )
