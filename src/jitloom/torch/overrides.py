"""What library code asks before it dispatches. jitloom never calls `__torch_function__`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jitloom.torch._absent import absent, lacks, name_only
from jitloom.torch._tensor import Tensor

__all__ = [
    "TorchFunctionMode", "handle_torch_function", "has_torch_function", "has_torch_function_unary",
    "has_torch_function_variadic", "is_tensor_like",
]  # fmt: skip

TorchFunctionMode = name_only("overrides.TorchFunctionMode")


def has_torch_function_variadic(*args: Any) -> bool:
    return any(type(x) is not Tensor and hasattr(type(x), "__torch_function__") for x in args)


has_torch_function_unary = has_torch_function_variadic


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    return has_torch_function_variadic(*relevant_args)


def is_tensor_like(inp: Any) -> bool:
    return isinstance(inp, Tensor) or has_torch_function_variadic(inp)


def handle_torch_function(*args: Any, **kwargs: Any) -> Any:
    raise lacks("dispatch through __torch_function__")


__getattr__ = absent(__name__)
