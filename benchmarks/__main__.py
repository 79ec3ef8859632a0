"""Time jitloom and PyTorch in turn, check that their results agree, and print the ratios."""

import argparse
import compileall
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import jitloom as jt
from benchmarks import workloads
from benchmarks.harness import burst, play
from jitloom._engine.devices.settings import SETTINGS

CPU = {
    "matmul 1024": workloads.matmul,
    "ten-op chain, 4M elements": workloads.elementwise_chain,
    "ResNet-18 training, 16x224x224": workloads.resnet18_training,
    "ResNet-18 training, 32x64x64": partial(workloads.resnet18_training, batch=32, side=64),
    "hand-written conv (peer: nn.Conv)": workloads.hand_written_convolution,
}
CUDA = {
    "ten-op chain, 128M elements": partial(workloads.elementwise_chain, size=1 << 27),
    "softmax 32768x4096": workloads.softmax_rows,
    "layer norm + GELU 131072x1024": workloads.layer_norm_gelu,
    "sum of squares, rows": partial(workloads.sum_of_squares, axis=1),
    "sum of squares, columns": partial(workloads.sum_of_squares, axis=0),
    "matmul 4096": partial(workloads.matmul, size=4096),
    "ResNet-50 training": workloads.resnet50_training,
    "ResNet-50 training, TF32": workloads.resnet50_training,
    "GPT training": workloads.gpt_training,
    "GPT training, TF32": workloads.gpt_training,
}
AGAINST_COMPILE = {
    "ResNet-50, TF32 (peer: torch.compile)": partial(workloads.resnet50_training, compiled=True),
    "GPT, TF32 (peer: torch.compile)": partial(workloads.gpt_training, compiled=True),
}


def import_seconds(statement):
    """In a fresh interpreter, NumPy's share included, from bytecode as in an installed package."""
    compileall.compile_dir(Path(jt.__file__).parent, quiet=1)
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(5))
    return statistics.median(map(float, runs))


def copy_bandwidth(device, wait):
    """Bytes read and written in a second, by PyTorch's copy of an array far larger than cache."""
    source = torch.randn(1 << (27 if device == "cuda" else 25), device=device)
    target = source.clone()
    return 2 * source.nbytes / min(burst(lambda: target.copy_(source), wait) for _ in range(3))


def show(name, ours, peer, ratio, rate=""):
    print(f"{name:<40}{ours * 1e3:>11.3f}{peer * 1e3:>11.3f}{ratio:>8.2f}  {rate}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose name has this")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--compile", action="store_true", help="add rows against torch.compile")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args(argv)
    device = jt.flags.device = arguments.device
    rows = CPU if device == "cpu" else CUDA | (AGAINST_COMPILE if arguments.compile else {})

    def wait():
        jt.sync_all(True)
        getattr(torch, device).synchronize()

    hardware = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    )
    bandwidth = copy_bandwidth(device, wait)
    print(f"PyTorch {torch.__version__}, {hardware}, copy bandwidth {bandwidth / 1e9:.0f} GB/s")
    print(f"{'workload':<40}{'jitloom ms':>11}{'peer ms':>11}{'ratio':>8}")
    for name in (name for name in rows if arguments.only in name):
        torch.manual_seed(0)
        SETTINGS.allow_tf32 = tf32 = "TF32" in name
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        match = rows[name](device)
        score = play(match, arguments.rounds, wait)
        rate = f"{match.flops / score.ours / 1e9:,.0f} GFLOP/s" if match.flops else ""
        if match.bytes:
            rate = f"{match.bytes / score.ours / bandwidth:.0%} of copy bandwidth"
        show(name, score.ours, score.peer, score.ratio, rate)
    if device == "cpu" and arguments.only in "import":
        ours, peer = map(import_seconds, ("from jitloom import Var", "import torch"))
        show("import, with the array API", ours, peer, ours / peer)


if __name__ == "__main__":
    main()
