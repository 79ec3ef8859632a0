"""Lets the profiler and the log share the one observer that devices report to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from jitloom._engine.devices.settings import SETTINGS, KernelTiming

Observer: TypeAlias = Callable[[list[KernelTiming]], None]

_observers: list[Observer] = []


def observe(observer: Observer, wanted: bool) -> None:
    """Start or stop reporting kernels to `observer`. With no observer left, none is timed."""
    _observers[:] = [each for each in _observers if each != observer] + [observer] * wanted
    SETTINGS.observer = _report if _observers else None


def is_observing(observer: Observer) -> bool:
    return observer in _observers


def _report(timings: list[KernelTiming]) -> None:
    for observer in _observers:
        observer(timings)
