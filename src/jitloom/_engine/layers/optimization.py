"""An optimiser's fused update, loss scaling, and the formulas of learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.updates import Updates

_MAX_FLOAT32 = 3.4028234663852886e38


class Rule(NamedTuple):
    """How the parameters of one group are updated."""

    op: Composite[..., Any]
    keys: tuple[str, ...]
    """The names of the state tensors that `op` updates along with each parameter."""
    settings: tuple[Any, ...]
    attributes: Attributes = ()

    def apply(self, updates: Updates, state: list[Any], grads: list[Any], *attributes: Any) -> None:
        """`state` holds each parameter in turn, followed by its tensors for `keys`."""
        numbers = [x if x is None or isinstance(x, TensorBase) else float(x) for x in self.settings]
        # Under a memory limit, a flush must be able to stop between two parameters.
        width, count = 1 + len(self.keys), 1 if PLACEMENT.device.pool.budget >= 0 else len(grads)
        attributes = ("count", count), ("width", width), *attributes, *self.attributes
        for first in range(0, len(grads), count or 1):
            own = state[first * width : (first + count) * width]
            updates.add(self.op, own, grads[first : first + count] + numbers, attributes)


def loss_scale(
    scale: float = 2.0**16, growth: float = 2.0, backoff: float = 0.5, interval: int = 2000
) -> dict[str, Any]:
    """The state of a dynamic loss scale, under the keys that PyTorch saves it with."""
    factors = {"growth_factor": growth, "backoff_factor": backoff, "growth_interval": interval}
    return {"scale": float(scale), **factors, "_growth_tracker": 0}


def adjust_loss_scale(state: dict[str, Any], are_finite: bool) -> None:
    """It shrinks when gradients overflow, and grows after an interval in which none has."""
    if not are_finite:
        state["scale"], state["_growth_tracker"] = state["scale"] * state["backoff_factor"], 0
        return
    state["_growth_tracker"] = (state["_growth_tracker"] + 1) % state["growth_interval"]
    grown = state["scale"] * state["growth_factor"]
    if state["_growth_tracker"] == 0 and grown <= _MAX_FLOAT32:
        state["scale"] = grown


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


def check_plateau_modes(mode: str, threshold_mode: str) -> None:
    check_choice("ReduceLROnPlateau", "mode", mode, ("min", "max"))
    check_choice("ReduceLROnPlateau", "threshold_mode", threshold_mode, ("rel", "abs"))


def plateau_step(schedule: Any, improved: bool, bad: int, cooldown: int) -> tuple[bool, int, int]:
    """Whether to reduce the rates now; and the new counts of bad and of cooldown epochs."""
    bad = 0 if improved or cooldown > 0 else bad + 1
    if bad > schedule.patience:
        return True, 0, schedule.cooldown
    return False, bad, max(cooldown - 1, 0)


def reduced_rates(schedule: Any, rates: Sequence[Any], floors: Sequence[float]) -> list[Any]:
    """Each rate times the `factor`, down to its floor. A change within `eps` is skipped."""
    pairs = [(r, max(r * schedule.factor, low)) for r, low in zip(rates, floors, strict=True)]
    return [new if old - new > schedule.eps else old for old, new in pairs]


def per_group(name: str, given: Any, count: int) -> list[Any]:
    """A schedule's setting for each of an optimiser's `count` groups."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but there are {count} groups.")
    return list(given)
