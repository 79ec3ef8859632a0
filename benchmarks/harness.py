"""Time contenders in turn, in short bursts, so that a drifting machine treats them alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BURST_SECONDS = 0.15
SETTLE_SECONDS = 0.03
"""Long enough for the other side's worker threads to stop spinning."""


@dataclass(frozen=True)
class Match:
    """Each side does one round of the work, and returns something that NumPy can read."""

    ours: Callable
    peer: Callable
    tolerance: float = 1e-4
    flops: float = 0
    bytes: float = 0


@dataclass(frozen=True)
class Score:
    ours: float
    peer: float
    ratio: float
    """The median over the rounds of our time divided by the peer's."""


def as_array(result):
    if hasattr(result, "is_cuda"):
        result = result.detach().float().cpu()
    return np.asarray(result.numpy(), np.float64).reshape(-1)


def check_agreement(match, rounds=2):
    """The second round of a training step also checks the gradients and the update."""
    for _ in range(rounds):
        ours, peer = as_array(match.ours()), as_array(match.peer())
        error = np.linalg.norm(ours - peer) / np.linalg.norm(peer)
        if not error <= match.tolerance:
            raise AssertionError(f"the results differ by {error:.2g} of their size")


def burst(work, wait):
    """Seconds for each call."""
    time.sleep(SETTLE_SECONDS)
    calls, batch, start = 0, 1, time.perf_counter()
    while True:
        for _ in range(batch):
            work()
        wait()
        calls, elapsed = calls + batch, time.perf_counter() - start
        if elapsed >= BURST_SECONDS:
            return elapsed / calls
        batch = max(int((BURST_SECONDS - elapsed) * calls / elapsed), 1)


def play(match, rounds, wait):
    check_agreement(match)
    for work in (match.ours, match.peer):
        burst(work, wait)
    times = [(burst(match.ours, wait), burst(match.peer, wait)) for _ in range(rounds)]
    ours, peer = map(statistics.median, zip(*times, strict=True))
    return Score(ours, peer, statistics.median(a / b for a, b in times))
