"""The first-order optimisers: each one's settings, state and fused update rule."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.sparse_gradients import follow_lookups, looked_up
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.optim._fused import FusedOptimizer, Group, Switch, filled_like, new_step_count
from jitloom.torch.optim.optimizer import ParamsT, Step, settings_in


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


class Adam(FusedOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: Switch = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = ("decoupled", bool(group["decoupled_weight_decay"])), ("corrects_eps", False)
        return Rule(optimizers.adam, keys, settings, attributes)

    def _update_by_ops(self, group: Group, steps: Any, parameter: Any, grad: Any) -> None:
        rate, beta1, beta2, count = map(float, (group["lr"], *group["betas"], steps))
        own, decay = self.state[parameter], group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            parameter.mul_(1 - rate * decay)
        elif decay:
            grad = grad.add(parameter, alpha=decay)
        first = own["exp_avg"].lerp_(grad, 1 - beta1)
        second = own["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["amsgrad"]:
            second = torch.maximum(own["max_exp_avg_sq"], second, out=own["max_exp_avg_sq"])
        root = (second.sqrt() / (1 - beta2**count) ** 0.5).add_(group["eps"])
        parameter.addcdiv_(first, root, value=-rate / (1 - beta1**count))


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


class Adamax(FusedOptimizer):
    """Adam with the infinity norm in place of the second moment."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: Switch = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        return Rule(optimizers.adamax, ("exp_avg", "exp_inf"), settings)


class NAdam(FusedOptimizer):
    """Adam with Nesterov's momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, locals())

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


class RAdam(FusedOptimizer):
    """Rectified Adam, which needs no warm-up."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: Switch = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, *group["betas"], group["eps"], steps
        attributes = (("decoupled", bool(group["decoupled_weight_decay"])),)
        return Rule(optimizers.radam, ("exp_avg", "exp_avg_sq"), settings, attributes)


class SparseAdam(FusedOptimizer):
    """Moves the rows that were looked up with `sparse=True`, and any that have a gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        follow_lookups(param_group["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        follow_lookups([each for group in self.param_groups for each in group["params"]])

    def _update(self, updates: Step, group: Group, steps: Any, params: list[Tensor]) -> None:
        rule = self._rule(group, steps)
        for parameter in params:
            settings = *rule.settings, looked_up(parameter)
            self._apply(updates, group, steps, rule._replace(settings=settings), [parameter])

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], *group["betas"], group["eps"], steps
        return Rule(optimizers.lazy_adam, ("exp_avg", "exp_avg_sq"), settings)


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


class Adadelta(FusedOptimizer):
    """Scales each gradient by the ratio of recent steps to recent gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: Switch = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Adadelta needs rho from 0 to 1, but got {rho}.")
        super().__init__(params, locals())

    def _rule(self, group: Group, steps: Any) -> Rule:
        settings = group["lr"], group["weight_decay"] or None, group["rho"], group["eps"]
        return Rule(optimizers.adadelta, ("square_avg", "acc_delta"), settings)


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


class Adafactor(FusedOptimizer):
    """Steps relative to each parameter's size, with a factored second moment for matrices."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: Switch = None,
        maximize: bool = False,
    ) -> None:
        if not (beta2_decay <= 0 and d >= 1):
            raise ValueError(
                f"Adafactor needs beta2_decay <= 0 and d >= 1, not {beta2_decay} and {d}."
            )
        super().__init__(params, locals())

    def _update(self, updates: Step, group: Group, steps: Any, params: list[Tensor]) -> None:
        kinds: dict[tuple[bool, Any], list[Tensor]] = {}
        for each in params:
            kinds.setdefault((each.ndim > 1, each.dtype), []).append(each)
        for (is_factored, dtype), alike in kinds.items():
            eps, least_scale = group["eps"]
            rates = group["lr"], group["weight_decay"], group["beta2_decay"]
            limits = torch.finfo(dtype).eps if eps is None else eps, least_scale, group["d"]
            keys = ("row_var", "col_var") if is_factored else ("variance",)
            rule = Rule(optimizers.adafactor, keys, (*rates, *limits, steps))
            self._apply(updates, group, steps, rule, alike)

    def _state_shape(self, key: str, parameter: Tensor) -> tuple[int, ...]:
        shape = list(parameter.shape)
        if key in ("row_var", "col_var") and parameter.ndim > 1:
            shape[-1 if key == "row_var" else -2] = 1
        return tuple(shape)

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return parameter.real.new_zeros(self._state_shape(key, parameter))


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


publish_module(globals())
