"""`Module`, the base of every layer and model, and loading its state dict: all of it, or none."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.layers.hooks import Hook
from jitloom._engine.layers.state_dicts import KeyReport, Slot, compare_keys, qualified
from jitloom._engine.purity import impure, pure
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.state import declare_state
from jitloom._jittor import files
from jitloom._jittor.arguments import DTypeLike, check_type
from jitloom._jittor.creation import array
from jitloom._jittor.flags import automatic_float, flags
from jitloom._jittor.mpi import broadcast_parameters
from jitloom._jittor.nn.hooks import HookHandle, Hooks
from jitloom._jittor.var import Var

Visitor = Callable[[list["Module"], Any, "Module", int], Any]


class _Members:
    """A module's own members of one kind, by name. An attribute of the same name hides them."""

    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        self._is_wanted = is_wanted

    def __get__(self, module: Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        return {name: each for name, each in module._members() if self._is_wanted(each)}


class Module:
    """Define `execute`; calling the module runs it. `super().__init__()` is optional.

    Children are the attributes that are modules. Parameters are the attributes that are Vars and
    whose names do not start with an underscore, running statistics included.
    """

    is_train = True
    # Programs use underscored names of their own, so these are mangled.
    __hooks: Hooks | None = None
    __buffers: frozenset[str] = frozenset()
    __unsaved: frozenset[str] = frozenset()
    __stopped_by_eval: frozenset[str] = frozenset()

    def __init__(self, *args: Any, **kw: Any) -> None:
        pass

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        is_outermost = not COLLECTOR.is_deferred
        try:
            if is_outermost:
                COLLECTOR.defer()
            if self.__hooks is None:
                return self.execute(*args, **keywords)
            return self.__hooks.run(self, args, keywords)
        finally:
            if is_outermost:
                COLLECTOR.resume()

    def execute(self, *args: Any, **keywords: Any) -> Any:
        """What calling the module computes. Subclasses define it."""
        advice = " Rename its forward to execute." if hasattr(self, "forward") else ""
        raise NotImplementedError(f"{type(self).__name__} does not define execute.{advice}")

    # The tree

    def _members(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())

    _modules = _Members(lambda each: isinstance(each, Module))
    _parameters = _buffers = _Members(lambda each: isinstance(each, Var))

    def _get_name(self) -> str:
        return type(self).__name__

    def __own_vars(self) -> list[tuple[str, Var]]:
        return [(name, v) for name, v in self._members() if isinstance(v, Var) and name[:1] != "_"]

    def add_module(self, name: str, module: Callable[..., Any] | None) -> Any:
        """Make `module` a child of this name."""
        if isinstance(module, type) or not (module is None or callable(module)):
            raise TypeError(f"add_module takes a module, but got {module!r}.")
        setattr(self, name, module)
        return self

    def register_buffer(self, key: str, value: Var | None, persistent: bool = True) -> Var | None:
        """Hold a Var that is not trained. Unless `persistent`, state dicts leave it out."""
        check_type("register_buffer", value, Var | None, "a Var")
        setattr(self, key, None if value is None else value.stop_grad())
        if value is not None:
            declare_state(value)
        self.__buffers |= {key}
        self.__unsaved = self.__unsaved - {key} if persistent else self.__unsaved | {key}
        return value

    def named_children(self) -> list[tuple[str, Module]]:
        """The attributes that are modules, with their names."""
        return [(name, each) for name, each in self._members() if isinstance(each, Module)]

    def children(self) -> list[Module]:
        """The attributes that are modules."""
        return [child for _, child in self.named_children()]

    def __walk(self, *, every_path: bool) -> Iterator[tuple[str, Module]]:
        """Parents first. A shared module comes once, or once for each path that has no cycle."""
        seen: set[int] = set()
        stack: list[tuple[str, Module, tuple[int, ...]]] = [("", self, ())]
        while stack:
            path, module, above = stack.pop()
            if id(module) not in (above if every_path else seen):
                seen.add(id(module))
                yield path, module
                below, above = reversed(module.named_children()), (*above, id(module))
                stack += [(qualified(path, name), child, above) for name, child in below]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and all below it; each once, parents first."""
        return list(self.__walk(every_path=False))

    def modules(self) -> list[Module]:
        """This module and all below it; each once, parents first."""
        return [module for _, module in self.named_modules()]

    def apply(self, func: Callable[[Module], Any]) -> Self:
        """Call `func` on each of `modules()`."""
        for module in self.modules():
            func(module)
        return self

    def dfs(
        self,
        parents: list[Module],
        k: Any,
        callback: Visitor,
        callback_leave: Visitor | None = None,
        recurse: bool = True,
    ) -> None:
        """Visit the tree, passing `(parents, name, module, number of children)`.

        A `callback` that returns False skips what is below that module.
        """
        children = self.named_children()
        if callback(parents, k, self, len(children)) is False:
            return
        for name, child in children if recurse else ():
            if not any(child is above for above in (*parents, self)):
                child.dfs([*parents, self], name, callback, callback_leave)
        if callback_leave is not None:
            callback_leave(parents, k, self, len(children))

    def __named_vars(
        self, recurse: bool, wanted: Callable[[Module, str], bool]
    ) -> list[tuple[str, Var]]:
        found: dict[int, tuple[str, Var]] = {}
        for path, module in self.named_modules() if recurse else [("", self)]:
            for name, member in module.__own_vars():
                if wanted(module, name):
                    found.setdefault(id(member), (qualified(path, name), member))
        return list(found.values())

    def named_parameters(self, recurse: bool = True) -> list[tuple[str, Var]]:
        """Each parameter once, with its dotted path."""
        return self.__named_vars(recurse, lambda module, name: True)

    def parameters(self, recurse: bool = True) -> list[Var]:
        """Each parameter once. Its dotted path becomes its `name()`."""
        return [parameter.name(path) for path, parameter in self.named_parameters(recurse)]

    def named_buffers(self, recurse: bool = False) -> list[tuple[str, Var]]:
        """The Vars of `register_buffer`, with their dotted paths."""
        return self.__named_vars(recurse, lambda module, name: name in module.__buffers)

    # Modes and dtypes

    def is_training(self) -> bool:
        """Whether it is in training mode."""
        return self.is_train

    @property
    def training(self) -> bool:
        """Whether it is in training mode. Setting this changes no child."""
        return self.is_train

    @training.setter
    def training(self, mode: bool) -> None:
        self.is_train = mode

    def train(self, mode: bool = True) -> Self:
        """Enter training mode, and restart the gradients that `eval` stopped."""
        if not mode:
            return self.eval()
        for module in self.modules():
            module.is_train = True
            for name, parameter in module.__own_vars():
                if name in module.__stopped_by_eval and parameter.is_stop_grad():
                    parameter.start_grad()
            module.__stopped_by_eval = frozenset()
        return self

    def eval(self) -> Self:
        """Leave training mode, and stop the gradient of every parameter."""
        trainable: list[Var] = []
        for module in self.modules():
            module.is_train = False
            own = {name: v for name, v in module.__own_vars() if not v.is_stop_grad()}
            module.__stopped_by_eval |= frozenset(own)
            trainable += own.values()
        for parameter in trainable:  # last, so that each owner of a tied Var has noted it
            declare_state(parameter.stop_grad())
        return self

    def _trained(self) -> list[Var]:
        """The parameters that have a gradient, or will have one again after `train`."""
        return [
            parameter
            for module in self.modules()
            for name, parameter in module.__own_vars()
            if name in module.__stopped_by_eval or not parameter.is_stop_grad()
        ]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the parameters, whatever the mode. Buffers stay stopped.

        As in Jittor, a frozen module runs under `no_grad`, so no gradient reaches its inputs.
        """
        if not requires_grad:
            self.__own_hooks().is_frozen = True
        for module in self.modules():
            if requires_grad and module.__hooks is not None:
                module.__hooks.is_frozen = False
            module.__stopped_by_eval = frozenset()
            for name, parameter in module.__own_vars():
                parameter.requires_grad = requires_grad and name not in module.__buffers
        return self

    def __cast(self, dtype: DTypeLike) -> Self:
        for _, parameter in self.named_parameters():
            if parameter.dtype.is_float() and parameter.dtype != dtype:
                parameter._assign(parameter.cast(dtype), keep_grad_fn=False)
        return self

    def float16(self) -> Self:
        """Cast the float parameters to float16, in place."""
        return self.__cast("float16")

    def bfloat16(self) -> Self:
        """Cast the float parameters to bfloat16, in place."""
        return self.__cast("bfloat16")

    def float32(self) -> Self:
        """Cast the float parameters to float32, in place."""
        return self.__cast("float32")

    def float64(self) -> Self:
        """Cast the float parameters to float64, in place."""
        return self.__cast("float64")

    def float_auto(self) -> Self:
        """Cast the float parameters as `jitloom.float_auto` does."""
        return self.__cast(automatic_float())

    half, float, double = float16, float32, float64

    def cuda(self, device: int | None = None) -> Self:
        """Set `flags.use_cuda`, which holds for all modules: a Var has no device of its own."""
        if device is not None:
            flags.device_id = device
        flags.use_cuda = 1
        return self

    def mpi_param_broadcast(self, root: int = 0) -> None:
        """Give every rank the parameters and buffers of rank `root`."""
        broadcast_parameters([each for _, each in self.named_parameters()], root)

    # Hooks

    def __own_hooks(self) -> Hooks:
        if self.__hooks is None:
            self.__hooks = Hooks()
        return self.__hooks

    def register_pre_forward_hook(self, func: Hook) -> HookHandle:
        """Call `func(module, args)` first; a result other than None replaces the arguments.

        Both kinds of hook get the keywords as a last argument, in calls that have any.
        """
        return HookHandle(self.__own_hooks().before, func)

    def register_forward_hook(self, func: Hook) -> HookHandle:
        """Call `func(module, args, output)` last; a result other than None replaces the output."""
        return HookHandle(self.__own_hooks().after, func)

    def remove_pre_forward_hook(self) -> None:
        """Remove all that `register_pre_forward_hook` has added."""
        self.__own_hooks().before.clear()

    def remove_forward_hook(self) -> None:
        """Remove all that `register_forward_hook` has added."""
        self.__own_hooks().after.clear()

    def register_input_backward_hook(self, func: Hook) -> HookHandle:
        """Call `func(grads)` on the gradients of the positional arguments; it may replace them."""
        return HookHandle(self.__own_hooks().backward.on_inputs, func)

    def register_output_backward_hook(self, func: Hook) -> HookHandle:
        """Call `func(grads)` on the gradients of the results; it may replace them."""
        return HookHandle(self.__own_hooks().backward.on_outputs, func)

    def register_backward_hook(self, func: Hook) -> HookHandle:
        """Call `func(module, input_grads, output_grads)`; it may replace the first."""
        return HookHandle(self.__own_hooks().backward.on_both, func)

    def remove_input_backward_hook(self) -> None:
        """Remove all that `register_input_backward_hook` has added."""
        self.__own_hooks().backward.on_inputs.clear()

    def remove_output_backward_hook(self) -> None:
        """Remove all that `register_output_backward_hook` has added."""
        self.__own_hooks().backward.on_outputs.clear()

    def remove_backward_hook(self) -> None:
        """Remove the backward hooks of all three kinds."""
        self.remove_input_backward_hook()
        self.remove_output_backward_hook()
        self.__own_hooks().backward.on_both.clear()

    # State

    def state_dict(self, to: str | None = None, recurse: bool = True) -> dict[str, Any]:
        """The Vars by dotted name, a tied one once. `to` "numpy" or "torch" gives copies."""
        if to not in (None, "numpy", "torch"):
            raise ValueError(f"state_dict got to={to!r}; use None, 'numpy' or 'torch'.")
        state = dict(self.__named_vars(recurse, lambda module, name: name not in module.__unsaved))
        if to is None:
            return state
        return {name: v.numpy() if to == "numpy" else _as_torch(v) for name, v in state.items()}

    def __targets(self) -> list[tuple[Slot, Var]]:
        """Each Var with all of its names. Those that `state_dict` leaves out are optional."""
        saved = {id(v) for v in Module.state_dict(self).values()}
        found: dict[int, tuple[list[str], Var]] = {}
        for path, module in self.__walk(every_path=True):
            for name, member in module._members():
                if isinstance(member, Var):
                    found.setdefault(id(member), ([], member))[0].append(qualified(path, name))
        return [(Slot(names, tuple(v.shape), id(v) in saved), v) for names, v in found.values()]

    def load_parameters(self, params: Mapping[str, Any], strict: bool | None = None) -> KeyReport:
        """Copy in Vars, arrays or torch tensors by name. The parameters keep their dtypes.

        Missing and unexpected keys give one warning, or an error if no key matches at all.
        `strict=True` makes any of them an error, and `strict=False` accepts them. A wrong shape
        is always an error. After an error the module is unchanged.
        """
        return self.__load(params, strict)

    load_state_dict = load_parameters

    def save(self, path: Any) -> None:
        """Write `state_dict()`, in the format that the extension names."""
        files.save(self.state_dict(), path)

    def load(self, path: Any, strict: bool | None = None, **options: Any) -> KeyReport:
        """`load_parameters` of what `jt.load(path, **options)` reads."""
        return self.__load(files.load(path, **options), strict)

    def __load(self, state: Any, strict: bool | None) -> KeyReport:
        who, targets = type(self).__name__, self.__targets()
        if callable(getattr(type(state), "state_dict", None)):  # a module, live or from a file
            state = state.state_dict()
        if not isinstance(state, Mapping):
            kind = type(state).__name__
            raise TypeError(f"{who} loads a dict of names and arrays, but got {kind}.")
        known = {name for slot, _ in targets for name in slot.names}
        given = {
            str(key): _as_numeric(value)
            for key, value in state.items()
            if key in known or str(key).rpartition(".")[2] != _BATCH_COUNTER
        }
        shapes = {key: None if v is None else tuple(v.shape) or (1,) for key, v in given.items()}
        report = compare_keys([slot for slot, _ in targets], shapes)
        nested = [key for key, value in state.items() if isinstance(value, Mapping)]
        _report_mismatches(who, report, len(given), nested, strict)

        updates = []
        for slot, target in targets:
            keys = [name for name in slot.names if given.get(name) is not None]
            if keys:
                _check_ties_agree(who, {key: given[key] for key in keys})
                updates.append((target, _converted(given[keys[0]], target)))
        for target, source in updates:
            target._assign(source, keep_grad_fn=False)
        return report

    # Printing

    def extra_repr(self) -> str:
        """What printing shows: the constructor's arguments that are kept as plain attributes."""
        code = getattr(type(self).__init__, "__code__", None)
        names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
        kept = {name: vars(self).get(name) for name in names if name != "is_train"}
        return ", ".join(f"{name}={v!r}" for name, v in kept.items() if _is_plain(v))

    def _printed(self, above: tuple[Module, ...]) -> str:
        name = type(self).__name__
        if any(self is module for module in above):
            return f"{name}(...)"
        lines = [
            f"{key}: {_printed(child, (*above, self))}" for key, child in self._printed_children()
        ]
        if not lines:
            return f"{name}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n    ")
        return f"{name}(\n    {body}\n)"

    def _printed_children(self) -> list[tuple[str, Any]]:
        return list(self.named_children())

    def __repr__(self) -> str:
        return self._printed(())


