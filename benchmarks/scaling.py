"""Training throughput of several MPI ranks on this host beside one process, with a thread each.

Every rank takes the batch that the one process takes. Rounds alternate between the two.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders import make_step
from benchmarks.workloads import WORKLOADS

WORKLOAD = "ResNet-18 training"
TARGET_RANKS, TARGET = 2, 1.7
WARM_UP_STEPS = 4


def measure(contender, steps):
    """Prints the median seconds of a step. Ranks keep pace, so rank 0 speaks for all."""
    step, seconds = make_step(WORKLOADS[WORKLOAD], contender), []
    for _ in range(WARM_UP_STEPS + int(steps)):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    if sys.modules["jitloom"].rank == 0:
        print(statistics.median(seconds[WARM_UP_STEPS:]))


def step_seconds(launcher, contender, steps):
    code = "import sys, benchmarks.scaling as b; b.measure(*sys.argv[1:])"
    command = [*launcher, sys.executable, "-c", code, contender, str(steps)]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=variables, stdin=subprocess.DEVNULL))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--ranks", type=int, default=TARGET_RANKS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed in each round")
    parser.add_argument("--static", action="store_true", help="convert the step with to_static")
    arguments = parser.parse_args()
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (mpiexec := shutil.which("mpiexec", path=folders)):
        parser.error("there is no mpiexec; `pip install mpi4py mpich` brings one")

    ranks, contender = arguments.ranks, "static" if arguments.static else "jitloom"
    launchers = [], [mpiexec, "-n", str(ranks)]
    rounds = [
        [step_seconds(launcher, contender, arguments.steps) for launcher in launchers]
        for _ in range(arguments.rounds)
    ]
    alone, together = map(statistics.median, zip(*rounds, strict=True))
    gains = [ranks * one / several for one, several in rounds]
    gain = statistics.median(gains)
    print(f"{WORKLOAD}, {WORKLOADS[WORKLOAD].size} on each rank; medians")
    print(f"one process: {1000 * alone:.0f} ms a step; {ranks} ranks: {1000 * together:.0f} ms")
    print(f"throughput: {gain:.2f} times, from {min(gains):.2f} to {max(gains):.2f} by round")
    if ranks == TARGET_RANKS:
        print(f"the target of {TARGET} is {'met' if gain >= TARGET else 'missed'}")


if __name__ == "__main__":
    main()
