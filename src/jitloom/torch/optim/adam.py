"""Adam."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import Fused, Group, Rule, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Adam"]


class Adam(Fused):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: Switch = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _rule(self, group: Group, steps: Any) -> Rule:
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = ("decoupled", bool(group["decoupled_weight_decay"])), ("corrects_eps", False)
        return Rule(optimizers.adam, keys, settings, attributes)
