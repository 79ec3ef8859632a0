"""Flushes that outlast a quarter of a second, and so take their collectives to another thread."""

import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.backends.world import WORLD
from jitloom.distributed import DistributedError

COUNT = 1 << 18
handed_over = threading.Event()


def noting_the_thread(exchange, wait=WORLD.communicator.wait):
    if threading.current_thread() is not threading.main_thread():
        handed_over.set()
    elif jt.rank == 0:
        time.sleep(0.3)
    wait(exchange)


def recorded():
    """`weight` may be overwritten between the two collectives."""
    weight, x = jt.ones(COUNT).stop_grad().sync(), jt.array([jt.rank + 1.0]).stop_grad()
    first = x.mpi_all_reduce()
    weight.assign((weight + first).stop_fuse())
    return weight, first, (weight.max() * x).mpi_all_reduce()


def press_ctrl_c():
    handed_over.wait()
    os.kill(os.getpid(), signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)
with mock.patch.object(WORLD.communicator, "wait", noting_the_thread):
    weight, first, second = recorded()
    jt.sync_all()
    assert (np.unique(weight.numpy()).tolist(), second.item()) == ([4], 12)
    assert handed_over.is_set() or jt.rank != 0
    jt.mpi.barrier()

    handed_over.clear()
    weight, first, second = recorded()
    if jt.rank != 0:
        first.sync()
        time.sleep(1000)
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        jt.sync_all()
    assert (jt.ones(2) + 1).tolist() == [2, 2]
    with pytest.raises(DistributedError, match="out of step"):
        weight.numpy()
    print("rank 0 can go on alone", flush=True)
