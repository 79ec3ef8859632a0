"""The NAdam optimiser."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["NAdam"]


class NAdam(FusedOptimizer):
    """Adam with Nesterov's momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, *group["betas"]
        return Rule(
            optimizers.nadam,
            ("mu_product", "exp_avg", "exp_avg_sq"),
            (*rates, group["eps"], group["momentum_decay"], steps),
            (("decoupled", bool(group["decoupled_weight_decay"])),),
        )

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.ones(()) if key == "mu_product" else torch.zeros_like(parameter)
