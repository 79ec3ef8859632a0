"""Who is measured. A framework is imported only when one of its contenders is built."""

import time
from importlib import import_module
from typing import NamedTuple

from benchmarks.published.rows import ROWS, TOLERANCES
from benchmarks.worker import Worker, peak_bytes

FLOATS = ("float32", "bfloat16")
ALL_TASKS = ("inference", "training", "prompt", "decoding")


class Contender(NamedTuple):
    title: str
    runtime: str
    """Its class in `runtimes`."""
    options: dict
    tasks: tuple[str, ...] = ALL_TASKS
    precisions: tuple[str, ...] = tuple(TOLERANCES)


PEERS = {
    "eager": Contender("PyTorch", "PyTorch", {}),
    "compile": Contender(
        "`torch.compile`", "PyTorch", {"backend": "inductor"}, ("inference", "training"), FLOATS
    ),
    "openvino": Contender("OpenVINO", "OpenVino", {}, ("inference", "prompt"), FLOATS),
    "onnx": Contender("ONNX Runtime", "OnnxRuntime", {}, ("inference", "prompt"), ("float32",)),
    "llama.cpp": Contender("llama.cpp", "LlamaCpp", {}, ("prompt", "decoding")),
}
"""PyTorch runs the rows of integer weights in float32, as their oracle."""
OURS = {
    "jitloom": Contender("jitloom", "Jitloom", {}),
    "jitloom-compile": Contender("jitloom compiled", "Jitloom", {"backend": "inductor"}),
    "backend": Contender(
        '`backend="jitloom"`', "PyTorch", {"backend": "jitloom"}, precisions=FLOATS
    ),
}
CONTENDERS = PEERS | OURS


def entrants(row, chosen):
    return [
        name
        for name, each in CONTENDERS.items()
        if name in chosen and row.task in each.tasks and row.precision in each.precisions
    ]


def make_runtime(row, contender):
    each = CONTENDERS[contender]
    return getattr(import_module("benchmarks.published.runtimes"), each.runtime)(
        row, **each.options
    )


def make_step(name, contender="jitloom"):
    """A function of no arguments that does the work once and returns the result as an array."""
    return make_runtime(ROWS[name], contender).step()


class PublishedWorker(Worker):
    def __init__(self, name, contender, device):
        self.began = time.perf_counter()
        self.tasks = make_runtime(ROWS[name], contender)
        self.bytes_at_import = peak_bytes()
        self.step = self.tasks.step()
