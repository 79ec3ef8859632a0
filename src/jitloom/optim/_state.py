"""An optimiser's state as plain containers, laid out as Jittor's is so that its files load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.layers.trees import tree_map
from jitloom._jittor.functions import detach
from jitloom._jittor.var import Var
from jitloom.optim._groups import Group, check_per_parameter

if TYPE_CHECKING:
    from jitloom.optim._optimizer import Optimizer


def state_of(optimizer: Optimizer) -> dict[str, Any]:
    groups = optimizer.param_groups
    state = {"defaults": {**optimizer.defaults, "param_groups": [*map(_own_entries, groups)]}}
    # Jittor leaves stale gradients in its groups, so those not yet applied get their own key.
    due = {"gradients": [g.get("grads") for g in groups]} if optimizer._passes_gathered else {}
    copied: dict[str, Any] = _copied(state | due)
    return copied


def restore(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Nothing changes unless all of `state` fits."""
    name = type(optimizer).__name__
    defaults = state.get("defaults") if isinstance(state, Mapping) else None
    if not isinstance(defaults, Mapping) or "param_groups" not in defaults:
        raise ValueError(f"{name}.load_state_dict expects what an optimiser's state_dict returns.")
    if missing := [key for key in optimizer._setting_names if key not in defaults]:
        raise ValueError(f"The state has no {', '.join(missing)}, so it is not from {name}.")
    groups, saved = optimizer.param_groups, defaults["param_groups"]
    if len(saved) != len(groups):
        raise ValueError(f"The state has {len(saved)} groups, but {name} has {len(groups)}.")

    loaded = [_copied(_own_entries(group)) for group in saved]
    gradients = _copied(state.get("gradients")) or [None] * len(groups)
    for group, new, grads in zip(groups, loaded, gradients, strict=True):
        for key in optimizer._state_keys:
            check_per_parameter(group["params"], key, new.get(key))
        if grads is not None:
            check_per_parameter(group["params"], "grads", grads)
            new["grads"] = grads
    settings = {key: _copied(value) for key, value in defaults.items() if key != "param_groups"}

    for key, value in settings.items():
        setattr(optimizer, key, value)
    for group, new in zip(groups, loaded, strict=True):
        new["params"] = group["params"]
        group.clear()
        group.update(new)
    optimizer._passes_gathered = int(any("grads" in group for group in groups))


def _own_entries(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "grads")}


def _copied(tree: Any) -> Any:
    """A snapshot that later steps do not change."""
    return tree_map(_copied_leaf, tree)


def _copied_leaf(item: Any) -> Any:
    """Arrays become stopped Vars of the same dtype."""
    if isinstance(item, np.ndarray | np.generic):
        return Var(item, item.dtype.name).stop_grad() if item.ndim else item.item()
    return detach(item).stop_grad() if isinstance(item, Var) else item
