"""Keep what the runtime remembers about one "cuda" device from reaching another."""

from contextlib import contextmanager

from jitloom._engine.handles.upkeep import UPKEEP
from jitloom._engine.runtime import plans


def _forget_plans():
    for cache in (plans.WIRINGS, plans._PLANS, plans._SAVED):
        cache.clear()


@contextmanager
def isolated_runtime():
    _forget_plans()
    try:
        yield
    finally:
        UPKEEP.recent.clear()  # or a later `sync_all` would ask for the device that has gone
        UPKEEP.postpone()
        _forget_plans()
