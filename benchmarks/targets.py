"""What jitloom must reach on a CPU, and whether it does."""

import math
import statistics
from typing import NamedTuple

from benchmarks.contenders import EAGER, PYTORCH
from benchmarks.workloads import CORE, GROWTH, NEAR_PEAK, SUITE

NOISE = 1.25
"""How much faster than the work a time or a memory size may seem to grow."""


class Target(NamedTuple):
    measure: str
    figure: float
    least: float = -math.inf
    most: float = math.inf
    unit: str = "times"
    is_complete: bool = True
    """Whether every row that the figure is meant to cover was measured."""

    @property
    def verdict(self):
        if math.isnan(self.figure):
            return "not measured"
        verdict = "met" if self.least <= self.figure <= self.most else "**missed**"
        return verdict if self.is_complete else f"{verdict}, on some rows"


def _over(rows, measure, figure_of, summary, **bounds):
    """`summary` is min, max or a mean. The first two also name their row."""
    figures = {name: figure_of(name) for name in rows}
    known = {name: figure for name, figure in figures.items() if not math.isnan(figure)}
    if known and summary in (min, max):
        measure += f" ({summary(known, key=known.get)})"
    figure = summary(known.values()) if known else math.nan
    return Target(measure, figure, is_complete=len(known) == len(figures), **bounds)


def _speed(results, title, contender, peers, mean):
    def speedup(name):
        return results.speedup(name, contender, peers)

    yield _over(SUITE, f"{title}: the least", speedup, min, least=1)
    for rows in (CORE, SUITE):
        measure = f"{title}: geometric mean of {len(rows)} workloads"
        yield _over(rows, measure, speedup, statistics.geometric_mean, least=mean)


def targets(results):
    """Where a target names no mode, plain lazy code must reach it."""

    def speedup(name, peers):
        return results.speedup(name, "jitloom", peers)

    def ours(name, figure):
        return results.figure(name, "jitloom", figure)

    yield from _speed(results, "`to_static` against the faster PyTorch", "static", PYTORCH, 1.4)
    yield from _speed(results, "Lazy against PyTorch eager", "jitloom", EAGER, 2)
    for name, least in (("ResNet-18 inference", 1.5), ("ResNet-18 training", 1.3)):
        yield Target(f"{name} against the faster PyTorch", speedup(name, PYTORCH), least)
    for name in ("ResNet-18 inference", "ResNet-50 inference", "MobileNetV2 inference"):
        yield Target(f"{name} against ONNX Runtime", speedup(name, ["onnx"]), least=1)
    slowdown = 1 / speedup("abs(x - w) convolution", ["baseline"])
    yield Target("The `abs(x - w)` convolution's time over an ordinary one's", slowdown, most=3)
    yield _over(
        NEAR_PEAK,
        "Large matmuls and convolutions: the least share of the peak",
        lambda name: results.share(name, "jitloom"),
        min,
        least=0.8,
        unit="share",
    )
    yield _over(
        [name for name, workload in SUITE.items() if "compile" not in workload.without],
        "First result with empty caches against `torch.compile`: geometric mean",
        lambda name: results.figure(name, "compile", "cold") / ours(name, "cold"),
        statistics.geometric_mean,
        least=8,
    )
    warm = ours("ResNet-18 training", "warm")
    yield Target("First result of ResNet-18 training with a warm cache", warm, most=1.5, unit="s")
    yield Target("GPT-2 decoding against PyTorch eager", speedup("GPT-2 decoding", EAGER), 1.3)
    late = ours("GPT-2 decoding", "late_compiles")
    yield Target("GPT-2 decoding: compiles after the fifth token", late, most=0, unit="count")
    yield _over(
        [name for name, workload in SUITE.items() if workload.task == "training"],
        "Peak memory of training over PyTorch eager's: the most",
        lambda name: ours(name, "bytes") / results.least(name, EAGER, "bytes"),
        max,
        most=1,
    )
    for what, names in GROWTH.items():
        work, *costs = results.growth(names)
        worst = math.nan if any(map(math.isnan, costs)) else max(costs) / work
        yield Target(f"{what}, ten times: growth of a cost over the work's", worst, most=NOISE)
