"""Open and read a large checkpoint with jitloom and with PyTorch, each time in a fresh process."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TENSOR_SHAPE = 1024, 2048
TENSOR_BYTES = 4 * TENSOR_SHAPE[0] * TENSOR_SHAPE[1]
ROWS = (
    *(("jitloom", "pth"), ("torch.load", "pth"), ("jitloom", "safetensors")),
    *(("jitloom mmap", "pth"), ("jitloom mmap", "safetensors")),
)
COLUMNS = "open s", "open MB", "read all s", "read all MB"


def peak_megabytes():
    scale = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale / 1e6


def write(folder, gigabytes):
    import safetensors.torch  # noqa: PLC0415 - a child inherits its parent's peak memory
    import torch  # noqa: PLC0415

    count = max(round(float(gigabytes) * 2**30 / TENSOR_BYTES), 1)
    state = {f"layers.{n}.weight": torch.rand(TENSOR_SHAPE) for n in range(count)}
    torch.save(state, Path(folder, "large.pth"))
    safetensors.torch.save_file(state, Path(folder, "large.safetensors"))


def measure(reader, path):
    """Reading all means that every tensor is in the library's own memory and has been summed."""
    library = __import__("torch" if reader == "torch.load" else "jitloom")
    ones = library.ones(TENSOR_SHAPE)
    (ones if reader == "torch.load" else ones.sync()).sum().item()  # compiling is not measured
    before, start = peak_megabytes(), time.perf_counter()
    state = library.load(path, mmap=reader.endswith("mmap"))
    opened = time.perf_counter() - start, peak_megabytes() - before
    total = sum(tensor.sum().item() for tensor in state.values())
    print(json.dumps([*opened, time.perf_counter() - start, peak_megabytes() - before, total]))


def in_fresh_process(function, *arguments):
    code = f"import sys, benchmarks.checkpoints as b; b.{function.__name__}(*sys.argv[1:])"
    return subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of each of the two files")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    results = {row: [] for row in ROWS}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write, folder, arguments.gigabytes)
        for _ in range(arguments.rounds):
            for (reader, extension), runs in results.items():
                path = Path(folder, f"large.{extension}")
                runs.append(json.loads(in_fresh_process(measure, reader, path)))
    totals = [run[-1] for runs in results.values() for run in runs]
    if max(totals) - min(totals) > 1e-5 * max(totals):
        raise AssertionError(f"the sums of the elements differ: {totals}")

    print(f"{arguments.gigabytes} GiB in the page cache; medians; memory is the growth of peak RSS")
    print(" " * 28 + "".join(f"{column:>13}" for column in COLUMNS))
    for (reader, extension), runs in results.items():
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        cells = (f"{x:>13.{digits}f}" for x, digits in zip(medians, (3, 0, 3, 0), strict=False))
        print(f"{f'{reader}, .{extension}':<28}" + "".join(cells))


if __name__ == "__main__":
    main()
