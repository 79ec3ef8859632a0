"""The base of the optimisers: the gradients accumulated for parameter groups, and the step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import GradientError
from jitloom._engine.layers.optimization import Rule
from jitloom._engine.ops import optimizers
from jitloom._engine.ops.optimizers import clip_by_norm, norm_for
from jitloom._engine.purity import impure
from jitloom._engine.runtime.value import LOCK
from jitloom._engine.tensor.records import STOPPED, Tracked
from jitloom._engine.tensor.updates import Updates
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom._jittor.mpi import broadcast_parameters
from jitloom._jittor.var import Var, record_all
from jitloom.distributed._data_parallel import mean_gradients
from jitloom.optim import _groups, _state
from jitloom.optim._groups import Group, Parameters, accepting_parameters


class Optimizer:
    """`params` is a list of Vars, or of groups: dicts with "params" and settings of their own.

    Gradients belong to the optimiser, so two optimisers never disturb each other. A subclass's
    `step` calls `pre_step`, updates each group's "params" from its "grads", and calls `post_step`.

    In a job of several ranks, gradients are averaged. All take rank 0's parameters when they are
    added, after the first step, and then every `param_sync_iter` backward passes.
    """

    _setting_names: ClassVar[tuple[str, ...]] = ("lr",)
    _state_keys: ClassVar[tuple[str, ...]] = ()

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
        self.param_groups.append(_groups.new_group(group, self.param_groups, self._state_keys))
        broadcast_parameters(self.param_groups[-1]["params"])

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
        return _state.state_of(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. One that does not fit raises, and changes nothing."""
        _state.restore(self, state)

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
        found = iter(mean_gradients(Var, loss, params, self.__inputs, retain=retain_graph))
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
                group["grads"] = [*map(_groups.zero_gradient, group["params"])]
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
        # The first time is for a program that draws its weights after making the optimiser.
        if WORLD.is_active and (self.n_step - 1) % max(self.param_sync_iter, 1) < passes:
            broadcast_parameters([each for group in self.param_groups for each in group["params"]])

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
        operands = [_operands(g, rule) for g, rule in zip(self.param_groups, rules, strict=True)]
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


def _accumulated(parameter: Var, before: Var | None, found: Tracked | None) -> Var:
    """A parameter that the loss does not reach gets zeros."""
    if found is not None:
        grad = Var._of(found[0], STOPPED)
        return grad if before is None else before.assign(before + grad)
    if before is not None:
        return before
    is_stopped = parameter._grad_fn.stopped
    return _groups.unused_gradient(parameter) if is_stopped else _groups.zero_gradient(parameter)


def _operands(group: Group, rule: Rule) -> tuple[list[Var], list[Var]]:
    """The state and the gradients of the group's parameters that are not stopped."""
    params = group["params"]
    chosen = [n for n, each in enumerate(params) if not each._grad_fn.stopped]
    for key in ("grads", *rule.keys) if chosen else ():
        _groups.check_per_parameter(params, key, group.get(key))
    state = [group[key][n] for n in chosen for key in ("params", *rule.keys)]
    return state, [group["grads"][n] for n in chosen]
