"""The Rprop optimiser."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch, filled_like
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Rprop"]


class Rprop(FusedOptimizer):
    """Follows only the signs of the gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: Switch = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop needs positive etas on either side of 1, but got {etas}.")
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        return Rule(optimizers.rprop, ("prev", "step_size"), (*group["etas"], *group["step_sizes"]))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return filled_like(parameter, float(group["lr"]) if key == "step_size" else 0)
