"""The built-in optimisers' step: one recorded call for each group of parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from jitloom import torch
from jitloom._engine.ir.capture import capturing
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops.optimizers import count_step
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.optim.optimizer import Optimizer, ParamsT, Step, cannot_intercept, settings_in
from jitloom.torch.overrides import _is_intercepted

Group: TypeAlias = dict[str, Any]
Switch: TypeAlias = bool | None

_NON_NEGATIVE = (
    "lr eps weight_decay momentum momentum_decay lr_decay alpha initial_accumulator_value"
)


def filled_like(parameter: Tensor, value: float) -> Any:
    """State that starts at `value`, in both parts of a complex parameter."""
    return torch.full_like(parameter, complex(value, value) if parameter.is_complex() else value)


def new_step_count(steps: Any) -> Any:
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.tensor(float(steps), dtype=dtype, device="cpu")


class FusedOptimizer(Optimizer):
    """`foreach`, `fused` and `capturable` choose among PyTorch's kernels. Here there is one.

    Each parameter has its own "step" tensor, but those that agree are counted by one op.
    """

    _counts_steps = True

    def __init__(self, params: ParamsT, arguments: dict[str, Any]) -> None:
        who, defaults = type(self).__name__, settings_in(arguments)
        if defaults.get("differentiable"):
            raise unsupported(f"differentiable=True in {who}")
        for name in _NON_NEGATIVE.split():
            given = defaults.get(name, 0)
            values = [x or 0 for x in given] if isinstance(given, tuple | list) else [given]
            if not all(value >= 0 for value in values):
                raise ValueError(f"{who} got {name}={defaults[name]}, which cannot be negative.")
        betas = defaults.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{who} needs two betas in [0, 1), but got {betas}.")
        super().__init__(params, defaults)

    def _rule(self, group: Group, steps: Any) -> Rule:
        """`steps` counts this step too. Without `_counts_steps`: whether there is a momentum."""
        raise NotImplementedError

    def _state_shape(self, key: str, parameter: Tensor) -> tuple[int, ...]:
        return parameter.shape

    def _initial(self, key: str, parameter: Tensor, group: Group) -> Any:
        return torch.zeros_like(parameter)

    def _update_by_ops(self, group: Group, steps: Any, parameter: Any, grad: Any) -> None:
        """The same update as PyTorch's sequence of public ops, for `__torch_function__` to see."""
        raise cannot_intercept(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        updates = self._updates or Step()
        for group in self.param_groups:
            for steps, params in self._buckets(group["params"]):
                if self._counts_steps:
                    self._count(updates, [self.state[each]["step"] for each in params])
                self._update(updates, group, steps, params)
        return loss

    def _buckets(self, params: list[Tensor]) -> list[tuple[Any, list[Tensor]]]:
        """The parameters that have gradients, bucketed by their step counts.

        A parameter that is listed again is updated again, in a later bucket.
        """
        distinct = {id(each): each for each in params}
        buckets: dict[Any, list[Tensor]] = {}
        # A replay may find counts changed that agree now, so there each is counted by itself.
        is_captured = capturing() is not None
        for parameter in distinct.values():
            if parameter.grad is not None:
                buckets.setdefault(self._bucket_key(parameter, is_captured), []).append(parameter)
        found = self._merged(buckets.values()) if self._counts_steps else list(buckets.items())
        if len(distinct) < len(params):
            repeated = [each for each in params if distinct.pop(id(each), None) is None]
            found += self._buckets(repeated)
        return found

    def _bucket_key(self, parameter: Tensor, is_captured: bool) -> Any:
        """Equal for counts that share a value. Without counts: whether it has a momentum."""
        if not self._counts_steps:  # an older PyTorch saved None for one that had none yet
            return self.state.get(parameter, {}).get("momentum_buffer") is not None
        own = self.state[parameter]
        if not isinstance(own.get("step"), Tensor):
            own["step"] = new_step_count(own.get("step", 0))
        return id(own["step"] if is_captured else own["step"]._storage.value)

    def _merged(self, buckets: Collection[list[Tensor]]) -> list[tuple[Any, list[Tensor]]]:
        """Merges the buckets whose counts are equal without sharing a value, as loaded ones are."""
        joined: dict[Any, tuple[Any, list[Tensor]]] = {}
        for params in buckets:
            steps = self.state[params[0]]["step"]
            is_separate = len(buckets) == 1 or capturing()
            key = id(steps) if is_separate else (steps.item(), steps.dtype, steps.shape)
            joined.setdefault(key, (steps, []))[1].extend(params)
        return list(joined.values())

    def _count(self, updates: Step, counts: list[Tensor]) -> None:
        updates.add(count_step, counts[:1], [])
        updates.mirror(counts[0], counts[1:])

    def _update(self, updates: Step, group: Group, steps: Any, params: list[Tensor]) -> None:
        self._apply(updates, group, steps, self._rule(group, steps), params)

    def _apply(
        self, updates: Step, group: Group, steps: Any, rule: Rule, params: list[Tensor]
    ) -> None:
        state, grads = list[Tensor](), list[Any]()
        for parameter in params:
            arrays: list[Any] = [parameter.grad, parameter]
            for key in rule.keys:
                own = self.state[parameter]
                if own.get(key) is None:
                    own[key] = self._initial(key, parameter, group)
                arrays.append(own[key])
            for grad, *parts in (
                [arrays] if parameter._parts is None else self._split_complex(arrays)
            ):
                grads.append(grad)
                state += parts
        if _is_intercepted(params + grads + state):
            if any(each._parts is not None for each in params):
                raise cannot_intercept(self)
            with torch.no_grad():
                for parameter, grad in zip(params, grads, strict=True):
                    self._update_by_ops(
                        group, steps, parameter, -grad if group.get("maximize") else grad
                    )
            return
        rule.apply(updates, state, grads, ("maximize", bool(group.get("maximize"))))

    def _split_complex(self, arrays: list[Any]) -> list[Any]:
        """A complex parameter is updated as two real ones."""
        if any(array._parts is None for array in arrays):
            raise unsupported(f"complex parameters in {type(self).__name__}")
        return list(zip(*[array._parts for array in arrays], strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes an older PyTorch's, which lacks some settings and counts in ints."""
        super().__setstate__(state)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            counts: set[Tensor] = set()  # a pickled optimiser may have one for many parameters
            for parameter in group["params"]:
                own = self.state.get(parameter, {})
                for key, array in own.items():
                    shape = self._state_shape(key, parameter)
                    if isinstance(array, Tensor) and array.ndim and array.shape != shape:
                        raise ValueError(
                            f"The state has {key!r} of shape {list(array.shape)} for a parameter "
                            f"of shape {list(parameter.shape)}."
                        )
                if "step" in own:
                    if not isinstance(own["step"], Tensor) or own["step"] in counts:
                        own["step"] = new_step_count(own["step"])
                    counts.add(own["step"])
