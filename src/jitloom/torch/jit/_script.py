"""What `script` and `trace` make of modules: the same tensors, under a mode of their own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

from jitloom._capture.function import unconverted
from jitloom._engine.errors import JitloomError
from jitloom.torch.nn.modules.module import Module, register_module_forward_pre_hook


class ScriptModule(Module):
    """The base class of modules that were written for TorchScript."""

    __module__ = "jitloom.torch.jit"


def scripted(obj: Any) -> Any:
    is_plain_module = isinstance(obj, Module) and not isinstance(obj, ScriptModule)
    return _copied(obj, {}) if is_plain_module else obj


def traced(function: Any, example: Any) -> Any:
    if isinstance(function, MethodType) and isinstance(function.__self__, Module):
        return MethodType(function.__func__, traced(function.__self__, example))
    if not isinstance(function, Module):
        return function if example is None else _guard_modes(function, example)
    copy = _copied(function, {})
    for module in copy.modules():
        vars(module)["train"] = partial(_keep_mode, module)
    return copy


def _copied(module: Module, copies: dict[int, Module]) -> Module:
    """The tree of modules, without copying a tensor."""
    if id(module) not in copies:
        copies[id(module)] = copy = object.__new__(type(unconverted(module)))
        for name, value in Module.__getstate__(module).items():
            is_table = name.startswith("_") and isinstance(value, dict | set)
            vars(copy)[name] = value.copy() if is_table else value
        for name, child in module._modules.items():
            copy._modules[name] = None if child is None else _copied(child, copies)
    return copies[id(module)]


def _keep_mode(module: Module, mode: bool = True) -> Module:
    return module


def _guard_modes(function: Callable[..., Any], example: Any) -> Callable[..., Any]:
    """The modules that a function calls cannot be swapped for copies, so they must not change."""
    modes: dict[Module, bool] = {}
    thread = threading.get_ident()

    def note(module: Module, args: Any) -> None:
        if threading.get_ident() == thread:
            modes[module] = module.training

    with register_module_forward_pre_hook(note):
        function(*(example if isinstance(example, tuple | list) else [example]))

    @wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        for module, mode in modes.items():
            if module.training != mode:
                raise JitloomError(
                    f"The function was traced while a {type(module).__name__} that it calls had "
                    f"training={mode}, and cannot follow it into another mode.",
                    hint="Trace it again, or trace the module itself.",
                )
        return function(*args, **keywords)

    return checked if modes else function
