"""Schedules whose rate rises as well as falls."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from jitloom._engine.layers.optimization import on_cosine, remaining
from jitloom._engine.ops.checks import check_choice
from jitloom.torch.optim.lr_scheduler._base import (
    LRScheduler,
    for_each_group,
    restore_function,
    state_of_function,
)
from jitloom.torch.optim.optimizer import Optimizer


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls along half a cosine wave of `T_0` epochs, and restarts `T_mult` times as slowly."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,  # noqa: N803 - PyTorch's names
        T_mult: int = 1,  # noqa: N803
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if not all(isinstance(each, int) and each >= 1 for each in (T_0, T_mult)):
            raise ValueError(f"T_0 and T_mult must be positive ints, but are {T_0} and {T_mult}.")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: Any = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        return [on_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """`epoch` may be a fraction."""
        if epoch is None:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        elif epoch < 0:
            raise ValueError(f"An epoch cannot be negative, but got {epoch}.")
        else:
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
            self.T_i = self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self.last_epoch = math.floor(epoch)
        self._set_rates(self.get_lr())


class _CyclingMomentum(LRScheduler):
    """The momentum, or Adam's first beta, moves against the rate."""

    def _prepare(self, optimizer: Optimizer, cycle_momentum: bool) -> None:
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            if not {"momentum", "betas"} & set(optimizer.defaults):
                raise ValueError("cycle_momentum=True needs an optimiser with momentum or betas.")
            self.use_beta1 = "betas" in optimizer.defaults

    def _set_momentum(self, group: dict[str, Any], momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


def _store(optimizer: Optimizer, **settings: Any) -> None:
    for name, given in settings.items():
        values = for_each_group(optimizer, name, given)
        for group, value in zip(optimizer.param_groups, values, strict=True):
            group[name] = value


class CyclicLR(_CyclingMomentum):
    """Triangles from `base_lr` to `max_lr`, whose heights follow `mode` or `scale_fn`."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: Any,
        max_lr: Any,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.8,
        max_momentum: Any = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            check_choice("CyclicLR", "mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.max_lrs = for_each_group(optimizer, "max_lr", max_lr)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom = scale_fn
        self._prepare(optimizer, cycle_momentum)
        if cycle_momentum:
            self.base_momentums = for_each_group(optimizer, "base_momentum", base_momentum)
            self.max_momentums = for_each_group(optimizer, "max_momentum", max_momentum)
            _store(optimizer, max_momentum=max_momentum, base_momentum=base_momentum)
        if last_epoch == -1:
            _store(optimizer, lr=base_lr)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = for_each_group(optimizer, "base_lr", base_lr)

    def scale_fn(self, x: float) -> Any:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "triangular":
            return 1.0
        return 0.5 ** (x - 1) if self.mode == "triangular2" else self.gamma**x

    def get_lr(self) -> list[Any]:
        cycles, along = divmod(self.last_epoch / self.total_size, 1)
        is_rising = along <= self.step_ratio
        height = along / self.step_ratio if is_rising else (1 - along) / (1 - self.step_ratio)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            bounds = self.base_momentums, self.max_momentums
            for group, low, high in zip(self.optimizer.param_groups, *bounds, strict=True):
                self._set_momentum(group, high - (high - low) * height)
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in pairs]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": state_of_function(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})
        restore_function(self._scale_fn_custom, state_dict.get("_scale_fn_custom"))


def _phases(total: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """As PyTorch saves them: each one's last step, and the groups' keys that it moves between."""
    peak = float(pct_start * total) - 1
    corners = [(0.0, "initial_lr", "max_momentum"), (peak, "max_lr", "base_momentum")]
    if three_phase:
        corners.append((2 * peak, "initial_lr", "max_momentum"))
    corners.append((total - 1, "min_lr", "max_momentum"))
    return [
        {
            "end_step": end_step,
            "start_lr": start_lr,
            "end_lr": end_lr,
            "start_momentum": start_momentum,
            "end_momentum": end_momentum,
        }
        for (_, start_lr, start_momentum), (end_step, end_lr, end_momentum) in pairwise(corners)
    ]


class OneCycleLR(_CyclingMomentum):
    """Rises to `max_lr` over the share `pct_start` of the steps, then falls far below its start."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        if total < 1 or not 0 <= pct_start <= 1:
            raise ValueError(
                "OneCycleLR needs positive total_steps, or epochs and steps_per_epoch, and a "
                f"pct_start from 0 to 1, but got {total} steps and {pct_start}."
            )
        check_choice("OneCycleLR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.total_steps, self._anneal_func_type = total, anneal_strategy
        self._schedule_phases = _phases(total, pct_start, three_phase)
        starts = [rate / div_factor for rate in for_each_group(optimizer, "max_lr", max_lr)]
        self._prepare(optimizer, cycle_momentum)
        if last_epoch == -1:
            ends = [rate / final_div_factor for rate in starts]
            _store(optimizer, initial_lr=starts, max_lr=max_lr, min_lr=ends)
            if cycle_momentum:
                _store(optimizer, max_momentum=max_momentum, base_momentum=base_momentum)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR has made all of its {self.total_steps} steps.")
        start, phase = 0, self._schedule_phases[0]
        for following in self._schedule_phases[1:]:
            if self.last_epoch <= phase["end_step"]:
                break
            start, phase = phase["end_step"], following
        done = (self.last_epoch - start) / (phase["end_step"] - start)
        left = remaining(done, self._anneal_func_type)

        def annealed(group: dict[str, Any], name: str) -> Any:
            end = group[phase[f"end_{name}"]]
            return end + (group[phase[f"start_{name}"]] - end) * left

        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._set_momentum(group, annealed(group, "momentum"))
        return [annealed(group, "lr") for group in self.optimizer.param_groups]
