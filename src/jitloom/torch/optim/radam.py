"""The RAdam optimiser."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["RAdam"]


class RAdam(FusedOptimizer):
    """Adam that warms up by itself."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = (("decoupled", bool(group["decoupled_weight_decay"])),)
        return Rule(optimizers.radam, ("exp_avg", "exp_avg_sq"), settings, attributes)
