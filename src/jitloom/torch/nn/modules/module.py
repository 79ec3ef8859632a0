"""`Module`, the base of every layer and model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from jitloom import torch
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.conversion import parse_to
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.modules._hooks import GLOBAL_HOOKS, HookTables, call_with_hooks
from jitloom.torch.nn.modules._state import (  # noqa: F401 - libraries look for them here
    _EXTRA_STATE_KEY_SUFFIX,
    Stateful,
    _IncompatibleKeys,
)
from jitloom.torch.nn.parameter import Parameter, is_lazy

__all__ = [
    "Module",
    "register_module_backward_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_module_full_backward_hook",
    "register_module_full_backward_pre_hook",
]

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


class Module(Stateful, HookTables):
    """Define `forward`. The parameters and modules that are assigned to it become its members."""

    training: bool
    forward: Callable[..., Any] = _undefined_forward
    call_super_init = False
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


__getattr__ = absent(__name__)
