"""Data-parallel steps on the emulated GPU are replayed as CUDA graphs around their collectives."""

import numpy as np
from numpy.testing import assert_allclose
from placing import placed_on

import jitloom as jt
from jitloom import nn


def train(gpu=None):
    jt.seed(0)
    model, rng = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), np.random.default_rng
    optimizer = nn.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(24):
        if gpu and step == 20:
            gpu.calls.clear()
        x, labels = rng([step, jt.rank]).random((5, 4)), rng([jt.rank, step]).integers(3, size=5)
        optimizer.step(nn.cross_entropy_loss(model(jt.array(x)), jt.array(labels)))
    return [each.numpy() for each in model.parameters()]


with placed_on("reference"):
    expected = train()
with placed_on("emulated") as gpu:
    for found, wanted in zip(train(gpu), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-5)
    assert gpu.calls["cuGraphLaunch"] >= 2 * gpu.calls["ncclAllReduce"] >= 8
    assert not gpu.calls["cuLaunchKernel"]
if jt.rank == 0:
    print("replayed")
