"""Training throughput of several MPI ranks on this host, with a thread each.

Each round times one process alone, then all processes side by side without exchanging anything,
then the same processes as the ranks of a job. All take the same batch. The second figure is what
the host allows, so the third falls short of it only by the exchange.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import jitloom as jt
from benchmarks.contenders import make_step
from benchmarks.workloads import WORKLOADS
from jitloom.cli._torchrun import find_mpiexec

WORKLOAD = "ResNet-18 training"
TARGET = 0.92
WARM_UP_STEPS = 4


def steps_a_second(step, count):
    start = time.perf_counter()
    for _ in range(count):
        step()
    return count / (time.perf_counter() - start)


def measure(contender, rounds, count):
    """For each round, the steps a second of one process, of independent ones, and of ranks."""
    together = make_step(WORKLOADS[WORKLOAD], contender)
    steps_a_second(together, WARM_UP_STEPS)
    with jt.single_process_scope():
        apart = make_step(WORKLOADS[WORKLOAD], contender)
        steps_a_second(apart, WARM_UP_STEPS)
    for _ in range(rounds):
        jt.mpi.barrier()
        with jt.single_process_scope() as is_first:
            alone = steps_a_second(apart, count) if is_first else 0.0
        jt.mpi.barrier()
        with jt.single_process_scope():
            independent = steps_a_second(apart, count)
        jt.mpi.barrier()
        yield (
            jt.array([alone, independent, steps_a_second(together, count)])
            .mpi_all_reduce()
            .tolist()
        )


def spread(ratios, form):
    low, middle, high = (f"{pick(ratios):{form}}" for pick in (min, statistics.median, max))
    return f"{middle}, from {low} to {high} by round"


def report(rounds):
    size = jt.world_size
    alone, independent, ranks = map(statistics.median, zip(*rounds, strict=True))
    shares = [ranks / independent for _, independent, ranks in rounds]
    print(f"{WORKLOAD}, {WORKLOADS[WORKLOAD].size} on each of {size} ranks; medians")
    print(
        f"a step: {1e3 / alone:.0f} ms alone, {1e3 * size / independent:.0f} ms side by side, ",
        end="",
    )
    print(f"{1e3 * size / ranks:.0f} ms in the job")
    print("independent processes over one:", spread([x[1] / x[0] for x in rounds], ".2f"))
    print("ranks over one process:", spread([x[2] / x[0] for x in rounds], ".2f"))
    print("ranks over independent processes:", spread(shares, ".0%"))
    is_met = statistics.median(shares) >= TARGET
    print(f"the target of {TARGET:.0%} is {'met' if is_met else 'missed'}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8, help="of each kind in a round")
    parser.add_argument("--static", action="store_true", help="convert the step with to_static")
    arguments = parser.parse_args()
    if jt.in_mpi:
        contender = "static" if arguments.static else "jitloom"
        rounds = list(measure(contender, arguments.rounds, arguments.steps))
        if jt.rank == 0:
            report(rounds)
        return
    if not (mpiexec := find_mpiexec()):
        parser.error("there is no mpiexec; `pip install mpi4py mpich` brings one")
    command = [mpiexec, "-n", str(arguments.ranks), sys.executable, "-m", "benchmarks.scaling"]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "JITLOOM_MPI": "1"}
    subprocess.run([*command, *sys.argv[1:]], env=variables, stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
