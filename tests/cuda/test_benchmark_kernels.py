"""The benchmark's kernels, at its own sizes, compile with NVRTC. Nothing is computed."""

import importlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_kernels import assert_nvrtc_compiles, planning_only, require_nvrtc

import jitloom as jt

STEPS = 3
"""The first step of training has its own plan, since it also makes the optimiser's state."""


@pytest.fixture
def workloads(monkeypatch):
    """With no numbers in the inputs or the weights, since drawing them would take seconds."""
    require_nvrtc()
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    data = importlib.import_module("benchmarks.data")
    zeros = SimpleNamespace(
        standard_normal=lambda shape, dtype: np.zeros(shape, dtype),
        integers=lambda low, high, shape: np.zeros(shape, np.int32),
    )
    monkeypatch.setattr(data, "generator", lambda name: zeros)
    monkeypatch.setattr(data, "weight", lambda name, shape: np.zeros(tuple(shape), np.float32))
    return importlib.import_module("benchmarks.workloads")


def kernels_of(rows):
    make_step = importlib.import_module("benchmarks.contenders").make_step
    with planning_only() as sources, jt.flag_scope(cuda_allow_tf32=False):
        for workload in rows:
            step = make_step(workload, device="cuda")
            for _ in range(STEPS):
                step()
    return sources


@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "TF32"])
@pytest.mark.parametrize(
    "name", ["ResNet-18 training, large images", "ResNet-50 training", "Large GPT training"]
)
def test_training_compiles(name, tf32, workloads):
    sources = kernels_of([replace(workloads.WORKLOADS[name], tf32=tf32)])
    assert len(set(sources)) > 20
    assert_nvrtc_compiles(sources, optimised="ResNet-18" not in name)  # ResNet-50 has its kinds


def test_the_other_rows_compile(workloads):
    rows = (workloads.NEAR_PEAK | workloads.OTHERS | workloads.CUDA).values()
    assert_nvrtc_compiles(kernels_of(each for each in rows if each.task != "training"))


def test_explain_needs_no_gpu():
    x = jt.ones(64, 1000).sync()
    (kernel,) = jt.explain(jt.nn.softmax(x, 1), device="cuda").kernels
    assert "__global__" in kernel.source
