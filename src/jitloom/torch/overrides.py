"""`__torch_function__` for libraries: modes, and functions of their own that can be taken over."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from jitloom._engine.purity import pure
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops import dispatch
from jitloom.torch._ops.dispatch import Function, Keywords
from jitloom.torch._ops.dispatch import handle_torch_function as handle_torch_function
from jitloom.torch._tensor import subclasses
from jitloom.torch._tensor.tensor import Tensor

_NAMESPACES = "", ".nn.functional", ".nn.init", ".linalg", ".fft", ".special", ".autograd"


class TorchFunctionMode:
    """Within its block, each call of this thread goes to `__torch_function__` first."""

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> Any:
        raise NotImplementedError("A TorchFunctionMode must define __torch_function__.")

    def __enter__(self) -> Self:
        dispatch.push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        dispatch.pop_mode()


class BaseTorchFunctionMode(TorchFunctionMode):
    """Passes every call on."""

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


_IN_PLACE_UPDATES = "add_", "mul_", "lerp_", "addcmul_", "addcdiv_"


@pure
def _is_intercepted(tensors: list[Any]) -> bool:
    """Whether a mode or a subclass has code of its own that a fused update would bypass."""
    kinds = {type(each) for each in tensors} - dispatch.PLAIN
    modes = dispatch.STATE.modes if dispatch.is_mode_enabled() else ()
    if not kinds and not modes:
        return False
    handling = [] if dispatch.STATE.disabled else [*filter(dispatch.overrides, kinds)]
    return any(
        next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
        not in (Tensor, BaseTorchFunctionMode)
        for kind in (*handling, *map(type, modes))
    ) or any(getattr(k, op) is not getattr(Tensor, op) for k in kinds for op in _IN_PLACE_UPDATES)


def has_torch_function_variadic(*args: Any) -> bool:
    """Whether a function of these arguments should call `handle_torch_function`."""
    return dispatch.is_overridden(args)


has_torch_function_unary = has_torch_function_variadic


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    return has_torch_function_variadic(*relevant_args)


def wrap_torch_function(dispatcher: Callable[..., Iterable[Any]]) -> Callable[[Function], Function]:
    """Decorates a function, for which `dispatcher` picks the arguments that may take it over."""

    def decorate(plain: Function) -> Function:
        @functools.wraps(plain)
        def public(*args: Any, **kwargs: Any) -> Any:
            relevant = tuple(dispatcher(*args, **kwargs))
            if has_torch_function(relevant):
                return handle_torch_function(public, relevant, *args, **kwargs)
            return plain(*args, **kwargs)

        return public

    return decorate


def is_tensor_like(inp: Any) -> bool:
    return hasattr(type(inp), "__torch_function__")


def get_default_nowrap_functions() -> set[Function]:
    return set(subclasses.NOWRAP)


def resolve_name(f: Any) -> str | None:
    """Such as "torch.add" or "torch.Tensor.shape.__get__"; None for what is not the library's."""
    name, owner = getattr(f, "__name__", ""), getattr(f, "__self__", None)
    if isinstance(owner, property):
        found = [key for key, member in vars(Tensor).items() if member is owner]
        return f"torch.Tensor.{found[0]}.{name}" if found else None
    if name in vars(Tensor) and vars(Tensor)[name] is f:
        return f"torch.Tensor.{name}"
    for path in _NAMESPACES:
        if getattr(importlib.import_module(f"jitloom.torch{path}"), name, None) is f:
            return f"torch{path}.{name}"
    return None


def is_tensor_method_or_property(func: Any) -> bool:
    return (resolve_name(func) or "").startswith("torch.Tensor.")


publish_module(globals(), "handle_torch_function")
