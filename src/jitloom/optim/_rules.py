"""The optimisers: each one's settings, and the state that it keeps for a parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jitloom._engine.handles.updates import Updates
from jitloom._engine.ir.composite import Composite
from jitloom._engine.maths import optimizers
from jitloom._var.creation import zeros
from jitloom._var.tensor import Var
from jitloom.optim._optimizer import Group, Optimizer, Parameters


def _zeros_for(group: Group) -> list[Var]:
    """State is never kept in 16 bits, where small averages would vanish."""
    return [
        zeros(each.shape, each._stored.type.dtype.working.name).stop_grad()
        for each in group["params"]
    ]


def _record(
    updates: Updates,
    op: Composite[..., Any],
    group: Group,
    chosen: list[int],
    keys: Sequence[str],
    settings: Sequence[Any],
    **attributes: bool,
) -> None:
    """`keys` name the group's lists that the rule updates, starting with "params"."""
    state = [group[key][n] for n in chosen for key in keys]
    grads = group.get("grads") or [None] * len(group["params"])
    given = [zeros(group["params"][n].shape) if grads[n] is None else grads[n] for n in chosen]
    numbers = [each if each is None or isinstance(each, Var) else float(each) for each in settings]
    layout = ("count", len(chosen)), ("width", len(keys))
    updates.add(op, state, given + numbers, (*layout, *attributes.items()))


class SGD(Optimizer):
    """Gradient descent, with optional momentum. Dampening applies from the first step."""

    def __init__(
        self,
        params: Parameters,
        lr: float,
        momentum: float = 0,
        weight_decay: float = 0,
        dampening: float = 0,
        nesterov: bool = False,
    ) -> None:
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.dampening = dampening
        self.nesterov = nesterov
        super().__init__(params, lr)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        super().add_param_group(group)
        self.param_groups[-1]["values"] = _zeros_for(self.param_groups[-1])

    def _update(self, updates: Updates, group: Group, chosen: list[int]) -> None:
        rate, decay, momentum, dampening, nesterov = (
            self._setting(group, name)
            for name in ("lr", "weight_decay", "momentum", "dampening", "nesterov")
        )
        keys = ("params", "values") if momentum else ("params",)
        settings = rate, decay or None, momentum, dampening or None
        _record(updates, optimizers.sgd, group, chosen, keys, settings, nesterov=bool(nesterov))


class Adam(Optimizer):
    """Adam as Jittor has it: `eps` is added before the bias correction."""

    _decoupled = False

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
        self.eps = eps
        self.betas = betas
        self.weight_decay = weight_decay
        super().__init__(params, lr)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        super().add_param_group(group)
        added = self.param_groups[-1]
        added["m"], added["values"] = _zeros_for(added), _zeros_for(added)

    def _update(self, updates: Updates, group: Group, chosen: list[int]) -> None:
        rate, decay, betas, eps = (
            self._setting(group, name) for name in ("lr", "weight_decay", "betas", "eps")
        )
        _record(
            updates, optimizers.adam, group, chosen, ("params", "m", "values"),
            (rate, decay or None, *betas, eps, self.n_step + 1),
            decoupled=self._decoupled, corrects_eps=not self._decoupled,
        )  # fmt: skip


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly, and whose `eps` is added last."""

    _decoupled = True
