"""Time a published model's native library, from a C program, beside the compiled model.

python -m benchmarks.published.native "MiniLM, 1x16 tokens" "ResNet-50, batch 8"
"""

import argparse
import re
import statistics
import subprocess
import time
from pathlib import Path

import jitloom as jt
from benchmarks.published.contenders import make_runtime
from benchmarks.published.models import load
from benchmarks.published.rows import FLOAT32_ROWS
from jitloom._engine.backends.host import find_compiler

ROWS = {
    name: row
    for name, row in FLOAT32_ROWS.items()
    if row.task == "inference" and row.input in ("input_ids", "pixel_values")
}
FOLDER = Path(__file__).parents[2] / "build" / "native"
WARMUPS, ROUNDS, SECONDS = 12, 3, 0.5


def build(row, folder, specializes):
    """The batch and the count of tokens are dynamic."""
    model, inputs = load(row)
    names = ["batch", "tokens"] if row.input == "input_ids" else ["batch"]
    specs = {k: jt.InputSpec([*names, *x.shape[len(names) :]], x.dtype) for k, x in inputs.items()}
    specialize = [dict(zip(names, row.shape, strict=False))] * specializes
    folder.mkdir(parents=True, exist_ok=True)
    jt.export(model, folder / "model.so", specs, specialize=specialize)
    source, library = Path(__file__).with_suffix(".c"), folder / "model.so"
    command = [*find_compiler(), "-O2", f"-I{folder}", source, library, "-o", folder / "program"]
    subprocess.run(command, check=True)


def in_c(row, folder):
    """The seconds from the process's start to its first result, and those of a later run."""
    start = time.monotonic()
    printed = subprocess.check_output([folder / "program", *map(str, (SECONDS, *row.shape))])
    first, later = map(float, printed.split())
    return first - start, later


def in_python(step):
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.published.native", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS, metavar="ROW")
    parser.add_argument("--specialize", action="store_true", help="for the row's own shape")
    parser.add_argument("--reuse", action="store_true", help="the libraries of an earlier run")
    options = parser.parse_args()
    for name in options.rows:
        row = ROWS[name]
        step = make_runtime(row, "jitloom-compile").step()
        folder = FOLDER / re.sub(r"\W+", "-", name if options.specialize else row.checkpoint)
        if not (options.reuse and (folder / "program").exists()):
            build(row, folder, options.specialize)
        for _ in range(WARMUPS):
            step()
        rounds = [(*in_c(row, folder), in_python(step)) for _ in range(ROUNDS)]
        first, native, compiled = (1000 * statistics.median(x) for x in zip(*rounds, strict=True))
        megabytes = (folder / "model.so").stat().st_size / 1e6
        print(
            f"{name}: library {native:.2f} ms, compiled {compiled:.2f} ms; "
            f"first result after {first:.0f} ms; {megabytes:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
