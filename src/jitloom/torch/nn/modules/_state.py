"""A module's state dict, with PyTorch's keys and its points of extension."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from jitloom import torch
from jitloom._engine.layers.hooks import Hook, run_hooks
from jitloom._engine.state_keys import KeyReport
from jitloom.torch._hook_tables import RemovableHandle, add_hook
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.modules._members import Members
from jitloom.torch.nn.parameter import Parameter, is_lazy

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


class Stateful(Members):
    _version = 1
    _state_dict_pre_hooks: dict[int, Any]
    _state_dict_hooks: dict[int, Any]
    _load_state_dict_pre_hooks: dict[int, Any]
    _load_state_dict_post_hooks: dict[int, Any]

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
        if type(self).get_extra_state is not Stateful.get_extra_state:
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
        if type(self).set_extra_state is not Stateful.set_extra_state:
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

        def load(module: Stateful, part: dict[str, Any], prefix: str) -> None:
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
