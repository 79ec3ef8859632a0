"""Trains on two hosts, saves, and has the second one die. Takes a folder."""

import socket
import sys
from pathlib import Path

import numpy as np

import jitloom as jt
from jitloom._engine.backends.world import WORLD

folder = Path(sys.argv[1])
assert (socket.gethostname(), WORLD.host, WORLD.hosts) == ("ab"[jt.rank], jt.rank, 2)
jt.flags.device = "reference"
weight = jt.zeros(1 << 19)
optimizer = jt.optim.SGD([weight], 1.0)
optimizer.step((weight * (2 * jt.rank + 1)).sum())
np.testing.assert_array_equal(weight.numpy(), -2)
if jt.rank == 0:
    jt.save({"weight": weight}, folder / "last.safetensors")
jt.mpi.barrier()
(folder / "die").touch()
while True:
    optimizer.step(weight.sum())
