"""The formulas of learning-rate schedules, on Python numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


def cosine_fall(fraction: float) -> float:
    """From 1 at the start to 0 at the end, along half a wave."""
    return (1 + math.cos(math.pi * fraction)) / 2


def on_cosine(base: float, floor: float, fraction: float) -> float:
    return floor + (base - floor) * cosine_fall(fraction)


def remaining(fraction: float, strategy: str) -> float:
    """From 1 at the start to 0 at the end, by the strategy "cos" or "linear"."""
    return cosine_fall(fraction) if strategy == "cos" else 1 - fraction


def next_on_cosine(rate: float, base: float, floor: float, epoch: int, length: int) -> float:
    """The rate at `epoch` from the one before, so that other changes to the rate carry over."""
    before, now = cosine_fall((epoch - 1) / length), cosine_fall(epoch / length)
    if before == 0:
        return rate + (base - floor) * now
    return floor + (rate - floor) * now / before


def lowered(rate: float, factor: float, floor: float, least_change: float) -> float:
    lower = max(rate * factor, floor)
    return lower if rate - lower > least_change else rate


def per_group(name: str, given: Any, count: int) -> list[Any]:
    """A schedule's setting for each of an optimiser's `count` groups."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but there are {count} groups.")
    return list(given)
