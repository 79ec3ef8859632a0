"""Learning-rate schedules. Each changes `optimizer.lr`, and the "lr" of the groups that have one.

As in Jittor, the first `step` of `CosineAnnealingLR`, `ExponentialLR` and `MultiStepLR` enters
epoch 0, so they run one call behind PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import SupportsFloat

from jitloom._engine.layers import optimization
from jitloom._jittor.optim.optimizer import Optimizer
from jitloom._jittor.optim.scheduler import LambdaLR, LRScheduler, Schedule

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "MultiStepLR",
    "Optimizer",
    "ReduceLROnPlateau",
    "StepLR",
]


class _ByEpoch(Schedule):
    """Each rate follows from the one before, so schedules combine, also with a manual warm-up."""

    def __init__(self, optimizer: Optimizer, last_epoch: int) -> None:
        super().__init__(optimizer, last_epoch)
        self.base_lr = optimizer.lr
        self.base_lrs = self.get_last_lr()

    def get_lr(self, base_lr: float | None = None, now_lr: float | None = None) -> float:
        """The rate that follows `now_lr` in this epoch; without arguments, the present one."""
        if base_lr is None or now_lr is None:
            return self.optimizer.lr
        return self._next(now_lr, base_lr)

    def step(self) -> None:
        self.last_epoch += 1
        self.update_lr()

    def update_lr(self) -> None:
        """Move each rate on to this epoch's."""
        self.optimizer.lr = self._following(self.base_lr, self.optimizer.lr)
        for number, group in enumerate(self.optimizer.param_groups):
            if number == len(self.base_lrs):
                self.base_lrs.append(group.get("lr", self.base_lr))
            if "lr" in group:
                group["lr"] = self._following(self.base_lrs[number], group["lr"])

    def _following(self, base: float, rate: float) -> float:
        return self.get_lr(base, rate)

    def _next(self, rate: float, base: float) -> float:
        return rate


class _ByFactor(_ByEpoch):
    def get_gamma(self) -> float:
        """What this epoch multiplies the rates by."""
        raise NotImplementedError

    def _following(self, base: float, rate: float) -> float:
        return rate * self.get_gamma()


class CosineAnnealingLR(_ByEpoch):
    """Falls to `eta_min` along half a cosine wave of `T_max` epochs, and then rises again."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803 - Jittor's name
        eta_min: float = 0,
        last_epoch: int = -1,
    ) -> None:
        if T_max <= 0:
            raise ValueError(f"CosineAnnealingLR needs T_max > 0, but got {T_max}.")
        super().__init__(optimizer, last_epoch)
        self.T_max = T_max
        self.eta_min = eta_min

    def _next(self, rate: float, base: float) -> float:
        if self.last_epoch == 0:
            return base
        return optimization.next_on_cosine(rate, base, self.eta_min, self.last_epoch, self.T_max)


class ExponentialLR(_ByEpoch):
    """Multiplies the rate by `gamma` each epoch. The first step also covers `last_epoch`."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, last_epoch)
        self.gamma = gamma
        self._first_epoch = last_epoch + 1

    def _next(self, rate: float, base: float) -> float:
        return rate * self.gamma ** (self.last_epoch if self.last_epoch == self._first_epoch else 1)


class MultiStepLR(_ByFactor):
    """Multiplies the rate by `gamma` on entering each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int] = (),
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, last_epoch)
        self.milestones = list(milestones)
        self.gamma = gamma

    def get_gamma(self) -> float:
        return self.gamma ** self.milestones.count(self.last_epoch)


class StepLR(_ByFactor):
    """Multiplies the rate by `gamma` at every `step_size`-th call, but never at the first."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        if step_size < 1:
            raise ValueError(f"StepLR needs step_size >= 1, but got {step_size}.")
        super().__init__(optimizer, max(last_epoch, -1 if step_size == 1 else 0))
        self.step_size = step_size
        self.gamma = gamma

    def get_gamma(self) -> float:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self.gamma if is_due else 1.0


class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` once a metric has failed to improve `patience` + 1 times."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        optimization.check_plateau_modes(mode, threshold_mode)
        if not 0 <= factor < 1:
            raise ValueError(f"ReduceLROnPlateau needs a factor in [0, 1), but got {factor}.")
        super().__init__(optimizer, 0)
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown = factor, patience, cooldown
        self.min_lrs = optimization.per_group("min_lr", min_lr, len(optimizer.param_groups))
        self.verbose, self.eps = verbose, eps
        self.loss_best: float | None = None
        self.n_bad = self.n_cd = 0

    def step(self, loss: SupportsFloat, epoch: int | None = None) -> None:
        metric = float(loss.item() if hasattr(loss, "item") else loss)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if improved := self._improves(metric):
            self.loss_best = metric
        due, self.n_bad, self.n_cd = optimization.plateau_step(
            self, improved, self.n_bad, self.n_cd
        )
        if due:
            self.update_lr(self.last_epoch)

    def _improves(self, metric: float) -> bool:
        if self.loss_best is None:
            return math.isfinite(metric)
        return self.better(metric, self.loss_best)

    def better(self, a: float, b: float) -> bool:
        """Whether `a` improves on `b` by more than the threshold."""
        margin = self.threshold * (abs(b) if self.threshold_mode == "rel" else 1)
        return (a - b) * (1 if self.mode == "max" else -1) > margin

    def update_lr(self, epoch: int) -> None:
        """Reduce each rate."""
        groups, rates = self.optimizer.param_groups, self.get_last_lr()
        floors = self.min_lrs + self.min_lrs[-1:] * (len(groups) - len(self.min_lrs))
        shared, reduced = None, optimization.reduced_rates(self, rates, floors)
        for number, (group, rate, new) in enumerate(zip(groups, rates, reduced, strict=True)):
            if "lr" not in group and shared in (None, new):
                self.optimizer.lr = shared = new
            else:
                group["lr"] = new
            if self.verbose and new != rate:
                print(f"Epoch {epoch}: group {number} now learns at {new:.4e}.")
