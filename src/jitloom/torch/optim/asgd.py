"""The ASGD optimiser."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["ASGD"]


class ASGD(FusedOptimizer):
    """Gradient descent that also keeps, as "ax", the mean parameter from step `t0` on."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: Switch = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, group["lambd"], group["alpha"]
        return Rule(optimizers.averaged_sgd, ("eta", "mu", "ax"), (*rates, group["t0"], steps))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        if key == "ax":
            return torch.zeros_like(parameter)
        return torch.tensor(float(group["lr"]) if key == "eta" else 1.0)
