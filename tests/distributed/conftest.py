import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
HUNG_SECONDS = 240


@pytest.fixture(scope="session")
def launch():
    """Runs a file of programs/ on so many ranks of this host, or with None as a lone process."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec", path=folders)
    if launcher is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("This needs mpi4py and mpiexec.")

    def run(ranks, program, *arguments, fails=False, **variables):
        start = [launcher, "-n", str(ranks)] if ranks else []
        command = [*start, sys.executable, "-W", "error", PROGRAMS / program, *map(str, arguments)]
        paths = [*map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        variables["PYTHONPATH"] = os.pathsep.join([*paths, str(PROGRAMS.parents[1])])
        with subprocess.Popen(
            command,
            env=os.environ | variables,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as job:
            try:
                output, _ = job.communicate(timeout=HUNG_SECONDS)
            except subprocess.TimeoutExpired:
                job.terminate()  # which the launcher passes on to its ranks
                pytest.fail(f"The job hangs:\n{job.communicate()[0]}")
        assert bool(job.returncode) == fails, output
        return output

    return run
