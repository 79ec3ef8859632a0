"""Time published models beside their fastest runtimes, and check that the results agree."""

import argparse
import math
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks import machine, tables
from benchmarks.match import Match, Rules
from benchmarks.published.contenders import CONTENDERS, OURS, PEERS, PublishedWorker, entrants
from benchmarks.published.conversions import FOLDER
from benchmarks.published.rows import ROWS, TOLERANCES
from benchmarks.results import Results


class PublishedMatch(Match):
    workloads, worker, entrants = ROWS, PublishedWorker, staticmethod(entrants)
    oracles = tuple(CONTENDERS)

    def peaks(self):
        return []


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="run the rows whose name has one of these, in any case")
    add("--precision", nargs="+", choices=TOLERANCES, default=["float32"])
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--rounds", type=int, default=5, help="bursts for each contender")
    add("--results", type=Path, help="a JSON file for the figures")
    add("--caches", type=Path, default=FOLDER / "caches", help="where compiled code is kept")
    arguments = parser.parse_args()
    arguments.names = [
        name
        for name, row in ROWS.items()
        if row.precision in arguments.precision
        and any(word.lower() in name.lower() for word in arguments.only or [""])
    ]
    if not arguments.names:
        parser.error(f"the rows are: {'; '.join(ROWS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def speed_row(results, name):
    row = {each.title: tables.duration(results.seconds(name, x)) for x, each in CONTENDERS.items()}
    for ours, each in OURS.items():
        gain = results.speedup(name, ours, PEERS)
        row[f"{each.title} over the fastest peer"] = tables.shown(gain, "times")
    return {"Model": name, **row}


def memory_row(results, name):
    peaks = {each.title: results.figure(name, x, "bytes") for x, each in CONTENDERS.items()}
    return {"Peak memory": name, **{title: tables.megabytes(n) for title, n in peaks.items()}}


def summary(results):
    names = [name for name in results.rows if ROWS[name].task == "inference"]
    for ours, each in OURS.items():
        gains = [results.speedup(name, ours, PEERS) for name in names]
        if gains := [gain for gain in gains if not math.isnan(gain)]:
            mean, least = (
                tables.shown(f(gains), "times") for f in (statistics.geometric_mean, min)
            )
            yield f"Encoders, {each.title}: {mean} by geometric mean, and at least {least}."


def main():
    arguments = parse()
    os.environ["OMP_NUM_THREADS"] = str(machine.thread_count())  # every contender follows it
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parts, caches = frozenset(["speed", "memory"]), arguments.caches.absolute()
    rules, results = (
        Rules(arguments.contenders, parts, "cpu", arguments.rounds, caches),
        Results({}),
    )
    for name in arguments.names:
        began = time.perf_counter()
        results.merge(name, row := PublishedMatch(name, rules).play())
        tables.show_progress(results, name, row, time.perf_counter() - began)
        if arguments.results:
            results.save(arguments.results)
    for make_row in speed_row, memory_row:
        print(tables.markdown([make_row(results, name) for name in results.rows]), end="\n\n")
    print(*summary(results), *results.errors(), sep="\n")
    return int(bool(results.errors()))


if __name__ == "__main__":
    sys.exit(main())
