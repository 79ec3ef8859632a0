"""Trains a CNN with batch norms on any number of ranks. Takes a folder, a device and a mode."""

import sys
from pathlib import Path

import numpy as np
from placing import placed_on

import jitloom as jt
from jitloom import nn
from jitloom.dataset import Dataset

BATCH = 8
SAMPLES = 2 * BATCH + 2
"""Three ranks cannot share any batch equally, and one of them gets nothing of the last."""


class Pictures(Dataset):
    def __init__(self):
        super().__init__(batch_size=BATCH, shuffle=True)
        rng = np.random.default_rng(0)
        self.images = rng.standard_normal((SAMPLES, 2, 6, 6)).astype(np.float32) + 3
        self.labels = rng.integers(3, size=SAMPLES)
        self.set_attrs(total_len=SAMPLES)

    def __getitem__(self, n):
        return self.images[n], self.labels[n]


def train(folder, mode):
    jt.set_global_seed(0)  # each rank draws other weights
    model = nn.Sequential(
        nn.Conv(2, 4, 3, bias=False),
        nn.BatchNorm(4),
        nn.ReLU(),
        nn.Conv(4, 4, 3, bias=False),
        nn.BatchNorm(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    optimizer = nn.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(images, labels):
        loss = nn.cross_entropy_loss(model(images), labels)
        if jt.rank == 0 and mode == "peeking":
            loss.item()
        optimizer.backward(loss)
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        return loss

    data, run = Pictures(), jt.to_static(step, full_graph=True) if mode == "static" else step
    for _ in range(3):
        for images, labels in data:
            loss = run(images, labels)
        model.save(folder / "model.safetensors")
    saved = jt.load(folder / "model.safetensors")  # whichever rank wrote it, it is there by now
    assert all(np.array_equal(saved[k].numpy(), v.numpy()) for k, v in model.state_dict().items())
    assert np.isfinite(loss.item())


with placed_on(sys.argv[2]):
    train(Path(sys.argv[1]), sys.argv[3])
