"""The optimisers: each one's settings, and the state that it keeps for a parameter."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom._jittor.optim.optimizer import Group, Optimizer, Parameters, accepting_parameters
from jitloom._jittor.var import Var


class SGD(Optimizer):
    """Gradient descent, with optional momentum. Dampening applies from the first step."""

    _setting_names = ("lr", "weight_decay", "momentum", "dampening", "nesterov")
    _state_keys = ("values",)

    @accepting_parameters
    def __init__(
        self,
        params: Parameters,
        lr: float,
        momentum: float = 0,
        weight_decay: float = 0,
        dampening: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.dampening = dampening
        self.nesterov = nesterov

    def _fused_rule(self, group: Group) -> Rule:
        rate, decay, momentum, dampening, nesterov = self._settings_in_order(group)
        keys = self._state_keys if momentum else ()
        settings = rate, decay or None, momentum, dampening or None
        return Rule(optimizers.sgd, keys, settings, (("nesterov", bool(nesterov)),))


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square."""

    _setting_names = ("lr", "alpha", "eps")
    _state_keys = ("values",)

    @accepting_parameters
    def __init__(
        self, params: Parameters, lr: float = 0.01, eps: float = 1e-8, alpha: float = 0.99
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"RMSprop needs alpha from 0 to 1, but got {alpha}.")
        super().__init__(params, lr)
        self.eps = eps
        self.alpha = alpha

    def _fused_rule(self, group: Group) -> Rule:
        return Rule(optimizers.rmsprop, self._state_keys, tuple(self._settings_in_order(group)))


class Adam(Optimizer):
    """Adam as Jittor has it: `eps` is added before the bias correction, which counts `n_step`."""

    _setting_names = ("lr", "weight_decay", "betas", "eps")
    _state_keys = ("m", "values")
    _decoupled = False

    @accepting_parameters
    def __init__(
        self,
        params: Parameters,
        lr: float,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        if isinstance(eps, Sequence):
            raise TypeError(f"{type(self).__name__} takes eps before betas, but got eps={eps}.")
        super().__init__(params, lr)
        self.eps = eps
        self.betas = betas
        self.weight_decay = weight_decay
        for group in self.param_groups:
            self._fused_rule(group)

    def _fused_rule(self, group: Group) -> Rule:
        rate, decay, betas, eps = self._settings_in_order(group)
        if len(betas) != 2 or not (0 <= betas[0] < 1 and 0 <= betas[1] < 1):
            raise ValueError(f"{type(self).__name__} needs two betas in [0, 1), but got {betas}.")
        settings = rate, decay or None, *betas, eps, max(self.n_step, 1)
        attributes = ("decoupled", self._decoupled), ("corrects_eps", not self._decoupled)
        return Rule(optimizers.adam, self._state_keys, settings, attributes)


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly, and whose `eps` is added last."""

    _decoupled = True


class Adan(Optimizer):
    """Adaptive Nesterov momentum. A positive `max_grad_norm` clips the joint gradient first.

    As in Jittor, the gradient before the first step counts as zero.
    """

    _setting_names = ("lr", "weight_decay", "betas", "eps", "max_grad_norm")
    _state_keys = ("m", "v", "d", "pre_grad")

    @accepting_parameters
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        self.max_grad_norm = max_grad_norm
        for group in self.param_groups:
            self._fused_rule(group)

    def step(self, loss: Var | None = None, retain_graph: bool = False) -> None:
        self.pre_step(loss, retain_graph)
        limits = [group.get("max_grad_norm", self.max_grad_norm) for group in self.param_groups]
        if max(limits) > 0:
            self.clip_grad_norm(min(limit for limit in limits if limit > 0))
        super().step()

    def _fused_rule(self, group: Group) -> Rule:
        rate, decay, betas, eps, _ = self._settings_in_order(group)
        if len(betas) != 3 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Adan needs three betas in [0, 1), but got {betas}.")
        settings = rate, decay, *betas, eps, max(self.n_step, 1)
        return Rule(optimizers.adan, self._state_keys, settings)
