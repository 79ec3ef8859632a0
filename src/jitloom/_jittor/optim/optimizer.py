"""The base of the optimisers: parameter groups, accumulated gradients, the step and the state dict.

The state dict has Jittor's layout, so that its files load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, ClassVar, ParamSpec, Self, TypeAlias

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.world import WORLD, RankInfo
from jitloom._engine.errors import DistributedError, GradientError, ShapeError
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.layers.optimization import Rule, loss_scale
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.ops import optimizers
from jitloom._engine.ops.optimizers import clip_by_norm, norm_for
from jitloom._engine.purity import impure
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import STOPPED, Tracked
from jitloom._engine.tensor.updates import Updates
from jitloom._jittor.arguments import check_type
from jitloom._jittor.creation import zeros
from jitloom._jittor.execution import sync
from jitloom._jittor.functions import detach
from jitloom._jittor.mpi import broadcast_from_owners, broadcast_parameters
from jitloom._jittor.optim.loss_scaling import needs_scaling, scaled_gradients
from jitloom._jittor.var import Var, record_all
from jitloom.distributed._data_parallel import mean_gradients
from jitloom.distributed._zero import assign_owners

Parameters: TypeAlias = Iterable[Var] | Iterable[Mapping[str, Any]]
Group: TypeAlias = dict[str, Any]
P = ParamSpec("P")


def accepting_parameters(constructor: Callable[P, None]) -> Callable[P, None]:
    """Jittor 1.1 calls the first argument `parameters`."""

    @wraps(constructor)
    def construct(*args: P.args, **keywords: P.kwargs) -> None:
        if "parameters" in keywords and "params" not in keywords:
            keywords["params"] = keywords.pop("parameters")
        constructor(*args, **keywords)

    return construct


class Optimizer:
    """`params` is a list of Vars, or of groups: dicts with "params" and settings of their own.

    Gradients belong to the optimiser, so two optimisers never disturb each other. A subclass's
    `step` calls `pre_step`, updates each group's "params" from its "grads", and calls `post_step`.

    In a job of several ranks, gradients are averaged. All take rank 0's parameters when they are
    added, after the first step, and then every `param_sync_iter` backward passes.
    """

    _setting_names: ClassVar[tuple[str, ...]] = ("lr",)
    _state_keys: ClassVar[tuple[str, ...]] = ()
    loss_scale: dict[str, Any] | None = None
    """Once mixed precision has taken a gradient through float16: the "scale" and its rule."""
    __place: RankInfo | None = None
    """The rank whose share of the state it holds, if that is sharded."""
    __owners: list[list[int]]

    @accepting_parameters
    def __init__(self, params: Parameters, lr: float, param_sync_iter: int = 10000) -> None:
        if not hasattr(lr, "__float__"):
            raise TypeError(f"{type(self).__name__} needs a number as lr, but got {lr!r}.")
        self.lr = lr
        self.param_sync_iter = param_sync_iter
        self.n_step = 0
        """The number of backward passes so far."""
        self.param_groups: list[Group] = []
        self._passes_gathered = 0
        """How many of those passes the gradients hold."""
        self.__inputs: list[Var] = []
        self.__updates: Updates | None = None
        given: Any = params if isinstance(params, Var | set | frozenset) else list(params)
        if isinstance(given, list) and not given:
            raise ValueError(f"{type(self).__name__} got no parameters.")
        is_grouped = isinstance(given, list) and isinstance(given[0], Mapping)
        for group in given if is_grouped else [{"params": given}]:
            # A subclass's own method may need attributes that it has yet to set.
            Optimizer.add_param_group(self, group)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        self.param_groups.append(_new_group(group, self.param_groups, self._state_keys))
        _take_from_first_rank(self.param_groups[-1]["params"])
        if self.__place is not None:
            self.shard_state()

    def shard_state(self) -> Self:
        """Keep each parameter's state on one rank only, which updates it for all.

        The groups then hold None for the rest. All ranks must call `state_dict` together, and it
        gives the whole state, which loads on any number of ranks, sharded or not.
        """
        if not self._state_keys or type(self).step.__module__.partition(".")[0] != "jitloom":
            raise TypeError(
                f"Only a built-in step can be sharded, and {type(self).__name__} has its own."
            )
        if WORLD.is_active:
            self.__place = self.__place or WORLD.place_in(())
            self.__owners = assign_owners([g["params"] for g in self.param_groups], WORLD.size)
            for group, owners in zip(self.param_groups, self.__checked_owners(), strict=True):
                for key in self._state_keys:
                    pairs = zip(group[key], owners, strict=True)
                    group[key] = [x if owner == WORLD.rank else None for x, owner in pairs]
        return self

    def __checked_owners(self) -> list[list[int]]:
        if not WORLD.is_active or self.__place != WORLD.place_in(()):
            raise DistributedError(
                "This optimiser has only one rank's share of the state, and needs the other ranks.",
                hint="Use it outside single_process_scope, and save its state_dict, not itself.",
            )
        return self.__owners

    def __whole_groups(self) -> list[Group]:
        groups = [*map(_own_entries, self.param_groups)]
        if self.__place is not None:
            for whole, group, owners in zip(
                groups, self.param_groups, self.__checked_owners(), strict=True
            ):
                for key in self._state_keys:
                    pairs = zip(group["params"], group[key], strict=True)
                    whole[key] = [
                        _new_state(x) if own is None else _copied(own) for x, own in pairs
                    ]
                    broadcast_from_owners(whole[key], owners, "optimiser state")
            Updates().commit()  # so that a rank which does not save it holds up no other
        return groups

    def set_input_into_param_group(self, inputs: Var | Iterable[Any]) -> None:
        """Also differentiate as far as `inputs`, so that the backward hooks on the way run."""
        listed = [inputs] if isinstance(inputs, Var) else inputs
        self.__inputs = [each for each in listed if isinstance(each, Var)]

    @property
    def defaults(self) -> dict[str, Any]:
        """The public attributes, which hold the settings of the groups that lack their own."""
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of all but the parameters, as dicts, lists, numbers and Vars."""
        groups = self.param_groups
        state = {"defaults": {**self.defaults, "param_groups": self.__whole_groups()}}
        # Jittor leaves stale gradients in its groups, so those not yet applied get their own key.
        due = {"gradients": [g.get("grads") for g in groups]} if self._passes_gathered else {}
        return dict(_copied(state | due))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. One that does not fit raises, and changes nothing."""
        name = type(self).__name__
        defaults = state.get("defaults") if isinstance(state, Mapping) else None
        if not isinstance(defaults, Mapping) or "param_groups" not in defaults:
            raise ValueError(
                f"{name}.load_state_dict expects what an optimiser's state_dict returns."
            )
        if missing := [key for key in self._setting_names if key not in defaults]:
            raise ValueError(f"The state has no {', '.join(missing)}, so it is not from {name}.")
        groups, saved = self.param_groups, defaults["param_groups"]
        if len(saved) != len(groups):
            raise ValueError(f"The state has {len(saved)} groups, but {name} has {len(groups)}.")

        loaded = [_copied(_own_entries(group)) for group in saved]
        gradients = _copied(state.get("gradients")) or [None] * len(groups)
        for group, new, grads in zip(groups, loaded, gradients, strict=True):
            for key in self._state_keys:
                _check_per_parameter(group["params"], key, new.get(key))
            if grads is not None:
                _check_per_parameter(group["params"], "grads", grads)
                new["grads"] = grads
        settings = _copied({k: v for k, v in defaults.items() if k != "param_groups"})

        for key, value in settings.items():
            setattr(self, key, value)
        for group, new in zip(groups, loaded, strict=True):
            new["params"] = group["params"]
            group.clear()
            group.update(new)
        self._passes_gathered = int(any("grads" in group for group in groups))
        if self.__place is not None:
            self.shard_state()

    def zero_grad(self) -> None:
        """Forget the gradients that `backward` has accumulated."""
        self._passes_gathered, self.__updates = 0, None
        for group in self.param_groups:
            group.pop("grads", None)

    def backward(self, loss: Var, retain_graph: bool = False) -> None:
        """Add the gradients of `loss.sum()` to those accumulated for the next `step`."""
        if not isinstance(loss, Var):
            raise TypeError(f"An optimiser needs its loss as a Var, not a {type(loss).__name__}.")
        if loss.is_stop_grad() and loss.dtype.is_float():
            raise GradientError(
                "The loss is stopped, so it has no gradient.",
                hint="Was it computed under no_grad, or from stopped Vars only?",
            )
        with LOCK:
            self.__accumulate(loss, retain_graph)
            self.n_step += 1
            self._passes_gathered += 1
        if self._passes_gathered > 1:
            try:
                LIVE_TENSORS.flush_all()
            except BaseException:
                self.n_step -= self._passes_gathered
                self.zero_grad()
                raise

    def __accumulate(self, loss: Var, retain_graph: bool) -> None:
        params = [parameter for group in self.param_groups for parameter in group["params"]]
        if needs_scaling(loss):
            self.loss_scale = self.loss_scale or loss_scale()
            differentiate: Any = partial(scaled_gradients, self.loss_scale)
        else:
            differentiate = partial(mean_gradients, Var)
        found = iter(differentiate(loss, params, self.__inputs, retain=retain_graph))
        for group in self.param_groups:
            absent = [None] * len(group["params"])
            earlier = (self._passes_gathered and group.get("grads")) or absent
            group["grads"] = [
                _accumulated(parameter, before, next(found))
                for parameter, before in zip(group["params"], earlier, strict=True)
            ]

    def find_grad(self, v: Var) -> Var:
        """The gradient accumulated for `v`. What is assigned to it is what `step` uses."""
        for group in self.param_groups:
            for number, parameter in enumerate(group["params"]):
                if parameter is not v:
                    continue
                if "grads" not in group:
                    raise GradientError(
                        "The optimiser holds no gradients: step and zero_grad clear them.",
                        hint="Read them between optimizer.backward(loss) and optimizer.step().",
                    )
                grad: Var = group["grads"][number]
                return grad
        raise GradientError("This Var is not among the optimiser's parameters.")

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2) -> Var | None:
        """Scale the accumulated gradients so that their joint norm is at most `max_norm`.

        Returns the norm that they had, or None if there are none.
        """
        limit, power = float(max_norm), float(norm_type)
        if not (limit >= 0 and power > 0):
            raise ValueError(
                f"clip_grad_norm needs max_norm >= 0 and norm_type > 0, not {limit} and {power}."
            )
        grads = [
            grad
            for group in self.param_groups
            for parameter, grad in zip(group["params"], group.get("grads", ()), strict=False)
            if not parameter._grad_fn.stopped
        ]
        if not grads:
            return None
        total, *clipped = record_all(clip_by_norm, limit, power, *grads, norm=norm_for(power))
        for grad, new in zip(grads, clipped, strict=True):
            grad._rebind(new._stored, STOPPED)
        return total

    def pre_step(self, loss: Var | None, retain_graph: bool = False) -> None:
        """Take the gradients of `loss`, if given, and see that each group has its "grads"."""
        if loss is not None:
            self.backward(loss, retain_graph)
        elif not self._passes_gathered:
            if not any("grads" in group for group in self.param_groups):
                raise GradientError(
                    "step has no gradients.", hint="Give it a loss, or call backward."
                )
            self.n_step += 1  # the program has written the gradients itself
            self._passes_gathered = 1
        for group in self.param_groups:
            if "grads" not in group:
                group["grads"] = [*map(_zero_gradient, group["params"])]
        self.__updates = Updates()  # which can undo whatever a subclass writes from here on

    def post_step(self) -> None:
        """Clear the gradients, make the parameters leaves again, and compute their new values."""
        updates, passes = self.__updates, self._passes_gathered
        self.zero_grad()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter._grad_fn.step is not None:
                    parameter._start_gradient()
        try:
            (updates or Updates()).commit()
        except BaseException:
            self.n_step -= passes
            raise
        if self.__place is not None:
            self.__share_updates()
        # The first time is for a program that draws its weights after making the optimiser.
        if WORLD.is_active and (self.n_step - 1) % max(self.param_sync_iter, 1) < passes:
            _take_from_first_rank([each for group in self.param_groups for each in group["params"]])

    def __share_updates(self) -> None:
        params = [each for group in self.param_groups for each in group["params"]]
        owners = [owner for each in self.__owners for owner in each]
        trained = [n for n, each in enumerate(params) if not each._grad_fn.stopped]
        broadcast_from_owners(
            [params[n] for n in trained], [owners[n] for n in trained], "parameters"
        )
        Updates().commit()

    def step(self, loss: Var | None = None, retain_graph: bool = False) -> None:
        """Take the gradients of `loss`, if given; update the parameters; clear the gradients.

        If the computation raises, as it does for a bad label, no parameter changes.
        """
        self.pre_step(loss, retain_graph)
        self.__record()
        self.post_step()

    def __record(self) -> None:
        """Every group is checked before the first is changed."""
        rules = [self._fused_rule(group) for group in self.param_groups]
        owners = [None] * len(rules) if self.__place is None else self.__checked_owners()
        operands = [*map(_operands, self.param_groups, rules, owners)]
        updates = self.__updates = self.__updates or Updates()
        for rule, (state, grads) in zip(rules, operands, strict=True):
            if grads:
                rule.apply(updates, state, grads)

    def _settings_in_order(self, group: Group) -> list[Any]:
        return [group.get(name, getattr(self, name)) for name in self._setting_names]

    def _fused_rule(self, group: Group) -> Rule:
        settings = group.get("lr", self.lr), None, 0.0, None
        return Rule(optimizers.sgd, (), settings, (("nesterov", False),))


@impure
def opt_grad(v: Var, opt: Optimizer) -> Var:
    """The gradient that `opt.backward` has accumulated for `v`."""
    return opt.find_grad(v)


def _take_from_first_rank(params: list[Var]) -> None:
    """At once, or the next step would have a graph, and so a plan, of its own."""
    if WORLD.is_active:
        broadcast_parameters(params)
        sync(params)


def _accumulated(parameter: Var, before: Var | None, found: Tracked | None) -> Var:
    """A parameter that the loss does not reach gets zeros."""
    if found is not None:
        grad = Var._of(found[0], STOPPED)
        return grad if before is None else before.assign(before + grad)
    if before is not None:
        return before
    if parameter._grad_fn.stopped:  # cached zeros, which cost no recording at each step
        return Var._of(_zeros(parameter._stored.type), STOPPED)
    return _zero_gradient(parameter)


def _operands(group: Group, rule: Rule, owners: list[int] | None) -> tuple[list[Var], list[Var]]:
    """The state and the gradients of the group's parameters that this rank updates."""
    params = group["params"]
    chosen = [n for n, each in enumerate(params) if not each._grad_fn.stopped]
    if owners is not None:
        own = [n for n in chosen if owners[n] == WORLD.rank]
        keys = "params", "grads", *rule.keys
        return _operands({key: [group[key][n] for n in own] for key in keys}, rule, None)
    for key in ("grads", *rule.keys) if chosen else ():
        _check_per_parameter(params, key, group.get(key))
    state = [group[key][n] for n in chosen for key in ("params", *rule.keys)]
    return state, [group["grads"][n] for n in chosen]


