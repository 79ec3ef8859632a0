"""Programs run in other processes, so that a crash is one more report."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from fuzzing.setups import SETUPS


class Outcome(NamedTuple):
    seed: int
    cases: int
    report: str | None


def outcomes(setup, family, seeds, cases):
    """One for each of the range `seeds`."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | SETUPS[setup].environment() | {"PYTHONPATH": path}
    first = seeds.start
    while first < seeds.stop:
        arguments = map(str, (setup, family, first, seeds.stop, cases))
        command = [sys.executable, "-m", "fuzzing.worker", *arguments]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
            try:
                for line in worker.stdout:
                    yield Outcome(**json.loads(line))
                    first += 1
                worker.wait()
            finally:
                worker.kill()
        if first < seeds.stop:
            yield Outcome(first, 0, f"Crash: the process ended with status {worker.returncode}")
            first += 1
