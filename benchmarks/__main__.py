"""Time jitloom and PyTorch in turn, check that their results agree, and print the ratios."""

import argparse
import statistics
import subprocess
import sys
from functools import partial

import torch

import jitloom as jt
from benchmarks import workloads
from benchmarks.harness import play

CPU = {
    "matmul 1024": workloads.matmul,
    "ten-op chain, 4M elements": workloads.elementwise_chain,
    "ResNet-18 training, 16x224x224": workloads.resnet18_training,
    "ResNet-18 training, 32x64x64": partial(workloads.resnet18_training, batch=32, side=64),
    "hand-written conv (peer: nn.Conv)": workloads.hand_written_convolution,
}


def import_seconds(module):
    """In a fresh interpreter, with NumPy's share included."""
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(3))
    return statistics.median(map(float, runs))


def show(name, ours, peer, ratio, rate=""):
    print(f"{name:<38}{ours * 1e3:>11.3f}{peer * 1e3:>11.3f}{ratio:>8.2f}  {rate}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose name has this")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'workload':<38}{'jitloom ms':>11}{'peer ms':>11}{'ratio':>8}")
    for name, workload in CPU.items():
        if arguments.only in name:
            torch.manual_seed(0)
            match = workload("cpu")
            score = play(match, arguments.rounds, wait=lambda: jt.sync_all(True))
            rate = f"{match.flops / score.ours / 1e9:.0f} GFLOP/s" if match.flops else ""
            rate = f"{match.bytes / score.ours / 1e9:.0f} GB/s" if match.bytes else rate
            show(name, score.ours, score.peer, score.ratio, rate)
    if arguments.only in "import":
        ours, peer = import_seconds("jitloom"), import_seconds("torch")
        show("import", ours, peer, ours / peer)


if __name__ == "__main__":
    main()