@pure
def make_module(func: Callable[..., Any], exec_n_args: int = 1) -> type[Module]:
    """A module class that passes its constructor's arguments on to `func`, after the inputs.

    As in Jittor, it takes any number of inputs, whatever `exec_n_args` says.
    """

    class Made(Module):
        def __init__(self, *args: Any, **kw: Any) -> None:
            self.args, self.kw = args, kw

        @impure  # or `func` would count as a helper of a pure function
        def execute(self, *inputs: Any, **keywords: Any) -> Any:
            return func(*inputs, *self.args, **{**self.kw, **keywords})

        def extra_repr(self) -> str:
            return ", ".join([*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kw.items())])

    Made.__name__ = Made.__qualname__ = getattr(func, "__name__", type(func).__name__)
    Made.__doc__ = func.__doc__
    return Made


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(item is None or _is_plain(item) for item in value)
    return isinstance(value, int | float | str)


def _printed(member: Any, above: tuple[Module, ...]) -> str:
    if type(member).__repr__ is Module.__repr__:  # type: ignore[comparison-overlap]
        return Module._printed(member, above)
    return str(getattr(member, "__name__", member))


def _as_torch(x: Var) -> Any:
    torch = importlib.import_module("torch")
    if x.dtype == "bfloat16":
        return torch.from_numpy(x.numpy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x.numpy())


