"""Train from one step to another: training_run.py DEVICE NETWORK FIRST LAST START END

The run goes on from the checkpoint START unless FIRST is 0, and leaves the checkpoint END.
"""

import random
import sys

import numpy as np

import jitloom as jt
from jitloom import nn, optim


def perceptron():
    layers = nn.Flatten(), nn.Linear(192, 48), nn.ReLU(), nn.Dropout(0.3), nn.Linear(48, 5)
    model = nn.Sequential(*layers)
    return model, optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)


def convolutional():
    model = nn.Sequential(
        *(nn.Conv(3, 16, 3, padding=1), nn.BatchNorm(16), nn.ReLU()),
        *(nn.Conv(16, 24, 3, stride=2, padding=1), nn.ReLU(), nn.Dropout(0.3)),
        *(nn.Flatten(), nn.Linear(24 * 16, 5)),
    )
    return model, optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)


def main(device, network, first, last, start, end):
    jt.flags.device = device
    jt.set_global_seed(int(first))  # a resumed run must owe nothing to its own seed
    model, optimizer = globals()[network]()
    schedule = optim.LambdaLR(optimizer, lambda step: 0.8**step)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    losses = []
    if int(first):
        saved = jt.load(start)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        jt.set_rng_state(saved["random"])
        losses = saved["losses"]

    model.train()
    for _ in range(int(first), int(last)):
        images = jt.randn(8, 3, 8, 8) * random.uniform(0.5, 1.5)
        labels = jt.array(np.random.randint(5, size=8))  # noqa: NPY002 - its state is under test
        loss = nn.cross_entropy_loss(model(images), labels)
        optimizer.backward(loss)
        optimizer.clip_grad_norm(1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    state = {name: part.state_dict() for name, part in parts.items()}
    jt.save(state | {"random": jt.get_rng_state(), "losses": losses}, end)


if __name__ == "__main__":
    main(*sys.argv[1:])
