"""Rank 1 goes wrong after the first checkpoint. Takes a folder and a way of going wrong."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import jitloom as jt
from jitloom import nn
from jitloom.distributed import DistributedError

folder, way = Path(sys.argv[1]), sys.argv[2]
jt.flags.device = "cpu" if way in ("shape", "label") else "reference"
model = nn.Linear(3, 2)
optimizer = nn.SGD(model.parameters(), lr=0.1)
x = jt.ones((4, 3))


def step(label=0):
    optimizer.step(nn.cross_entropy_loss(model(x), jt.array([0, 0, 0, 1]) * label))


step()
model.save(folder / "last.safetensors")
is_culprit = jt.rank == 1
if way == "raise":
    if is_culprit:
        raise LookupError("rank 1 has lost its data")
    time.sleep(1000)  # no collective would notice
elif way == "kill" and is_culprit:
    os.kill(os.getpid(), signal.SIGKILL)
elif way == "leave" and is_culprit:
    sys.exit()
elif way == "shape":
    try:
        jt.ones((3, 2) if is_culprit else (2, 3)).mpi_all_reduce().sync()
    except DistributedError as error:
        print(f"caught: {error}", flush=True)
elif way == "label":
    with suppress(IndexError):  # a lone process may go on, but the other rank cannot undo its half
        step(7 * is_culprit)
step()
print("unreachable")
