"""The base of the optimisers: parameter groups, their state, and the wrapper of `step`."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
from typing import Any, TypeAlias

from jitloom._engine.ir.capture import capturing
from jitloom._engine.layers.hooks import Hook
from jitloom._engine.purity import impure
from jitloom._engine.runtime.checks import PENDING_CHECKS
from jitloom._engine.tensor.aliasing import has_aliases
from jitloom._engine.tensor.tape import STOPPED
from jitloom._engine.tensor.updates import Updates
from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.utils.hooks import RemovableHandle, add_hook

__all__ = ["Optimizer", "ParamsT", "StateDict", "required"]

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDict: TypeAlias = dict[str, Any]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()
"""The default of a setting that every group must then give."""


def settings_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """An optimiser's `defaults`, from the `locals()` at the start of its constructor."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


def cannot_intercept(optimizer: Optimizer) -> NotImplementedError:
    return NotImplementedError(
        f"{type(optimizer).__name__} updates its parameters in one fused op, which a tensor "
        "subclass or a TorchFunctionMode cannot override. Use SGD, Adam or AdamW on real "
        "parameters, or call step under torch._C.DisableTorchFunction()."
    )


@impure
class Step(Updates):
    """Can also mirror one tensor's new value into others, so that equal counts share one op."""

    def __init__(self) -> None:
        super().__init__()
        self._mirrored: list[tuple[Tensor, list[Tensor]]] = []

    def mirror(self, source: Tensor, copies: list[Tensor]) -> None:
        self._mirrored.append((source, copies))
        _share_value(source, copies)

    def roll_back(self) -> None:
        super().roll_back()
        for source, copies in self._mirrored:
            _share_value(source, copies)


def _share_value(source: Tensor, copies: list[Tensor]) -> None:
    value = source._storage.value
    for each in copies:
        if has_aliases(each):
            each._rebind(value, STOPPED)
        else:  # no alias needs updating, and `source` gets the value flushed
            each._storage.value = value


def _shallow_copy(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: copy(own) if isinstance(own, dict) else own for key, own in state.items()}


