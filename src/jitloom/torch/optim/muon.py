"""Muon: momentum that is made nearly orthogonal."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom._engine.ops.checks import check_choice
from jitloom.torch.optim._fused import FusedOptimizer, Group
from jitloom.torch.optim.optimizer import ParamsT

__all__ = ["Muon"]


class Muon(FusedOptimizer):
    """For real matrices only. `adjust_lr_fn` scales each one's rate by its shape."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn is not None:
            check_choice("Muon", "adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw"))
        if len(ns_coefficients) != 3:
            raise ValueError(f"Muon needs three ns_coefficients, but got {ns_coefficients}.")
        super().__init__(params, locals())

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for each in param_group["params"]:
            if each.ndim != 2 or each.is_complex():
                self.param_groups.pop()
                raise ValueError(
                    f"Muon updates real matrices only, but got {each.dtype} of {list(each.shape)}."
                )

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"], group["momentum"]
        attributes = (
            ("nesterov", bool(group["nesterov"])),
            ("iterations", int(group["ns_steps"])),
            ("matches_adam", group["adjust_lr_fn"] == "match_rms_adamw"),
        )
        settings = *rates, *group["ns_coefficients"], group["eps"]
        return Rule(optimizers.muon, ("momentum_buffer",), settings, attributes)
