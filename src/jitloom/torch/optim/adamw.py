"""Adam with decoupled weight decay."""

from __future__ import annotations

from typing import Any

from jitloom.torch.optim._fused import Switch
from jitloom.torch.optim.adam import Adam
from jitloom.torch.optim.optimizer import ParamsT, settings_in

__all__ = ["AdamW"]


class AdamW(Adam):
    """The weight decay shrinks the parameter directly."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: Switch = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: Switch = None,
    ) -> None:
        super().__init__(params, **settings_in(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
