"""Schedules whose rate follows from the one before, so that they combine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from jitloom._engine.layers.optimization import next_on_cosine, on_cosine
from jitloom.torch.optim.lr_scheduler._base import LRScheduler
from jitloom.torch.optim.optimizer import Optimizer


class _Scaling(LRScheduler):
    def _factor(self, epoch: Any) -> Any:
        """The rate at `epoch`, as a multiple of the initial rate."""
        raise NotImplementedError

    def _ratio(self, epoch: int) -> Any:
        """The rate at `epoch`, as a multiple of the previous rate."""
        before = self._factor(epoch - 1) if epoch else 1
        return self._factor(epoch) / before if before else 1

    def get_lr(self) -> list[Any]:
        return [rate * self._ratio(self.last_epoch) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[Any]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return self.gamma ** (epoch // self.step_size)

    def _ratio(self, epoch: int) -> Any:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= epoch)

    def _ratio(self, epoch: int) -> Any:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` each epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return self.gamma**epoch

    def _ratio(self, epoch: int) -> Any:
        return 1 if self._is_initial else self.gamma


class ConstantLR(_Scaling):
    """The rate times `factor`, until epoch `total_iters`."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"ConstantLR needs a factor from 0 to 1, but got {factor}.")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return self.factor if epoch < self.total_iters else 1

    def get_lr(self) -> list[Any]:
        if self.factor == 0 and self.last_epoch == self.total_iters:  # no factor leads up from 0
            return self._get_closed_form_lr()
        return super().get_lr()


class LinearLR(_Scaling):
    """The rate times a factor that moves evenly from start to end over `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "LinearLR needs a start_factor in (0, 1] and an end_factor in [0, 1], "
                f"but got {start_factor} and {end_factor}."
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        done = min(epoch, self.total_iters) / (self.total_iters or 1)
        return self.start_factor + (self.end_factor - self.start_factor) * done

    def _ratio(self, epoch: int) -> Any:
        return 1 if self._is_initial and epoch else super()._ratio(epoch)


class PolynomialLR(_Scaling):
    """The rate times the share of `total_iters` that remains, to the `power`."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        return (1 - min(epoch, self.total_iters) / self.total_iters) ** self.power

    def _ratio(self, epoch: int) -> Any:
        return 1 if self._is_initial else super()._ratio(epoch)


class CosineAnnealingLR(LRScheduler):
    """Falls to `eta_min` along half a cosine wave of `T_max` epochs, and then rises again."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803 - PyTorch's name
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        if self._is_initial:
            return self._rates()
        return [
            next_on_cosine(rate, base, self.eta_min, self.last_epoch, self.T_max)
            for rate, base in zip(self._rates(), self.base_lrs, strict=False)
        ]

    def _get_closed_form_lr(self) -> list[Any]:
        done = self.last_epoch / self.T_max
        return [on_cosine(base, self.eta_min, done) for base in self.base_lrs]
