"""The Adamax optimiser."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Adamax"]


class Adamax(FusedOptimizer):
    """Adam, dividing by the greatest recent gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: Switch = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        return Rule(optimizers.adamax, ("exp_avg", "exp_inf"), settings)
