"""ONNX Runtime on jitloom's export of published models, beside its time on PyTorch's export.

PyTorch's has static shapes. jitloom's has a dynamic batch and, for tokens, a dynamic length.
"""

# ruff: noqa: PLC0415 - the exporting process decides what `torch` is

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.published.conversions import converted, traceable
from benchmarks.published.rows import FLOAT32_ROWS
from benchmarks.published.runtimes import _threads


def export(row, path):
    """Gives the seconds that it takes."""
    from jitloom._alias import alias_with_children

    alias_with_children("torch")
    import torch

    model, inputs = traceable(row)
    axes = {0: "batch", 1: "length"} if row.input == "input_ids" else {0: "batch"}
    names, start = list(row.inputs()), time.perf_counter()
    torch.onnx.export(
        model, inputs, path, input_names=names, dynamic_axes=dict.fromkeys(names, axes)
    )
    return time.perf_counter() - start


def compare(row, paths, seconds):
    """The median milliseconds of each, in alternating turns, and how far their results differ."""
    import onnxruntime

    options, inputs = onnxruntime.SessionOptions(), row.inputs()
    options.intra_op_num_threads = _threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the other one runs next
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    ours, theirs = (each.run(None, inputs)[0] for each in sessions)
    times, end = ([], []), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for session, taken in zip(sessions, times, strict=True):
            for _ in range(3):
                start = time.perf_counter()
                session.run(None, inputs)
                taken.append(1000 * (time.perf_counter() - start))
    return *map(statistics.median, times), np.abs(ours - theirs).max() / np.abs(theirs).max()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.published.onnx_export", None, __doc__)
    parser.add_argument("words", nargs="*", help="take the rows whose names have one of these")
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each row")
    options = parser.parse_args()
    for name, row in FLOAT32_ROWS.items():
        if row.task != "inference" or not any(word in name for word in options.words or [""]):
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            exporting = process.submit(export, row, path := Path(folder, "model.onnx")).result()
            ours, theirs, error = compare(row, (path, converted(row, "onnx")), options.seconds)
        print(
            f"{name}: {ours:.2f} ms against {theirs:.2f} ms, a ratio of {ours / theirs:.2f}; "
            f"exported in {exporting:.1f} s; results differ by {error:.0e}"
        )


if __name__ == "__main__":
    main()
