"""Adam."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Adam"]


class Adam(FusedOptimizer):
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
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = ("decoupled", bool(group["decoupled_weight_decay"])), ("corrects_eps", False)
        return Rule(optimizers.adam, keys, settings, attributes)

    def _update_by_ops(self, group: Group, steps: Any, parameter: Any, grad: Any) -> None:
        rate, beta1, beta2, count = map(float, (group["lr"], *group["betas"], steps))
        own, decay = self.state[parameter], group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            parameter.mul_(1 - rate * decay)
        elif decay:
            grad = grad.add(parameter, alpha=decay)
        first = own["exp_avg"].lerp_(grad, 1 - beta1)
        second = own["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["amsgrad"]:
            second = torch.maximum(own["max_exp_avg_sq"], second, out=own["max_exp_avg_sq"])
        root = (second.sqrt() / (1 - beta2**count) ** 0.5).add_(group["eps"])
        parameter.addcdiv_(first, root, value=-rate / (1 - beta1**count))
