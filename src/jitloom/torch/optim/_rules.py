"""The rarer optimisers."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.maths import optimizers
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim._fused import Fused, Group, Rule, Switch
from jitloom.torch.optim.optimizer import ParamsT


class Adamax(Fused):
    """Adam, dividing by the greatest recent gradient."""

    def __init__(
        self, params: ParamsT, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, foreach: Switch = None, *,
        maximize: bool = False, differentiable: bool = False, capturable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        return Rule(optimizers.adamax, ("exp_avg", "exp_inf"), settings)


class NAdam(Fused):
    """Adam with Nesterov's momentum."""

    def __init__(
        self, params: ParamsT, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False, *, foreach: Switch = None, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, *group["betas"]
        return Rule(
            optimizers.nadam,
            ("mu_product", "exp_avg", "exp_avg_sq"),
            (*rates, group["eps"], group["momentum_decay"], steps),
            (("decoupled", bool(group["decoupled_weight_decay"])),),
        )

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.ones(()) if key == "mu_product" else torch.zeros_like(parameter)


class RAdam(Fused):
    """Adam that warms up by itself."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, decoupled_weight_decay: bool = False, *,
        foreach: Switch = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize,
            foreach=foreach, capturable=capturable, decoupled_weight_decay=decoupled_weight_decay,
            differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = (("decoupled", bool(group["decoupled_weight_decay"])),)
        return Rule(optimizers.radam, ("exp_avg", "exp_avg_sq"), settings, attributes)


class Adagrad(Fused):
    """Divides each gradient by the root of the sum of its squares so far."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: Switch = None, *,
        maximize: bool = False, differentiable: bool = False, fused: Switch = None,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, foreach=foreach, maximize=maximize,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, group["lr_decay"]
        return Rule(optimizers.adagrad, ("sum",), (*rates, group["eps"], steps))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.full_like(parameter, self.defaults["initial_accumulator_value"])


class Adadelta(Fused):
    """Scales each gradient by the ratio of recent steps to recent gradients."""

    def __init__(
        self, params: ParamsT, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6,
        weight_decay: float = 0, foreach: Switch = None, *, capturable: bool = False,
        maximize: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        if not 0 <= rho <= 1:
            raise ValueError(f"Adadelta needs rho from 0 to 1, but got {rho}.")
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize,
            capturable=capturable, foreach=foreach, differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, group["rho"], group["eps"]
        return Rule(optimizers.adadelta, ("square_avg", "acc_delta"), settings)


class ASGD(Fused):
    """Gradient descent that also keeps, as "ax", the mean parameter from step `t0` on."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, lambd: float = 1e-4, alpha: float = 0.75,
        t0: float = 1e6, weight_decay: float = 0, foreach: Switch = None, maximize: bool = False,
        differentiable: bool = False, capturable: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay,
            foreach=foreach, maximize=maximize, differentiable=differentiable,
            capturable=capturable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        rates = group["lr"], group["weight_decay"] or None, group["lambd"], group["alpha"]
        return Rule(optimizers.averaged_sgd, ("eta", "mu", "ax"), (*rates, group["t0"], steps))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        if key == "ax":
            return torch.zeros_like(parameter)
        return torch.tensor(float(group["lr"]) if key == "eta" else 1.0)


class Rprop(Fused):
    """Follows only the signs of the gradients."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50), *, capturable: bool = False,
        foreach: Switch = None, maximize: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Rprop needs positive etas on either side of 1, but got {etas}.")
        super().__init__(
            params, lr=lr, etas=etas, step_sizes=step_sizes, foreach=foreach, maximize=maximize,
            differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _rule(self, group: Group, steps: Any) -> Rule:
        return Rule(optimizers.rprop, ("prev", "step_size"), (*group["etas"], *group["step_sizes"]))

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.full_like(parameter, group["lr"] if key == "step_size" else 0)
