"""Switch the reports of devices and of the runtime on and off, for several tools at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.runtime.executable import OBSERVERS, PlanRun
from jitloom._engine.tensor.flushing import LIVE_TENSORS

Observer: TypeAlias = Callable[[list[KernelTiming]], None]

_observers: list[Observer] = []


def observe_kernels(observer: Observer, wanted: bool) -> None:
    """Start or stop reporting kernels to `observer`. With no observer left, none is timed."""
    _observers[:] = [each for each in _observers if each != observer] + [observer] * wanted
    SETTINGS.observer = _report if _observers else None


def observe_runs(watcher: Callable[[PlanRun], AbstractContextManager[None]], wanted: bool) -> None:
    OBSERVERS.of_runs = [each for each in OBSERVERS.of_runs if each != watcher] + [watcher] * wanted


@contextmanager
def measuring(enable: Callable[[bool], None]) -> Iterator[None]:
    """Have a tool on for just the work that a block records."""
    LIVE_TENSORS.flush_all()
    enable(True)
    try:
        yield
        LIVE_TENSORS.flush_all()
    finally:
        enable(False)


def _report(timings: list[KernelTiming]) -> None:
    for observer in _observers:
        observer(timings)
