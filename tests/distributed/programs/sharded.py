"""Sharded optimisers against plain ones. Takes a folder, a device, and the first step to make.

A job from step 0 saves after two steps, and one from step 2 resumes from there.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from placing import placed_on

import jitloom as jt
import jitloom.torch as torch
from jitloom.distributed import DistributedError
from jitloom.torch.distributed.optim import ZeroRedundancyOptimizer

folder, FIRST = Path(sys.argv[1]), int(sys.argv[3])
RANK, SIZE, STEPS = jt.rank, jt.world_size, 4
rng = np.random.default_rng(0)
START = [rng.standard_normal((4, 4), np.float32) / 2 for _ in range(6)]
BATCHES = rng.standard_normal((STEPS, 6, 4), np.float32)


def loss_of(weights, x):
    for weight in weights:
        x = (x @ weight).tanh()
    return (x * x).mean()


def assert_same(found, expected):
    assert_allclose([x.tolist() for x in found], [x.tolist() for x in expected], 1e-4, 1e-5)


def jittor(mode):
    def made():
        weights = [jt.array(each) for each in START]
        groups = [{"params": weights[:1], "lr": 0.02}, {"params": weights[1:4]}]
        return weights, jt.optim.Adam(groups, 0.01)

    with jt.single_process_scope():
        expected, plain = made()
        plain.add_param_group({"params": expected[4:]})
        for batch in BATCHES:
            plain.step(loss_of(expected, jt.array(batch)))

    weights, optimizer = made()
    optimizer.shard_state().add_param_group({"params": weights[4:]})
    if FIRST:
        saved = jt.load(folder / f"{mode}.pkl")
        optimizer.load_state_dict(saved["optimizer"])
        for weight, value in zip(weights, saved["weights"], strict=True):
            weight.assign(value)

    def step(x):
        optimizer.step(loss_of(weights, x))

    run = jt.to_static(step, full_graph=True) if mode == "static" else step
    for number in range(FIRST, STEPS):
        run(jt.array(np.split(BATCHES[number], SIZE)[RANK]))
        if number == 1:
            state = optimizer.state_dict()
            if RANK == 0:
                jt.save({"optimizer": state, "weights": weights}, folder / f"{mode}.pkl")
    assert_same(weights, expected)
    for key in ("m", "values"):
        held = [x for group in optimizer.param_groups for x in group[key] if x is not None]
        assert len(held) == len(weights) // SIZE
    if SIZE > 1:
        with jt.single_process_scope(), pytest.raises(DistributedError, match="one rank's share"):
            step(jt.array(BATCHES[0]))


class Chain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList([torch.tensor(each) for each in START])

    def forward(self, x):
        return loss_of(self.weights, x)


def pytorch():
    def groups(model):
        first, *others = model.parameters()
        return [{"params": [first], "lr": 0.02}, {"params": others}]

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(torch.tensor(batch)).backward()
        optimizer.step()
        for group in optimizer.param_groups:  # as a schedule does
            group.update(lr=group["lr"] / 2, betas=(group["betas"][0] - 0.1, 0.99))

    plain = torch.optim.AdamW(groups(expected := Chain()), lr=0.01)
    for batch in BATCHES:
        step(expected, plain, batch)

    model = torch.nn.parallel.DistributedDataParallel(Chain())
    optimizer = ZeroRedundancyOptimizer(groups(model), torch.optim.AdamW, lr=0.01)
    if FIRST:
        saved = torch.load(folder / "state.pt")
        optimizer.load_state_dict(saved["optimizer"])
        model.load_state_dict(saved["model"])
        torch.optim.AdamW(groups(Chain())).load_state_dict(saved["optimizer"])
    for number in range(FIRST, STEPS):
        step(model, optimizer, np.split(BATCHES[number], SIZE)[RANK])
        if number == 1:
            optimizer.consolidate_state_dict(to=SIZE - 1)
            if RANK == SIZE - 1:
                state = {"optimizer": optimizer.state_dict(), "model": model.state_dict()}
                torch.save(state, folder / "state.pt")
    assert_same(model.parameters(), expected.parameters())
    assert (len(optimizer.optim.state), len(optimizer.state)) == (len(START) // SIZE, 0)
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    with pytest.raises(TypeError, match="only its share"):
        pickle.dumps(optimizer)


torch.distributed.init_process_group()
with placed_on(sys.argv[2]):
    jittor("lazy")
    jittor("static")
    pytorch()
print("finished")
