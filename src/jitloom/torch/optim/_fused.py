"""The built-in optimisers' step: one recorded call for each group of parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jitloom import torch
from jitloom._engine.handles.updates import Updates
from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.maths.optimizers import count_step
from jitloom.torch._absent import lacks
from jitloom.torch._tensor import Tensor
from jitloom.torch.optim.optimizer import Optimizer, ParamsT, StateDict

Group: TypeAlias = dict[str, Any]
Switch: TypeAlias = bool | None

_NEVER_NEGATIVE = (
    "lr", "eps", "weight_decay", "momentum", "momentum_decay", "lr_decay", "alpha",
    "initial_accumulator_value",
)  # fmt: skip


class Rule(NamedTuple):
    op: Composite[..., Any]
    keys: tuple[str, ...]
    """The entries of a parameter's state that `op` updates beside it."""
    settings: tuple[Any, ...]
    attributes: Attributes = ()


def filled_like(parameter: Tensor, value: float) -> Any:
    """State that starts at `value`, in both parts of a complex parameter."""
    return torch.full_like(parameter, complex(value, value) if parameter.is_complex() else value)


class Fused(Optimizer):
    """`foreach`, `fused` and `capturable` choose among PyTorch's kernels. Here there is one.

    The parameters of a group that have made the same steps share one tensor as their "step".
    """

    _counts_steps = True

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        who = type(self).__name__
        if defaults.get("differentiable"):
            raise lacks(f"differentiable=True in {who}")
        for name in _NEVER_NEGATIVE:
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"{who} got {name}={defaults[name]}, which cannot be negative.")
        betas = defaults.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{who} needs two betas in [0, 1), but got {betas}.")
        super().__init__(params, defaults)

    def _rule(self, group: Group, steps: Any) -> Rule:
        """`steps` counts this step too. Without `_counts_steps`: whether there is a momentum."""
        raise NotImplementedError

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.zeros_like(parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        updates = self._updates or Updates()
        for group in self.param_groups:
            for steps, params in self._cohorts(group):
                self._update(updates, group, steps, params)
        return loss

    def _cohorts(self, group: Group) -> list[tuple[Any, list[Tensor]]]:
        """The parameters that have gradients, by the steps that they have made."""
        cohorts: list[tuple[Any, list[Tensor]]] = []
        resting = []
        for parameter in group["params"]:
            own = self.state.get(parameter) or {}
            steps = own.get("step") if self._counts_steps else _has_moved(own)
            if parameter.grad is None:
                resting.append(steps)
                continue
            for shared, members in cohorts:
                if shared is steps:
                    members.append(parameter)
                    break
            else:
                cohorts.append((steps, [parameter]))
        if not self._counts_steps:
            return cohorts
        return [(self._own_count(steps, params, resting), params) for steps, params in cohorts]

    def _own_count(self, steps: Any, params: list[Tensor], resting: list[Any]) -> Any:
        """A count that can move on without taking the parameters that have no gradient along."""
        if isinstance(steps, Tensor) and not any(steps is other for other in resting):
            return steps
        steps = torch.as_tensor(0 if steps is None else steps, dtype=torch.float32).clone()
        for parameter in params:
            self.state[parameter]["step"] = steps
        return steps

    def _update(self, updates: Updates, group: Group, steps: Any, params: list[Tensor]) -> None:
        if self._counts_steps:
            updates.add(count_step, [steps], [])
        rule = self._rule(group, steps)
        state, grads = list[Tensor](), list[Any]()
        for parameter in params:
            arrays: list[Any] = [parameter.grad, parameter]
            for key in rule.keys:
                own = self.state[parameter]
                if own.get(key) is None:
                    own[key] = self._initial(key, parameter, group)
                arrays.append(own[key])
            for grad, *parts in [arrays] if parameter._parts is None else self._in_parts(arrays):
                grads.append(grad)
                state += parts
        settings = [x if x is None or isinstance(x, Tensor) else float(x) for x in rule.settings]
        layout = ("count", len(grads)), ("width", 1 + len(rule.keys))
        attributes = (*layout, ("maximize", bool(group.get("maximize"))), *rule.attributes)
        updates.add(rule.op, state, grads + settings, attributes)

    def _in_parts(self, arrays: list[Any]) -> list[Any]:
        """A complex parameter is updated as two real ones."""
        if any(array._parts is None for array in arrays):
            raise lacks(f"complex parameters in {type(self).__name__}")
        return list(zip(*[array._parts for array in arrays], strict=True))

    def state_dict(self) -> StateDict:
        saved = super().state_dict()
        for key, entry in saved["state"].items():
            if isinstance(entry.get("step"), Tensor):  # PyTorch adds to each of them in place
                saved["state"][key] = entry | {"step": entry["step"].clone()}
        return saved

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes an older PyTorch's, which lacks some settings and counts in ints."""
        super().__setstate__(state)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            counts: dict[float, Tensor] = {}
            for parameter in group["params"]:
                own = self.state.get(parameter, {})
                for key, array in own.items():
                    if isinstance(array, Tensor) and array.ndim and array.shape != parameter.shape:
                        raise ValueError(
                            f"The state has {key!r} of shape {list(array.shape)} for a parameter "
                            f"of shape {list(parameter.shape)}."
                        )
                if "step" in own:
                    count = float(own["step"])
                    own["step"] = counts.setdefault(count, torch.tensor(count, dtype=torch.float32))


def _has_moved(state: dict[str, Any]) -> bool:
    """An older PyTorch saved None for the momentum of a parameter that had none yet."""
    return state.get("momentum_buffer") is not None