def _new_group(given: Mapping[str, Any], others: Sequence[Group], keys: Sequence[str]) -> Group:
    """A checked copy of `given`, with zeros for each parameter under each of `keys`."""
    if not isinstance(given, Mapping) or "params" not in given:
        raise TypeError('A parameter group must be a dict with the key "params".')
    if isinstance(given["params"], set | frozenset):
        raise TypeError("An optimiser needs its parameters in a fixed order, but got a set.")
    params = [given["params"]] if isinstance(given["params"], Var) else list(given["params"])
    for parameter in params:
        check_type("An optimiser", parameter, Var, "Vars")
    known = {id(each) for other in others for each in other["params"]}
    if any(id(parameter) in known for parameter in params):
        raise ValueError("A parameter appears in more than one of the optimiser's groups.")
    distinct = list({id(parameter): parameter for parameter in params}.values())
    return {**given, "params": distinct, **{key: [*map(_new_state, distinct)] for key in keys}}


def _new_state(parameter: Var) -> Var:
    """State is never kept in 16 bits, where small averages would vanish."""
    return zeros(parameter.shape, parameter._stored.type.dtype.working.name).stop_grad()


def _zero_gradient(parameter: Var) -> Var:
    return zeros(parameter.shape, parameter.dtype).stop_grad()


@lru_cache(maxsize=256)
def _zeros(type: ArrayType) -> Value:
    return zeros(type.shape, type.dtype.name)._stored


def _check_per_parameter(params: Sequence[Var], key: str, entries: Any) -> None:
    """Programs write to a group's lists, and a stray shape would broadcast into the parameter."""
    if entries is None or len(entries) != len(params):
        found = "none" if entries is None else len(entries)
        raise ValueError(f'A group of {len(params)} parameters has {found} under "{key}".')
    for number, (parameter, entry) in enumerate(zip(params, entries, strict=True)):
        if not isinstance(entry, Var):
            raise TypeError(f'Entry {number} of "{key}" is a {type(entry).__name__}, not a Var.')
        if entry._storage.stored.type.extents != parameter._storage.stored.type.extents:
            raise ShapeError(
                f'Entry {number} of "{key}" has shape {entry.shape}, '
                f"but its parameter has {parameter.shape}."
            )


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
