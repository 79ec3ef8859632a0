"""Each contender's speed over PyTorch eager's, as bars that start from eager."""

import math

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.contenders import CONTENDERS, EAGER
from benchmarks.tables import TIMES
from benchmarks.workloads import CUDA, SUITE

COLOURS = {"jitloom": "#56a0d8", "static": "#0b4f8a", "compile": "#e08a3c", "onnx": "#9a9a9a"}
STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "jitloom",  # the same figures give the same file
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
}


def _bars(results, names):
    """Gives each bar's contender, place and speed-up, and the place of each workload's name."""
    bars, middles, place = [], [], 0
    for name in names:
        speedups = {each: results.speedup(name, each, EAGER) for each in COLOURS}
        known = [(each, x) for each, x in speedups.items() if not math.isnan(x)]
        bars += [(each, place + n, x) for n, (each, x) in enumerate(known)]
        middles.append(place + (len(known) - 1) / 2)
        place += len(known) + 1
    return bars, middles


@plt.rc_context(STYLE)
def draw(results, path):
    names = results.among(SUITE | CUDA)
    bars, middles = _bars(results, names)
    if not bars:
        raise ValueError("A chart needs the times of PyTorch eager and of another contender.")
    height = bars[-1][1]
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.13 * height), layout="constrained")
    for contender, colour in COLOURS.items():
        if own := [(place, x) for each, place, x in bars if each == contender]:
            places, speedups = zip(*own, strict=True)
            title, lengths = CONTENDERS[contender].title, [x - 1 for x in speedups]
            drawn = axes.barh(places, lengths, 0.9, left=1, color=colour, label=title)
            axes.bar_label(drawn, [f"{x:.2f}" for x in speedups], padding=3, fontsize=7.5)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}{TIMES}"))
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set(ylim=(height + 1, -1), axisbelow=True)
    axes.set_xlabel(f"Speed over PyTorch eager ({results.machine['hardware']})")
    axes.set_yticks(middles, names)
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e6e6e6")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)
