"""The Adagrad optimiser."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch, filled_like, new_step_count
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Adagrad"]


class Adagrad(FusedOptimizer):
    """Divides each gradient by the root of the sum of its squares so far."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: Switch = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: Switch = None,
    ) -> None:
        super().__init__(params, locals())
        for group in self.param_groups:
            for parameter in group["params"]:
                start = self._initial("sum", parameter, group)
                self.state[parameter] = {"step": new_step_count(0), "sum": start}

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, group["lr_decay"]
        return Rule(optimizers.adagrad, ("sum",), (*rates, group["eps"], steps))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return filled_like(parameter, self.defaults["initial_accumulator_value"])
