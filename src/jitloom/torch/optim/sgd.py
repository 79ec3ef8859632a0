"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT, Step

__all__ = ["SGD"]


class SGD(FusedOptimizer):
    """With optional momentum, whose first step is not dampened."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: Switch = None,
        differentiable: bool = False,
        fused: Switch = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov=True needs a momentum, and no dampening.")
        super().__init__(params, locals())

    def _update(self, updates: Step, group: Group, steps: Any, params: list[Tensor]) -> None:
        if group["momentum"] and not steps:  # also the second time, for one that is listed twice
            for parameter in params:
                self.state[parameter].pop("momentum_buffer", None)
        super()._update(updates, group, steps, params)

    def _rule(self, group: Group, steps: Any) -> Rule:
        keys = ("momentum_buffer",) if group["momentum"] else ()
        dampening = group["dampening"] if steps and keys else 0
        settings = group["lr"], group["weight_decay"] or None, group["momentum"], dampening or None
        return Rule(optimizers.sgd, keys, settings, (("nesterov", bool(group["nesterov"])),))

    def _update_by_ops(self, group: Group, steps: Any, parameter: Any, grad: Any) -> None:
        if group["weight_decay"]:
            grad = grad.add(parameter, alpha=group["weight_decay"])
        if momentum := group["momentum"]:
            own = self.state[parameter]
            if steps:
                own["momentum_buffer"].mul_(momentum).add_(grad, alpha=1 - group["dampening"])
            else:
                own["momentum_buffer"] = grad.detach().clone()
            velocity = own["momentum_buffer"]
            grad = grad.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        parameter.add_(grad, alpha=-float(group["lr"]))
