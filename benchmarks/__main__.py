"""Measure jitloom beside its peers, check that their results agree, and judge the targets."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jitloom as jt
from benchmarks import machine, tables
from benchmarks.contenders import CHOICES
from benchmarks.match import Match, Rules
from benchmarks.results import Results
from benchmarks.workloads import CPU, CUDA, SCALING, SUITE

FIGURES = ("speed", "start", "memory")
PARTS = (*FIGURES, "scaling")
FOLDER = Path(__file__).parents[1] / "build" / "benchmark"
IMPORTS = ("from jitloom import Var", "import torch")


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="run the rows whose name has one of these, in any case")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--parts", nargs="+", choices=PARTS, help="by default all, or on a GPU only speed")
    add("--contenders", nargs="+", choices=CHOICES, help="by default all, or on a GPU the first 3")
    add("--compile", action="store_true", help="add torch.compile to the contenders")
    add("--rounds", type=int, default=5, help="bursts for each contender")
    add("--results", type=Path, help=f"the JSON file to merge into; by default one in {FOLDER}")
    add("--caches", type=Path, default=FOLDER / "caches", help="where compiled code is kept")
    arguments = parser.parse_args(argv)

    on_gpu = arguments.device == "cuda"
    arguments.parts = frozenset(arguments.parts or (["speed"] if on_gpu else PARTS))
    arguments.contenders = arguments.contenders or (CHOICES[:3] if on_gpu else CHOICES)
    arguments.contenders = (*arguments.contenders, *["compile"] * arguments.compile)
    arguments.results = arguments.results or FOLDER / f"{arguments.device}.json"
    if on_gpu and (arguments.parts != {"speed"} or "onnx" in arguments.contenders):
        parser.error("on a GPU only speed is measured, and not ONNX Runtime's")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def is_wanted(name, arguments):
    return not arguments.only or any(word.lower() in name.lower() for word in arguments.only)


def schedule(arguments):
    """The rules for each row. Only the suite's starts and memory are of interest."""

    def rules(parts, contenders=arguments.contenders):
        caches = arguments.caches.absolute()
        return Rules(contenders, frozenset(parts), arguments.device, arguments.rounds, caches)

    rows = {
        name: rules(arguments.parts & (set(FIGURES) if name in SUITE else {"speed"}))
        for name in (CUDA if arguments.device == "cuda" else CPU)
    }
    if "scaling" in arguments.parts:
        pair = tuple(each for each in arguments.contenders if each in ("jitloom", "eager"))
        rows |= dict.fromkeys(SCALING, rules(FIGURES, pair))
    return {name: each for name, each in rows.items() if each.parts and is_wanted(name, arguments)}


def results_to_extend(path, device):
    here = machine.describe(device)
    results = Results.load(path) if path.exists() else Results(here)
    if (there := results.machine["hardware"]) != here["hardware"]:
        sys.exit(f"{path} is from {there}, but this is {here['hardware']}. Choose other --results.")
    results.machine = here
    return results


def import_seconds(statement):
    """In a fresh interpreter, NumPy's share included."""
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(3))
    return statistics.median(map(float, runs))


def main(argv=None):
    arguments = parse(argv)
    rows = schedule(arguments)
    times_imports = "start" in arguments.parts and is_wanted("import", arguments)
    if not rows and not times_imports:
        sys.exit(f"No row of those parts has {' or '.join(map(repr, arguments.only))} in its name.")
    os.environ["OMP_NUM_THREADS"] = str(machine.thread_count())  # every contender follows it
    if arguments.parts & {"start", "scaling"}:
        compileall.compile_dir(Path(jt.__file__).parent, quiet=1)  # as in an installed package

    results, failed = results_to_extend(arguments.results, arguments.device), False
    if times_imports:
        results.imports = {statement: import_seconds(statement) for statement in IMPORTS}
        results.save(arguments.results)
    for name, rules in rows.items():
        began, row = time.perf_counter(), Match(name, rules).play()
        failed |= any("error" in figures for figures in row.values())
        results.merge(name, row)
        results.save(arguments.results)
        tables.show_progress(results, name, row, time.perf_counter() - began)
    print(tables.everything(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
