"""The fuzzer's long mode. It prints each failure, shrunk, and ends with a count of what ran."""

import argparse
import math
import os
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle

from fuzzing.rounds import outcomes
from fuzzing.setups import SETUPS

SCHEDULE = (
    ("cpu", "large", 25, 2),
    ("cpu-O0", "static", 40, 20),
    ("sanitized", "large", 10, 1),
    ("cpu-O0", "tensors", 150, 40),
    ("reference", "static", 100, 4),
    ("reference", "step", 100, 3),
    ("reference", "saved", 50, 1),
    ("reference", "onnx", 50, 2),
    ("cpu-O0", "native", 10, 1),
    ("cpu-O0", "step", 20, 6),
    ("reference", "transforms", 100, 2),
    ("cpu-O0", "transforms", 20, 3),
    ("reference", "loops", 30, 6),
    ("cpu-O0", "loops", 10, 2),
    ("sanitized", "tensors", 20, 40),
    ("reference", "tensors", 400, 2),
    ("cpu", "tensors", 30, 40),
    ("cpu-O0", "meta", 20, 4),
    ("16-lanes-O0", "tensors", 25, 40),
    ("sanitized", "meta", 8, 4),
    ("clang", "tensors", 15, 40),
    ("regions-O0", "tensors", 40, 4),
    ("regions-O0", "step", 10, 2),
)
"""Setup, family, programs, and cases of each. It repeats with further seeds."""


def main():
    parser = argparse.ArgumentParser("python -m fuzzing", description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000, help="stop after so many")
    parser.add_argument("--minutes", type=float, default=math.inf, help="or after so long")
    parser.add_argument("--seed", type=int, default=10_000, help="of the first program")
    parser.add_argument("--cases", type=int, default=math.inf, help="at most so many of each")
    parser.add_argument("--setup", choices=SETUPS, help="use only this one")
    parser.add_argument("--family", choices={row[1] for row in SCHEDULE}, help="use only this one")
    options = parser.parse_args()

    rows = [
        (options.setup or s, *rest) for s, *rest in SCHEDULE if options.family in (None, rest[0])
    ]
    for setup in {row[0] for row in rows if SETUPS[row[0]].environment() is None}:
        print(f"This machine lacks what {setup} needs.")
        rows = [row for row in rows if row[0] != setup]
    programs, cases, failures = Counter(), Counter(), 0
    deadline = time.monotonic() + 60 * options.minutes
    for setup, family, size, count in cycle(rows):
        done = programs.total()
        if done >= options.programs or time.monotonic() > deadline:
            break
        seeds = range(options.seed + done, options.seed + min(done + size, options.programs))
        for outcome in outcomes(setup, family, seeds, min(count, options.cases)):
            programs[setup, family] += 1
            cases[setup, family] += outcome.cases
            if outcome.report:
                failures += 1
                again = f"--setup {setup} --family {family} --seed {outcome.seed} --programs 1"
                print(f"\nFAILED {again}\n{outcome.report}\n", flush=True)
            if time.monotonic() > deadline:
                break
        print(
            f"{setup} {family}: {programs[setup, family]} programs, {cases[setup, family]} cases",
            flush=True,
        )
    print(f"{programs.total()} programs, {cases.total()} cases, {failures} failures")
    return failures > 0 or not programs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="jitloom-fuzzing-") as cache:
        os.environ.setdefault("JITLOOM_CACHE", cache)
        sys.exit(main())
