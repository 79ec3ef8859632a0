"""`Module`, the base of every layer and model: its members, state dict, call and conversions."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from jitloom import torch
from jitloom._engine.layers.hooks import Hook, run_hooks
from jitloom._engine.layers.state_dicts import KeyReport, qualified
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.state import declare_state
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.conversion import parse_to
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules._module_hooks import GLOBAL_HOOKS, HookTables, call_with_hooks
from jitloom.torch.nn.parameter import Parameter, is_lazy
from jitloom.torch.utils.hooks import RemovableHandle, add_hook

_TABLES = "_parameters", "_buffers", "_modules"
_EXTRA_STATE_KEY_SUFFIX = "_extra_state"


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def _without_module(hook: Hook, module: object, *arguments: Any) -> Any:
    return hook(*arguments)


register_module_forward_pre_hook = GLOBAL_HOOKS.register_forward_pre_hook
register_module_forward_hook = GLOBAL_HOOKS.register_forward_hook
register_module_full_backward_pre_hook = GLOBAL_HOOKS.register_full_backward_pre_hook
register_module_full_backward_hook = GLOBAL_HOOKS.register_full_backward_hook
register_module_backward_hook = GLOBAL_HOOKS.register_backward_hook

_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def _fresh_attributes() -> dict[str, Any]:
    members: dict[str, Any] = {"_parameters": {}, "_buffers": {}, "_modules": {}}
    hooks: dict[str, Any] = vars(HookTables()) | {name: OrderedDict() for name in _STATE_HOOKS}
    return {"training": True, **members, "_non_persistent_buffers_set": set(), **hooks}


def _undefined_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{type(self).__name__} does not define forward.")


class Module(HookTables):
    """Define `forward`. The parameters and modules that are assigned to it become its members."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    forward: Callable[..., Any] = _undefined_forward
    call_super_init = False
    _version = 1
    _front_end_path = "jitloom.torch._compat.compile:PYTORCH"
    _compiled_call_impl: Callable[..., Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__} passed arguments on to Module.__init__.")
        self.__dict__.update(_fresh_attributes())
        if self.call_super_init:
            super(HookTables, self).__init__(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        if COLLECTOR.is_deferred:
            return self._call_impl(*args, **kwargs)
        try:
            COLLECTOR.defer()
            return self._call_impl(*args, **kwargs)
        finally:
            COLLECTOR.resume()

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        for owner in self, GLOBAL_HOOKS:
            if (
                owner._forward_pre_hooks
                or owner._forward_hooks
                or owner._backward_pre_hooks
                or owner._backward_hooks
            ):
                return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """`torch.compile` in place."""
        self._compiled_call_impl = torch.compile(self._call_impl, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k != "_compiled_call_impl"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_fresh_attributes() | state)

    # Parameters, buffers and submodules

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" in own:
            for table in _TABLES:
                if name in own[table]:
                    return own[table][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if isinstance(value, Parameter):
            self.__forget(name, but="_parameters")
            self.register_parameter(name, value)
        elif name in own.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Module):
            self.__forget(name, but="_modules")
            self._modules[name] = value
        elif name in own.get("_modules", ()):
            self.add_module(name, value)
        elif isinstance(value, Tensor) and hasattr(value, "_is_buffer"):
            self.__forget(name, but="_buffers")
            self.register_buffer(name, value, value._instance_dict["persistent"])
        elif name in own.get("_buffers", ()):
            Module.register_buffer(self, name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if any(name in self.__dict__.get(table, ()) for table in _TABLES):
            self.__forget(name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        members = [name for table in _TABLES for name in self.__dict__[table]]
        return sorted(name for name in {*super().__dir__(), *members} if not name[0].isdigit())

    def __forget(self, name: str, but: str = "") -> None:
        self.__check_initialised(name)
        for table in _TABLES:
            if table != but:
                self.__dict__[table].pop(name, None)
        self.__dict__.pop(name, None)
        self._non_persistent_buffers_set.discard(name)

    def __check_initialised(self, name: str) -> None:
        if "_modules" not in self.__dict__:
            raise AttributeError(
                f"{type(self).__name__} must call super().__init__() before it sets {name!r}."
            )

    def __register(self, table: str, name: str, value: Any, kind: type) -> None:
        self.__check_initialised(name)
        if not isinstance(name, str):
            raise TypeError(f"A module's member needs a string as its name, but got {name!r}.")
        if value is not None and not isinstance(value, kind):
            found = type(value).__name__
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not a {found}.")
        if not name or "." in name:
            raise KeyError(f"A member's name cannot be empty or hold a dot, but got {name!r}.")
        if name not in self.__dict__[table] and hasattr(self, name):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}.")
        self.__dict__[table][name] = value
        if isinstance(value, Tensor):
            declare_state(value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self.__register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. Only a `persistent` buffer is in the state dict."""
        self.__register("_buffers", name, tensor, Tensor)
        if not persistent:
            self._non_persistent_buffers_set.add(name)
        elif name in self._non_persistent_buffers_set:
            self._non_persistent_buffers_set.remove(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self.__register("_modules", name, module, Module)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Any:
        found = self
        for name in target.split(".") if target else ():
            found = getattr(found, name)
            if not isinstance(found, Module):
                raise AttributeError(f"{name!r} in {target!r} is not a Module.")
        return found

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """With `strict`, there must be one to replace."""
        path, _, name = target.rpartition(".")
        if not name or not isinstance(module, Module):
            raise ValueError(f"set_submodule needs a name and a Module, but got {target!r}.")
        owner = self.get_submodule(path)
        if strict or hasattr(owner, name):
            owner.get_submodule(name)
        setattr(owner, name, module)

    def __member(self, target: str, table: str) -> Any:
        path, _, name = target.rpartition(".")
        members = getattr(self.get_submodule(path), table)
        if name not in members:
            raise AttributeError(f"{target!r} is not among the {table[1:]} of the module.")
        return members[name]

    def get_parameter(self, target: str) -> Any:
        return self.__member(target, "_parameters")

    def get_buffer(self, target: str) -> Any:
        return self.__member(target, "_buffers")

    def named_children(self) -> Iterator[tuple[str, Any]]:
        seen = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Any]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and all below it, parents first."""
        seen = set() if memo is None else memo
        stack = [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if module is None or module in seen:
                continue
            if remove_duplicate:
                seen.add(module)
            yield path, module
            if module._modules:
                stem = f"{path}." if path else ""
                stack += [(stem + name, child) for name, child in module._modules.items()][::-1]

    def modules(self, remove_duplicate: bool = True) -> Iterator[Any]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def __tensors(self, table: str, prefix: str, recurse: bool, once: bool) -> Iterator[Any]:
        return self._named_members(lambda x: x.__dict__[table].items(), prefix, recurse, once)

    def _named_members(
        self,
        get_members_fn: Callable[[Any], Any],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[Any]:
        seen, once = set(), remove_duplicate
        for path, module in self.named_modules(None, prefix, once) if recurse else [(prefix, self)]:
            for name, tensor in get_members_fn(module):
                if tensor is not None and id(tensor) not in seen:
                    if once:
                        seen.add(id(tensor))
                    yield qualified(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self.__tensors("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self.__tensors("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # The state dict

    def get_extra_state(self) -> Any:
        """Define this and `set_extra_state` to keep other objects in the state dict."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state.")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state.")

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._load_state_dict_pre_hooks, hook)

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        return add_hook(
            self._load_state_dict_pre_hooks, hook if with_module else partial(_without_module, hook)
        )

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._load_state_dict_post_hooks, hook)

    def __saved(self) -> dict[str, Tensor]:
        members = {**self._parameters, **self._buffers}.items()
        unsaved = self._non_persistent_buffers_set
        return {name: x for name, x in members if x is not None and name not in unsaved}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.__saved().items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if type(self).get_extra_state is not Module.get_extra_state:
            destination[prefix + _EXTRA_STATE_KEY_SUFFIX] = self.get_extra_state()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The parameters and persistent buffers by their paths. They share the module's memory."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        return run_hooks(self._state_dict_hooks.values(), destination, (self,), (prefix, metadata))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own members. A subclass overrides it to read an older layout."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(self, state_dict, prefix, local_metadata, strict, *reports)
        own: dict[str, Any] = self.__saved()
        if type(self).set_extra_state is not Module.set_extra_state:
            own[_EXTRA_STATE_KEY_SUFFIX] = None
        for name, tensor in own.items():
            key = prefix + name
            if key not in state_dict:
                if strict:
                    missing_keys.append(key)
            elif tensor is None:
                self.set_extra_state(state_dict[key])
            elif problem := _shape_mismatch(tensor, state_dict[key]):
                error_msgs.append(f"size mismatch for {key}: {problem}")
            elif local_metadata.get("assign_to_params_buffers"):
                given = state_dict[key]
                if name in self._parameters:
                    given = given if isinstance(given, Parameter) else Parameter(given, False)
                    given.requires_grad_(tensor.requires_grad)
                setattr(self, name, given)
            elif state_dict[key].is_meta and not tensor.is_meta:
                error_msgs.append(f"{key} is a meta tensor, which has no data to copy")
            else:
                if tensor.is_meta and not state_dict[key].is_meta:
                    warnings.warn(
                        f"Copying {key} to a meta tensor is a no-op. Pass assign=True to adopt it.",
                        stacklevel=2,
                    )
                _load_tensor(tensor, state_dict[key])
        for key in state_dict if strict else ():
            name, dot, _ = key.removeprefix(prefix).partition(".")
            is_known = name in self._modules if dot else name in own
            if key.startswith(prefix) and not is_known:
                unexpected_keys.append(key)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy a `state_dict` in, or with `assign` adopt its tensors. `strict` demands its keys."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict takes a dict, but got a {type(state_dict).__name__}.")
        keys, errors = _IncompatibleKeys([], []), list[str]()
        versions = getattr(state_dict, "_metadata", None) or {}

        def load(module: Module, part: dict[str, Any], prefix: str) -> None:
            metadata = dict(versions.get(prefix[:-1], {}), assign_to_params_buffers=assign)
            module._load_from_state_dict(part, prefix, metadata, True, *keys, errors)
            for name, child in module._modules.items():
                if child is not None:
                    path = f"{prefix}{name}."
                    load(child, {k: v for k, v in part.items() if k.startswith(path)}, path)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)

        load(self, dict(state_dict), "")
        mismatch = KeyReport(*keys, {}).describe() if strict else ""
        if mismatch or errors:
            lines = "\n".join(filter(None, [mismatch, *(f"  {error}" for error in errors)]))
            raise RuntimeError(f"The state dict does not fit {type(self).__name__}:\n{lines}")
        return keys

    # Modes and conversions

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, but got {mode!r}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.detach_().zero_()

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters stay the objects that an optimiser holds.

        But as in PyTorch, those that move to or from the meta device are replaced.
        """
        for child in self.children() if recurse else ():
            child._apply(fn)
        with torch.no_grad():
            for name, parameter in self._parameters.items():
                if parameter is None or (converted := fn(parameter)) is parameter:
                    continue
                if converted.is_meta != parameter.is_meta and not is_lazy(parameter):
                    moved = self._parameters[name] = Parameter(converted, parameter.requires_grad)
                    moved.grad = None if parameter.grad is None else fn(parameter.grad)
                    continue
                parameter.data = converted
                if parameter.grad is not None:
                    parameter.grad.data = fn(parameter.grad)
        for name, buffer in self._buffers.items():
            self._buffers[name] = None if buffer is None else fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to`, in place. A dtype applies to the floating tensors only."""
        device, dtype, memory_format = parse_to(*args, **kwargs)
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"Module.to takes a floating dtype, but got {dtype}.")

        def convert(x: Tensor) -> Any:
            wanted = dtype if x.is_floating_point() or x.is_complex() else None
            options = {"memory_format": memory_format} if memory_format and x.ndim in (4, 5) else {}
            return x.to(device=device, dtype=wanted, **options)

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        return self._apply(lambda x: torch.empty_like(x, device=device), recurse)

    def cuda(self, device: Any = None) -> Self:
        return self._apply(lambda x: x.cuda(device))

    def cpu(self) -> Self:
        return self._apply(lambda x: x.cpu())

    def share_memory(self) -> Self:
        return self._apply(lambda x: x.share_memory_())

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._modules.items()]
        return self._framed(children)

    def _framed(self, children: list[str]) -> str:
        lines = self.extra_repr().splitlines() + children
        if not children and len(lines) < 2:
            return f"{self._get_name()}({''.join(lines)})"
        return "\n".join([f"{self._get_name()}(", *lines]).replace("\n", "\n  ") + "\n)"

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings to show when the module is printed."""
        return ""

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda x: x.type(dst_type))

    def __cast_floats(self, dtype: Any) -> Self:
        """Unlike `to`, this leaves complex tensors alone."""
        return self._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def half(self) -> Self:
        return self.__cast_floats(torch.float16)

    def bfloat16(self) -> Self:
        return self.__cast_floats(torch.bfloat16)

    def double(self) -> Self:
        return self.__cast_floats(torch.float64)

    def float(self) -> Self:
        return self.__cast_floats(torch.float32)


def _shape_mismatch(tensor: Tensor, given: Any) -> str:
    if not isinstance(given, Tensor):
        return f"it holds a {type(given).__name__}, not a tensor"
    is_old_scalar = tensor.ndim == 0 and given.shape == (1,)
    if given.shape == tensor.shape or is_old_scalar or is_lazy(tensor):
        return ""
    return f"it has shape {list(given.shape)}, not {list(tensor.shape)}"


def _load_tensor(tensor: Any, given: Tensor) -> None:
    if is_lazy(given):
        return
    if is_lazy(tensor):
        tensor.materialize(given.shape)
    with torch.no_grad():
        tensor.copy_(given if tensor.ndim else given.reshape(()))


__all__ = ["Module", *(name for name in dir() if name.startswith("register_module_"))]
__getattr__ = absent(__name__)
