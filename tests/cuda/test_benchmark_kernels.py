"""The benchmark's kernels, at its own sizes, compile with NVRTC. Nothing is computed."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_kernels import assert_nvrtc_compiles, planning_only, require_nvrtc

import jitloom as jt

STEPS = 3
"""The first step of training has its own plan, since it also makes the optimiser's state."""


@pytest.fixture
def benchmark(monkeypatch):
    """With no numbers in the inputs or the weights, so that the peer can live on "meta"."""
    require_nvrtc()
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    main = importlib.import_module("benchmarks.__main__")
    zeros = SimpleNamespace(
        standard_normal=lambda shape, dtype: np.zeros(shape, dtype),
        integers=lambda low, high, shape: np.zeros(shape, np.int32),
    )
    monkeypatch.setattr(main.workloads, "RNG", zeros)
    monkeypatch.setattr(main.workloads, "copy_weights", lambda ours, _: jt.sync(ours.parameters()))
    return main


def kernels_of(workloads, *, tf32=False):
    with planning_only() as sources, jt.flag_scope(cuda_allow_tf32=tf32):
        for workload in workloads:
            match = workload("meta")
            for _ in range(STEPS):
                match.ours()
    return sources


@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "TF32"])
@pytest.mark.parametrize("model", ["resnet18", "resnet50", "gpt"])
def test_training_compiles(model, tf32, benchmark):
    sources = kernels_of([getattr(benchmark.workloads, f"{model}_training")], tf32=tf32)
    assert len(set(sources)) > 20
    assert_nvrtc_compiles(sources, optimised=model != "resnet18")  # ResNet-50 has the same kinds


def test_the_other_rows_compile(benchmark):
    rows = (benchmark.CPU | benchmark.CUDA).items()
    assert_nvrtc_compiles(kernels_of(each for name, each in rows if "training" not in name))


def test_explain_needs_no_gpu():
    x = jt.ones(64, 1000).sync()
    (kernel,) = jt.explain(jt.nn.softmax(x, 1), device="cuda").kernels
    assert "__global__" in kernel.source
