"""Learning-rate schedules. Their attributes have PyTorch's names, so state dicts interchange."""

from __future__ import annotations

import math
import types
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from jitloom._engine.layers.optimization import (
    check_plateau_modes,
    next_on_cosine,
    on_cosine,
    per_group,
    plateau_step,
    reduced_rates,
    remaining,
)
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.optim.optimizer import Optimizer


def _checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A schedule takes an Optimizer, but got a {type(optimizer).__name__}.")
    return optimizer


def _for_each_group(optimizer: Optimizer, name: str, given: Any) -> list[Any]:
    return per_group(name, given, len(_checked(optimizer).param_groups))


def _state_of_function(function: Any) -> dict[str, Any] | None:
    """A callable object's attributes. A plain function has none to save."""
    is_plain = function is None or isinstance(function, types.FunctionType)
    return None if is_plain else dict(getattr(function, "__dict__", {}))


def _restore_function(function: Any, state: dict[str, Any] | None) -> None:
    if state:
        vars(function).update(state)


def _copied(rate: Any) -> Any:
    return rate.clone() if isinstance(rate, Tensor) else rate


class LRScheduler:
    """Define `get_lr`, which gives each group's rate at `last_epoch`."""

    _get_lr_called_within_step = False
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = _checked(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f'Resuming at last_epoch={last_epoch} needs "initial_lr" in group {number}. '
                    "Load the optimiser's state first."
                )
            group.setdefault("initial_lr", _copied(group["lr"]))
        self.base_lrs = [_copied(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch: Any = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> Sequence[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr.")

    def get_last_lr(self) -> list[Any]:
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Move to the next epoch, or to `epoch`."""
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        self._get_lr_called_within_step = True
        self._set_rates(rates())
        self._get_lr_called_within_step = False

    def _rates(self) -> list[Any]:
        return [_copied(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


class _LRScheduler(LRScheduler):
    """The base's older name."""


class _ByFunction(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | list[Any],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[Any]) -> list[Any]:
        return [rate * f(self.last_epoch) for rate, f in zip(rates, self.lr_lambdas, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": [*map(_state_of_function, self.lr_lambdas)]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            _restore_function(function, state)


class LambdaLR(_ByFunction):
    """Each group's first rate times `lr_lambda(epoch)`. A list gives a function for each group."""

    def get_lr(self) -> list[Any]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """Each group's last rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Any]:
        return self._rates() if self._is_initial else self._scaled(self._rates())


class _Combined(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        who = type(self).__name__
        if not schedulers:
            raise ValueError(f"{who} needs a schedule.")
        self.optimizer, self._schedulers = optimizer or schedulers[0].optimizer, list(schedulers)
        if any(each.optimizer is not self.optimizer for each in schedulers):
            raise ValueError(f"The schedules of a {who} must have one optimiser.")
        if any(hasattr(each, "patience") for each in schedulers):
            raise ValueError(f"A {who} has no metric to give to a ReduceLROnPlateau.")
        self._last_lr = self._rates()

    def _undo_first_steps(self) -> None:
        """Each schedule took one when it was made."""
        for each in self._schedulers:
            if isinstance(each, _Combined):
                each._undo_first_steps()
            else:
                each.last_epoch -= 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)


class ChainedScheduler(_Combined):
    """Steps all the schedules, one after another."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(optimizer, schedulers)

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class SequentialLR(_Combined):
    """Hands over to the next schedule at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedules do not fit the milestones {milestones}.")
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        self._undo_first_steps()
        first = schedulers[bisect_right(self._milestones, 0)]
        first._initial_step()
        self._last_lr = first.get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        scheduler = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler._update_lr(0)
        else:
            scheduler.step()
        self._last_lr = scheduler.get_last_lr()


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
    """The rate times the fraction of `total_iters` that remains, to the `power`."""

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
        values = _for_each_group(optimizer, name, given)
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
        self.max_lrs = _for_each_group(optimizer, "max_lr", max_lr)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom = scale_fn
        self._prepare(optimizer, cycle_momentum)
        if cycle_momentum:
            self.base_momentums = _for_each_group(optimizer, "base_momentum", base_momentum)
            self.max_momentums = _for_each_group(optimizer, "max_momentum", max_momentum)
            _store(optimizer, max_momentum=max_momentum, base_momentum=base_momentum)
        if last_epoch == -1:
            _store(optimizer, lr=base_lr)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = _for_each_group(optimizer, "base_lr", base_lr)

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
        state = _state_of_function(self._scale_fn_custom)
        return super().state_dict() | {"_scale_fn_custom": state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})
        _restore_function(self._scale_fn_custom, state_dict.get("_scale_fn_custom"))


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
    """Rises to `max_lr` over `pct_start` of the steps, then falls far below its start."""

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
        starts = [rate / div_factor for rate in _for_each_group(optimizer, "max_lr", max_lr)]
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
        self.optimizer = _checked(optimizer)
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.min_lrs = _for_each_group(optimizer, "min_lr", min_lr)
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
            self.min_lrs = _for_each_group(self.optimizer, "min_lr", floors)
            rates = reduced_rates(self, rates, self.min_lrs)
        self._set_rates(rates)

    def _is_better(self, metric: float, best: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return metric > bar if self.mode == "max" else metric < bar


publish_module(globals())
__path__: list[str] = []  # pickles may name submodules that it used to have
