"""The Adadelta optimiser."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Adadelta"]


class Adadelta(FusedOptimizer):
    """Scales each gradient by the ratio of recent steps to recent gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: Switch = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Adadelta needs rho from 0 to 1, but got {rho}.")
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, group["rho"], group["eps"]
        return Rule(optimizers.adadelta, ("square_avg", "acc_delta"), settings)
