"""A signal's handler may compute and save, whenever it arrives."""

import pytest
from processes import run

import jitloom as jt
from jitloom._engine.runtime.executable import OBSERVERS

TRAINING = """
import io, signal, jitloom.torch as torch
size = {size}
x = torch.ones(size, size)
weights = [torch.full((size, size), 1.0, requires_grad=True) for _ in range(2)]
optimizer, seen = torch.optim.SGD(weights, 1.0), []

def look(*_):
    for each in weights:
        seen.append((each.max() - each.min()).item())
    torch.save(weights, io.BytesIO())
    signal.setitimer(signal.ITIMER_REAL, {pause})

signal.signal(signal.SIGALRM, look)
signal.setitimer(signal.ITIMER_REAL, {pause})
for _ in range({steps}):
    optimizer.zero_grad()
    sum((x @ w).sum() for w in weights).backward()
    optimizer.step()
signal.signal(signal.SIGALRM, signal.SIG_IGN)
print(set(seen), {{v for w in weights for v in (w.min().item(), w.max().item())}})
"""


@pytest.mark.parametrize(("size", "steps", "pause"), [(4, 400, 0.001), (512, 30, 0.003)])
def test_a_handler_that_reads_the_weights_changes_nothing(size, steps, pause):
    found = run(TRAINING.format(size=size, steps=steps, pause=pause))
    assert found == f"{{0.0}} {{{1.0 - size * steps}}}"


LONG = """
import os, signal, threading, time, numpy as np, jitloom as jt

def signal_once_flushing(handler):
    signal.signal(signal.SIGUSR1, handler)
    before = jt.stats().flushes
    def send():
        while jt.stats().flushes == before:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGUSR1)
    threading.Thread(target=send, daemon=True).start()
"""


def test_a_handler_that_raises_ends_an_endless_kernel_and_stays_installed():
    code = f"""{LONG}
def time_out(*_):
    raise TimeoutError
x = jt.array(np.linspace(0, 1, 1 << 23, dtype="f"))
signal_once_flushing(time_out)
try:
    (x[:, None] - x[None]).abs().sum(1).sync()
except TimeoutError:
    print(signal.getsignal(signal.SIGUSR1) is time_out, x.max().item())"""
    assert run(code) == "True 1.0"


def test_a_handler_may_read_what_a_long_flush_is_overwriting():
    code = f"""{LONG}
def pending():
    y = jt.array(np.linspace(0, 1, 1 << 20)).stop_grad().float64().sync()
    for _ in range(400):
        y = (y + y.sin() / 1000).stop_fuse()
    return y

expected, y, seen = pending().numpy(), pending(), []
signal_once_flushing(lambda *_: seen.append((y * 1).numpy()))
y.sync()
while not seen:
    time.sleep(0.01)
print(np.array_equal(seen[0], expected), np.array_equal(y.numpy(), expected))"""
    assert run(code, OMP_NUM_THREADS=1) == "True True"


def test_a_flush_is_never_entered_twice(monkeypatch):
    x, y = jt.array([1.0]) * 2, jt.array([1.0]) * 3
    with monkeypatch.context() as patch:
        patch.setattr(OBSERVERS, "of_runs", [lambda _: y.item()])
        with pytest.raises(RuntimeError, match="in the middle of computing"):
            x.item()
    assert (x.item(), y.item()) == (2, 3)
