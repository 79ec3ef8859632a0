"""Time programs that change from step to step, from an empty kernel cache, beside PyTorch eager."""

import argparse
import math
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing

from benchmarks import tables
from benchmarks.process import WorkerProcess
from benchmarks.research.kits import CONTENDERS
from benchmarks.research.programs import PROGRAMS, Stepper

STEPS, WARM_STEPS = 30, 20
KEEP_PAGES = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 32))
PEER, *OURS = CONTENDERS


def seconds_of_each_step(name):
    """By contender. They take turns, and each result is compared with the peer's."""
    with ExitStack() as cleanup:
        processes, seconds = {}, {each: [] for each in CONTENDERS}
        for each in CONTENDERS:
            cache = cleanup.enter_context(tempfile.TemporaryDirectory())
            processes[each] = cleanup.enter_context(closing(WorkerProcess()))
            processes[each].create({"JITLOOM_CACHE": cache}, Stepper, name, each)
        for step in range(STEPS):
            results = {}
            for each, process in processes.items():
                results[each], elapsed = process.call(Stepper.timed)
                seconds[each].append(elapsed)
            if not all(math.isclose(x, results[PEER], rel_tol=5e-3) for x in results.values()):
                sys.exit(f"{name} gives {results} in step {step + 1}.")
    return seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.research", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose name has one of these")
    words = parser.parse_args().only or [""]
    names = [name for name in PROGRAMS if any(word.lower() in name.lower() for word in words)]
    if not names:
        parser.error(f"the rows are {', '.join(PROGRAMS)}")
    os.environ.update(KEEP_PAGES)  # for the workers: PyTorch is slower without
    rows, gains = [], {each: [] for each in OURS}
    for name in names:
        seconds = seconds_of_each_step(name)
        warm = {each: statistics.mean(times[-WARM_STEPS:]) for each, times in seconds.items()}
        rows.append(row := {"Program": name, PEER: tables.duration(warm[PEER])})
        for each in OURS:
            gains[each].append(warm[PEER] / warm[each])
            extra = sum(seconds[each]) - sum(seconds[PEER])
            row[each] = f"{tables.shown(gains[each][-1], 'times')}, {extra:+.1f} s"
        print(*row.values(), sep="; ", file=sys.stderr)
    means = {each: tables.shown(statistics.geometric_mean(gains[each]), "times") for each in OURS}
    print(tables.markdown([*rows, {"Program": "Geometric mean", PEER: "", **means}]))


if __name__ == "__main__":
    main()
