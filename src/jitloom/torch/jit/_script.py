"""What `script` and `trace` make of modules: the same tensors, a mode of their own, and `save`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple

from jitloom._capture.function import unconverted
from jitloom._capture.serialize import writer
from jitloom._capture.serialize.examples import Signature
from jitloom._capture.serialize.file_format import File
from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.capture import capturing
from jitloom._pickle_paths import stored
from jitloom.torch import jit
from jitloom.torch._compat.compile import PYTORCH
from jitloom.torch._compat.dynamic_shapes import traced_signature
from jitloom.torch.jit._saving import SavedModule, write
from jitloom.torch.jit._saving import ScriptModule as ScriptModule
from jitloom.torch.jit._saving import read as read
from jitloom.torch.nn.modules.module import Module, register_module_forward_pre_hook


class ScriptFunction:
    """A function, with the inputs that it is saved for."""

    __module__ = "jitloom.torch.jit"

    def __init__(self, function: Callable[..., Any], example: _Example) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._example = function, example
        self._modes: dict[Module, bool] = {}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._check_modes()
        return self._function(*args, **keywords)

    def save(self, f: File, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        save(self, f, _extra_files)

    def _note_modes(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """The modules that it calls cannot be swapped for copies, so they must not change."""
        thread = threading.get_ident()

        def note(module: Module, args: Any) -> None:
            if threading.get_ident() == thread:
                self._modes[module] = module.training

        with register_module_forward_pre_hook(note):
            self._function(*args, **keywords)

    def _check_modes(self) -> None:
        for module, mode in self._modes.items():
            if module.training != mode:
                raise JitloomError(
                    f"The function was traced while a {type(module).__name__} that it calls had "
                    f"training={mode}, and cannot follow it into another mode.",
                    hint="Trace it again, or trace the module itself.",
                )


@stored
class _Example(NamedTuple):
    signature: Signature
    is_trace: bool


def _as_args(example: Any) -> Sequence[Any]:
    return example if isinstance(example, tuple | list) else [example]


def scripted(obj: Any, examples: Any) -> Any:
    if isinstance(examples, Mapping):
        examples = examples.get(obj)
    example = _Example(traced_signature(_as_args(examples[0]), {}), False) if examples else None
    if not isinstance(obj, Module) or isinstance(obj, ScriptModule):
        return ScriptFunction(obj, example) if example and not isinstance(obj, Module) else obj
    copy = _saveable(obj, example or vars(obj).get("_example"))
    if vars(copy)["_example"] is None:
        copy.register_forward_pre_hook(_note_example, with_kwargs=True)
    return copy


@stored
def _note_example(module: Module, args: Any, keywords: Any) -> None:
    if not capturing() and vars(module)["_example"] is None:
        vars(module)["_example"] = _Example(traced_signature(args, keywords), False)


def traced(function: Any, inputs: Any, keywords: Mapping[str, Any] | None) -> Any:
    args = () if inputs is None else _as_args(inputs)
    is_given = inputs is not None or keywords is not None
    example = _Example(traced_signature(args, keywords or {}), True) if is_given else None
    if isinstance(function, MethodType) and isinstance(owner := function.__self__, Module):
        if function == owner.forward or example is None:
            copy = traced(owner, inputs, keywords)
            return copy if function == owner.forward else MethodType(function.__func__, copy)
        return ScriptFunction(MethodType(function.__func__, traced(owner, None, None)), example)
    if isinstance(function, Module):
        copy = _saveable(function, example)
        for module in copy.modules():
            vars(module)["train"] = partial(_keep_mode, module)
        return copy
    if example is None:
        return function
    wrapper = ScriptFunction(function, example)
    wrapper._note_modes(args, keywords or {})
    return wrapper


def save(target: Any, f: File, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
    example = getattr(target, "_example", None)
    if isinstance(target, SavedModule):
        return target.save(f, _extra_files)
    if not isinstance(example, _Example):
        name = getattr(target, "__name__", type(target).__name__)
        raise JitloomError(
            f"{name} cannot be saved, because the ranks and dtypes of its inputs are not known.",
            hint="Save what jit.trace gives, or call a scripted module once, or pass "
            "example_inputs to jit.script.",
        )
    if isinstance(target, ScriptFunction):
        target._check_modes()
    function = target._function if isinstance(target, ScriptFunction) else target
    document, arrays = writer.serialized(function, example.signature, PYTORCH)
    document["was_training"] = bool(getattr(target, "training", False))
    if example.is_trace:  # it takes no notice of `train` and `eval`
        document["training"] = []
    return write(f, document, arrays, _extra_files)


def _saveable(module: Module, example: _Example | None) -> Module:
    copy = _copied(module, {})
    vars(copy)["_example"] = example
    if not hasattr(type(copy), "save"):
        vars(copy)["save"] = partial(jit.save, copy)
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
