"""Adam for embeddings."""

from __future__ import annotations

from typing import Any

from jitloom._engine.maths import optimizers
from jitloom.torch.optim._fused import Fused, Group, Rule
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["SparseAdam"]


class SparseAdam(Fused):
    """Gradients are dense here, so a row counts as unused if its gradient is all zero."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], *group["betas"], group["eps"], steps
        return Rule(optimizers.lazy_adam, ("exp_avg", "exp_avg_sq"), settings)
