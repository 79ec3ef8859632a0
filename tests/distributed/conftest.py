import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from jitloom.cli._torchrun import OVERSUBSCRIBE, find_mpiexec

PROGRAMS = Path(__file__).parent / "programs"
HUNG_SECONDS = 240
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@pytest.fixture(scope="session")
def programs():
    return PROGRAMS


@pytest.fixture(scope="session")
def mpiexec():
    found = os.environ.get("JITLOOM_TEST_MPIEXEC") or find_mpiexec()
    if found is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("This needs mpi4py and mpiexec.")
    return found


@pytest.fixture(scope="session")
def is_open_mpi(mpiexec):
    return "open-mpi" in subprocess.check_output([mpiexec, "--version"], text=True)


@pytest.fixture(scope="session")
def launch(mpiexec):
    """Runs a file of programs/ on so many ranks of this host, or with None as a lone process."""

    def run(ranks, program, *arguments, fails=False, launcher=(mpiexec,), options=(), **variables):
        start = [*launcher, "-n", str(ranks)] if ranks else []
        python = [sys.executable, "-W", "error", *options]
        command = [*start, *python, PROGRAMS / program, *map(str, arguments)]
        variables |= OVERSUBSCRIBE if ranks != 1 else {}  # which also turns binding off
        paths = [*map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        variables["PYTHONPATH"] = os.pathsep.join([*paths, str(PROGRAMS.parents[1])])
        with subprocess.Popen(
            command,
            env=os.environ | AS_ROOT | variables,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as job:
            try:
                output, _ = job.communicate(timeout=HUNG_SECONDS)
            except subprocess.TimeoutExpired:
                job.terminate()  # which the launcher passes on to its ranks
                with suppress(subprocess.TimeoutExpired):
                    job.wait(10)
                job.kill()
                pytest.fail(f"The job hangs:\n{job.communicate()[0]}")
        assert bool(job.returncode) == fails, output
        return output

    return run
