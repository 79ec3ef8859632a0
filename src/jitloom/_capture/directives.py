"""What a user can tell the converter about a function, a Python module or a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from jitloom._engine.errors import AxisError
from jitloom._engine.tensor.base import TensorBase, TensorT

F = TypeVar("F", bound=Callable[..., Any])

CONSTANT_MARK = "_dynamo_marked_constant"
"""The attribute by which PyTorch and its libraries promise that a function's result is fixed."""


class Converted:
    """The base class of what `to_static` returns. A capture inlines the wrapped function."""

    __wrapped__: Any
    __name__: str

    def _check_arguments(self, args: Sequence[Any], keywords: dict[str, Any]) -> object:
        """Raises if they do not fit the specs that it was given."""
        raise NotImplementedError


@dataclass
class Switches:
    is_enabled: bool = True
    checks: bool = False
    ignored: set[str] = field(default_factory=set)


SWITCHES = Switches()


def enable_to_static(enabled: bool) -> None:
    """While it is off, every converted function is just called."""
    SWITCHES.is_enabled = bool(enabled)


def enable_check(enabled: bool) -> None:
    """While it is on, every converted function runs both ways, as with `check=True`."""
    SWITCHES.checks = bool(enabled)


def not_to_static(function: F) -> F:
    """Always run `function` as Python. Whoever calls it therefore runs lazily too."""
    getattr(function, "__func__", function).__dict__["_is_left_as_python"] = True
    return function


def is_left_as_python(function: Any) -> bool:
    return bool(getattr(function, "__dict__", {}).get("_is_left_as_python"))


def ignore_module(modules: ModuleType | Iterable[ModuleType]) -> None:
    """Trust the functions of these modules of Python to depend on nothing but their arguments.

    They then run once, unconverted, during a capture, which keeps the ops that they record.
    """
    listed = list(modules) if isinstance(modules, Iterable) else [modules]
    for each in listed:
        if not isinstance(each, ModuleType):
            raise TypeError(f"ignore_module takes modules of Python, but got {each!r}.")
    SWITCHES.ignored.update(f"{each.__name__}." for each in listed)


def is_ignored(function: Any) -> bool:
    return f"{getattr(function, '__module__', None)}.".startswith(tuple(SWITCHES.ignored))


def mark_dynamic(x: TensorT, dims: int | Iterable[int]) -> TensorT:
    """Have a capture that reads `x` treat these axes as varying from the start. Returns `x`."""
    if not isinstance(x, TensorBase):
        raise TypeError(f"mark_dynamic takes a tensor, but got a {type(x).__name__}.")
    shape = x._stored.type.shape
    axes = [operator.index(each) for each in (dims if isinstance(dims, Iterable) else [dims])]
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise AxisError(f"mark_dynamic got axes {axes}, but the tensor has shape {list(shape)}.")
    vars(x)["_dynamic_axes"] = dynamic_axes(x) | {axis % len(shape) for axis in axes}
    return x


def dynamic_axes(x: TensorBase) -> frozenset[int]:
    return frozenset(vars(x).get("_dynamic_axes", ()))
