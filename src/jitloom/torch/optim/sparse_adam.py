"""Adam for embeddings."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._sparse_gradients import follow_lookups, looked_up
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group
from jitloom.torch.optim.optimizer import ParamsT, Step

__all__ = ["SparseAdam"]


class SparseAdam(FusedOptimizer):
    """Moves the rows that were looked up with `sparse=True`, and any that have a gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        follow_lookups(param_group["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        follow_lookups([each for group in self.param_groups for each in group["params"]])

    def _update(self, updates: Step, group: Group, steps: Any, params: list[Tensor]) -> None:
        rule = self._rule(group, steps)
        for parameter in params:
            settings = *rule.settings, looked_up(parameter)
            self._apply(updates, group, steps, rule._replace(settings=settings), [parameter])

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], *group["betas"], group["eps"], steps
        return Rule(optimizers.lazy_adam, ("exp_avg", "exp_avg_sq"), settings)
