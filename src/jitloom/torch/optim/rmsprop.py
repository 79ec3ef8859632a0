"""RMSprop."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["RMSprop"]


class RMSprop(FusedOptimizer):
    """Divides each gradient by the root of its running mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: Switch = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        momentum, centered = group["momentum"] or None, bool(group["centered"])
        keys = ["square_avg"]
        if momentum is not None:
            keys.append("momentum_buffer")
        if centered:
            keys.append("grad_avg")
        decay = group["weight_decay"] or None
        settings = group["lr"], group["alpha"], group["eps"], decay, momentum
        return Rule(optimizers.rmsprop, tuple(keys), settings, (("centered", centered),))
