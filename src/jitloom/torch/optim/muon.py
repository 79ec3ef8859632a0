"""Muon: momentum that is made nearly orthogonal."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jitloom import torch
from jitloom._engine.maths.orthogonalising import orthogonalised
from jitloom._engine.maths.settings import check_choice
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim.optimizer import Optimizer, ParamsT

__all__ = ["Muon"]


class Muon(Optimizer):
    """For matrices only. `adjust_lr_fn` scales each one's rate by its shape."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        if min(lr, weight_decay, momentum) < 0:
            raise ValueError("Muon's lr, weight_decay and momentum cannot be negative.")
        check_choice(
            "Muon", "adjust_lr_fn", adjust_lr_fn or "original", ("original", "match_rms_adamw")
        )
        defaults = {
            "lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov,
            "ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }  # fmt: skip
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if odd := [list(each.shape) for each in param_group["params"] if each.ndim != 2]:
            self.param_groups.pop()
            raise ValueError(f"Muon updates matrices only, but got shapes {odd}.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, momentum, (rows, columns) = self.state[parameter], group["momentum"], grad.shape
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        average = state["momentum_buffer"].lerp_(grad, 1 - momentum)
        direction = grad.lerp(average, momentum) if group["nesterov"] else average
        settings = *group["ns_coefficients"], group["eps"]
        change = record(orthogonalised, direction, *settings, steps=group["ns_steps"])
        is_like_adam = group["adjust_lr_fn"] == "match_rms_adamw"
        scale = 0.04 * max(rows, columns) if is_like_adam else max(1, rows / columns)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(change * (group["lr"] * math.sqrt(scale)))
