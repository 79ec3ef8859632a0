"""What all learning-rate schedules share, and the base for a program's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

from jitloom._engine.layers.optimization import per_group
from jitloom._jittor.arguments import check_type
from jitloom._jittor.optim.optimizer import Optimizer


class Schedule:
    _unsaved: ClassVar[tuple[str, ...]] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int) -> None:
        check_type(type(self).__name__, optimizer, Optimizer, "an Optimizer")
        self.optimizer = optimizer
        self.last_epoch = last_epoch

    def get_last_lr(self) -> list[float]:
        """The rate at which each group now learns."""
        return [group.get("lr", self.optimizer.lr) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The schedule's position and the rates that it has reached. Functions are left out."""
        own = {k: v for k, v in vars(self).items() if k not in self._unsaved and not callable(v)}
        rates = [self.optimizer.lr, *[group.get("lr") for group in self.optimizer.param_groups]]
        return {"schedule": type(self).__name__, "attributes": deepcopy(own), "rates": rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. This sets the optimiser's rates too."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if not isinstance(state, Mapping) or state.get("schedule") != name:
            raise ValueError(f"{name}.load_state_dict expects what {name}.state_dict returns.")
        shared, *rates = state["rates"]
        if len(rates) != len(groups):
            raise ValueError(f"The state has {len(rates)} groups, but the optimiser {len(groups)}.")
        vars(self).update(deepcopy(dict(state["attributes"])))
        self.optimizer.lr = shared
        for group, rate in zip(groups, rates, strict=True):
            if rate is None:
                group.pop("lr", None)
            else:
                group["lr"] = rate


class LRScheduler(Schedule):
    """Define `get_lr`, which gives each group's rate at `last_epoch`, from `base_lrs`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer, last_epoch)
        for group, rate in zip(optimizer.param_groups, Schedule.get_last_lr(self), strict=True):
            if last_epoch != -1 and "initial_lr" not in group:
                raise ValueError(
                    f'Resuming at last_epoch={last_epoch} needs "initial_lr" in every group. '
                    "Load the optimiser's state first."
                )
            group.setdefault("initial_lr", rate)
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._step_count = 0
        self.step()

    def get_lr(self) -> Sequence[float]:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr.")

    def step(self, epoch: int | None = None) -> None:
        """Move to the next epoch, or to `epoch`."""
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate
        self._last_lr = Schedule.get_last_lr(self)


class LambdaLR(LRScheduler):
    """Each group's first rate times `lr_lambda(epoch)`. A list gives a function for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        Schedule.__init__(self, optimizer, last_epoch)
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, len(optimizer.param_groups))
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]
