"""Lowering the rate when a metric stops improving."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.layers.optimization import check_plateau_modes, plateau_step, reduced_rates
from jitloom.torch.optim.lr_scheduler._base import LRScheduler, checked, for_each_group
from jitloom.torch.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has failed to improve `patience` + 1 times."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        check_plateau_modes(mode, threshold_mode)
        if not factor < 1:
            raise ValueError(f"ReduceLROnPlateau needs a factor below 1, but got {factor}.")
        self.optimizer = checked(optimizer)
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.min_lrs = for_each_group(optimizer, "min_lr", min_lr)
        self.best = self.mode_worse = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.cooldown_counter = self.num_bad_epochs = 0
        self._last_lr = self._rates()

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        metric, rates = float(metrics), self._rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if improved := self._is_better(metric, self.best):
            self.best = metric
        counts = self.num_bad_epochs, self.cooldown_counter
        due, self.num_bad_epochs, self.cooldown_counter = plateau_step(self, improved, *counts)
        if due:
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = for_each_group(self.optimizer, "min_lr", floors)
            rates = reduced_rates(self, rates, self.min_lrs)
        self._set_rates(rates)

    def _is_better(self, metric: float, best: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return metric > bar if self.mode == "max" else metric < bar