_BATCH_COUNTER = "num_batches_tracked"
"""PyTorch's norms save this, and Jittor's have no use for it."""


class StateDictError(JitloomError, ValueError):
    """The keys of a state dict do not fit the module."""


def _report_mismatches(
    who: str, report: KeyReport, count: int, nested: list[Any], strict: bool | None
) -> None:
    if not any(report):
        return
    details = report.describe()
    if nested:
        details += f"\n  The weights may be one level down, under {' or '.join(map(repr, nested))}."
    message = f"{who} cannot load this state dict, and is unchanged:\n{details}"
    if report.misshapen_keys:
        raise ShapeError(message)
    nothing_fits = 0 < count == len(report.unexpected_keys)
    if strict or (strict is None and nothing_fits):
        raise StateDictError(message)
    if strict is None or nothing_fits:
        warnings.warn(f"{who} loads only the keys that match:\n{details}", stacklevel=4)


def _as_numeric(value: Any) -> Any:
    """`value` as a Var or an array of numbers, or None if it is neither."""
    if isinstance(value, Var):
        return value
    if hasattr(value, "detach") and hasattr(value, "element_size"):  # a torch tensor
        value = value.detach().cpu()
        needs_widening = value.is_floating_point() and value.element_size() <= 2  # for NumPy
        return (value.float() if needs_widening else value).numpy()
    try:
        values = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    return values if np.can_cast(values.dtype, np.float64, "same_kind") else None


def _converted(source: Any, target: Var) -> Var:
    if isinstance(source, Var):
        if target.dtype.is_int() and source.dtype.is_int() and source.dtype != target.dtype:
            source = source.numpy()  # so that a value which does not fit is noticed
    elif source.dtype.kind not in "biuf":
        source = source.astype(np.float32)
    return array(source, target.dtype)


def _check_ties_agree(who: str, sources: Mapping[str, Any]) -> None:
    (first_key, first), *others = sources.items()
    for key, other in others:
        if other is not first and not np.array_equal(first, other, equal_nan=True):
            raise StateDictError(
                f"{who} cannot load this state dict, and is unchanged: {first_key} and {key} "
                "are one tied Var, but their values differ."
            )


P = ParamSpec("P")
M = TypeVar("M")


def skip_init(module_cls: Callable[P, M], *args: P.args, **kw: P.kwargs) -> M:
    """Just builds the module: initial values are lazy, so those that are replaced cost nothing."""
    return module_cls(*args, **kw)