def _wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Run the hooks and flush the step's ops: only once, if it calls its base class's step."""

    @functools.wraps(step)
    def wrapped(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._updates is not None or type(self).step is not wrapped:
            return step(self, *args, **kwargs)
        for hook in vars(self).get("_optimizer_step_pre_hooks", {}).values():
            if (replaced := hook(self, (self, *args), kwargs)) is not None:
                args, kwargs = tuple(replaced[0][1:]), replaced[1]
        self._updates = updates = Step()
        can_fail_a_check = not capturing() and (args or kwargs or PENDING_CHECKS)
        before = _shallow_copy(self.state) if can_fail_a_check else None
        try:
            result = step(self, *args, **kwargs)
            updates.commit()
        except BaseException:
            if before is not None and PENDING_CHECKS:  # what the step added may be unreadable
                self.state.clear()
                self.state.update(before)
            updates.roll_back()
            raise
        finally:
            self._updates = None
        for hook in vars(self).get("_optimizer_step_post_hooks", {}).values():
            hook(self, (self, *args), kwargs)
        return result

    return wrapped


class Optimizer:
    """`params` holds tensors, or groups: dicts with "params" and settings of their own.

    A subclass defines `step`. All the ops that it records are flushed together when it returns.
    """

    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]
    state: defaultdict[Any, Any]
    _updates: Step | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        owner = next(base for base in cls.__mro__ if "step" in vars(base))
        if owner is cls or not issubclass(owner, Optimizer):  # its own step, or a mixin's
            cls.step = _wrap_step(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__} takes a list of tensors, but got one tensor.")
        self.defaults, self.param_groups, self.state = defaults, [], defaultdict(dict)
        given: list[Any] = list(params)
        if not given:
            raise ValueError(f"{type(self).__name__} got an empty parameter list.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict) or isinstance(param_group["params"], set):
            raise TypeError('A group is a dict whose "params" has an order, as a list does.')
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        if params and all(isinstance(each, tuple) for each in params):
            param_group["param_names"], params = map(list, zip(*params, strict=True))
        held = {id(each) for group in self.param_groups for each in group["params"]}
        for each in params:
            if not isinstance(each, Tensor):
                raise TypeError(f"An optimiser updates Tensors, not a {type(each).__name__}.")
            if not (each.is_leaf or each.retains_grad):
                raise ValueError("An optimiser cannot update a tensor that is not a leaf.")
            if id(each) in held:
                raise ValueError("A parameter is in more than one group.")
        if len({id(each) for each in params}) < len(params):
            warnings.warn("A parameter is in a group more than once.", stacklevel=2)
        param_group["params"] = params
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"A group of parameters needs a value for {name!r}.")
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A `closure` computes the loss and its gradients anew."""
        raise NotImplementedError(f"{type(self).__name__} does not define step.")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.detach_().zero_()

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` may return other arguments."""
        return add_hook(self.__hooks("step_pre"), hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return add_hook(self.__hooks("step_post"), hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self.__hooks("state_dict_pre"), hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may return another."""
        return add_hook(self.__hooks("state_dict_post"), hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """`hook(optimizer, state_dict)` gets a shallow copy, and may return another."""
        return add_hook(self.__hooks("load_state_dict_pre"), hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        return add_hook(self.__hooks("load_state_dict_post"), hook, prepend)

    def __hooks(self, moment: str) -> Any:
        return vars(self).setdefault(f"_optimizer_{moment}_hooks", OrderedDict())

    def __run_hooks(self, moment: str, *state: Any) -> Any:
        for hook in vars(self).get(f"_optimizer_{moment}_hooks", {}).values():
            if (replaced := hook(self, *state)) is not None and state:
                state = (replaced,)
        return state[0] if state else None

    def state_dict(self) -> StateDict:
        """The groups and the state, with each parameter's number in its place."""
        self.__run_hooks("state_dict_pre")
        numbers: dict[int, int] = {}
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            | {"params": [numbers.setdefault(id(each), len(numbers)) for each in group["params"]]}
            for group in self.param_groups
        ]
        state = {numbers[id(k)] if isinstance(k, Tensor) else k: v for k, v in self.state.items()}
        return dict(self.__run_hooks("state_dict_post", {"state": state, "param_groups": groups}))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state_dict = self.__run_hooks("load_state_dict_pre", dict(state_dict))
        groups = deepcopy(state_dict["param_groups"])
        sizes = [[len(each["params"]) for each in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"The state has groups of {sizes[0]} parameters, not of {sizes[1]}.")
        by_number: dict[int, Tensor] = {}
        for saved, own in zip(groups, self.param_groups, strict=True):
            by_number |= dict(zip(saved["params"], own["params"], strict=True))
            saved["params"] = own["params"]
            if "param_names" in own:
                saved.setdefault("param_names", own["param_names"])
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, entry in state_dict["state"].items():
            state[by_number.get(key, key)] = _cast_state(entry, by_number.get(key))
        self.__setstate__({"state": state, "param_groups": groups})
        self.__run_hooks("load_state_dict_post")

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        blocks = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {name}: {group[name]}\n" for name in sorted(group) if name != "params")
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(blocks)})"


def _cast_state(entry: Any, parameter: Tensor | None) -> Any:
    """State in its parameter's dtype, which shares what needs no cast. A count keeps its own."""
    if isinstance(entry, Tensor) and parameter is not None:
        return entry.to(parameter if parameter.is_floating_point() else parameter.device)
    if isinstance(entry, dict):
        return {k: _cast_state(v, None if k == "step" else parameter) for k, v in entry.items()}
    if isinstance(entry, list | tuple):
        return type(entry)(_cast_state(each, parameter) for each in entry)
    return entry


__getattr__ = absent(__name__)
