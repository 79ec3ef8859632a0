"""The base of the optimisers: parameter groups, and the gradients gathered for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from jitloom._engine.errors import GradientError
from jitloom._engine.handles.backward import gradients
from jitloom._engine.handles.records import STOPPED
from jitloom._engine.handles.updates import Updates
from jitloom._engine.handles.upkeep import UPKEEP
from jitloom._var.creation import zeros_like
from jitloom._var.tensor import Var

Parameters: TypeAlias = Iterable[Var] | Iterable[Mapping[str, Any]]
Group: TypeAlias = dict[str, Any]


class Optimizer:
    """`params` is a list of Vars, or of groups: dicts with "params" and settings of their own.

    Gradients belong to the optimiser, so two optimisers never disturb each other.
    """

    def __init__(self, params: Parameters, lr: float) -> None:
        self.lr = lr
        self.n_step = 0
        self.param_groups: list[Group] = []
        self._has_gradients = False
        given: list[Any] = [params] if isinstance(params, Var) else list(params)
        if not given:
            raise ValueError(f"{type(self).__name__} got no parameters.")
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        params = [group["params"]] if isinstance(group["params"], Var) else list(group["params"])
        for parameter in params:
            if not isinstance(parameter, Var):
                raise TypeError(f"An optimiser takes Vars, but got a {type(parameter).__name__}.")
        known = {id(each) for other in self.param_groups for each in other["params"]}
        if any(id(parameter) in known for parameter in params):
            raise ValueError("A parameter appears in more than one of the optimiser's groups.")
        distinct = list({id(parameter): parameter for parameter in params}.values())
        self.param_groups.append({**group, "params": distinct})

    def _setting(self, group: Group, name: str) -> Any:
        return group[name] if name in group else getattr(self, name)

    def zero_grad(self) -> None:
        """Forget the gradients that `backward` has gathered."""
        self._has_gradients = False
        for group in self.param_groups:
            group.pop("grads", None)

    def backward(self, loss: Var, retain_graph: bool = False) -> None:
        """Add the gradients of `loss.sum()` to those gathered for the next `step`."""
        if not isinstance(loss, Var):
            raise TypeError(f"An optimiser needs its loss as a Var, not a {type(loss).__name__}.")
        if loss.is_stop_grad() and loss.dtype.is_float():
            raise GradientError(
                "The loss is stopped, so it has no gradient.",
                hint="Was it computed under no_grad, or from stopped Vars only?",
            )
        is_accumulating = self._has_gradients
        self._gather(loss, retain_graph)
        self._has_gradients = True
        if is_accumulating:
            UPKEEP.settle()

    def _gather(self, loss: Var, retain_graph: bool) -> None:
        params = [parameter for group in self.param_groups for parameter in group["params"]]
        found = iter(gradients(loss, params, differentiable=False, retain=retain_graph))
        for group in self.param_groups:
            earlier = group.get("grads") or [None] * len(group["params"])
            group["grads"] = [
                _accumulated(parameter, before, next(found))
                for parameter, before in zip(group["params"], earlier, strict=True)
            ]

    def step(self, loss: Var | None = None, retain_graph: bool = False) -> None:
        """Take the gradients of `loss`, if given; update the parameters; clear the gradients.

        If the computation raises, as it does for a bad label, no parameter changes.
        """
        if loss is not None:
            self.backward(loss, retain_graph)
        elif not self._has_gradients:
            raise GradientError("step has no gradients.", hint="Give it a loss, or call backward.")
        updates = Updates()
        for group in self.param_groups:
            chosen = [n for n, each in enumerate(group["params"]) if not each._record.stopped]
            if chosen:
                self._update(updates, group, chosen)
        self.zero_grad()
        updates.commit()
        self.n_step += 1

    def _update(self, updates: Updates, group: Group, chosen: list[int]) -> None:
        """Record the update of the `chosen` parameters of a group."""
        raise NotImplementedError(f"{type(self).__name__} does not define step.")


def _accumulated(parameter: Var, before: Var | None, found: Any) -> Var | None:
    """A parameter that the loss does not reach gets zeros; a stopped one gets None."""
    if found is None:
        is_new = before is None and not parameter.is_stop_grad()
        return zeros_like(parameter).stop_grad() if is_new else before
    grad = Var._of(found[0], STOPPED)
    return grad if before is None else before + grad
