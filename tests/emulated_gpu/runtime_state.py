"""Keep what the runtime remembers about one "cuda" device from reaching another."""

from contextlib import contextmanager

from jitloom._engine.runtime.flush import clear_plans
from jitloom._engine.tensor.flushing import FETCHES, LIVE_TENSORS


@contextmanager
def isolated_runtime():
    clear_plans()
    try:
        yield
    finally:
        LIVE_TENSORS.recent.clear()  # or a later `sync_all` would ask for the device that has gone
        LIVE_TENSORS.postpone()
        FETCHES._waiting.clear()
        clear_plans()
