"""What all schedules share, and the schedules that are made of functions or of other schedules."""

from __future__ import annotations

import types
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitloom._engine.layers.optimization import per_group
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim.optimizer import Optimizer


def checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A schedule takes an Optimizer, but got a {type(optimizer).__name__}.")
    return optimizer


def for_each_group(optimizer: Optimizer, name: str, given: Any) -> list[Any]:
    return per_group(name, given, len(checked(optimizer).param_groups))


def state_of_function(function: Any) -> dict[str, Any] | None:
    """A callable object's attributes. A plain function has none to save."""
    is_plain = function is None or isinstance(function, types.FunctionType)
    return None if is_plain else dict(getattr(function, "__dict__", {}))


def restore_function(function: Any, state: dict[str, Any] | None) -> None:
    if state:
        vars(function).update(state)


def _copied(rate: Any) -> Any:
    return rate.clone() if isinstance(rate, Tensor) else rate


class LRScheduler:
    """Define `get_lr`, which gives each group's rate at `last_epoch`."""

    _get_lr_called_within_step = False
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked(optimizer)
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
        self.lr_lambdas = for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[Any]) -> list[Any]:
        return [rate * f(self.last_epoch) for rate, f in zip(rates, self.lr_lambdas, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": [*map(state_of_function, self.lr_lambdas)]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "lr_lambdas": self.lr_lambdas})
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            restore_function(function, state)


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
