"""Subclasses of `Tensor`: making their instances, and keeping the class through operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._engine.layers.trees import sequence_like
from jitloom._engine.tensor.aliasing import retyped
from jitloom.torch._compat.absent import declare_absent
from jitloom.torch._ops.dispatch import (
    Function,
    Keywords,
    disabled_torch_dispatch,
    disabled_torch_function,
    intercept_properties,
    overrides,
)
from jitloom.torch._ops.registry import add_member, method
from jitloom.torch._tensor.tensor import Tensor

NOWRAP = frozenset(vars(Tensor)[name].__get__ for name in ("_base", "grad"))
"""Getters of a stored tensor, which must not be converted to the subclass."""


@method()
def as_subclass(input: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of the whole tensor, of the class `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"as_subclass takes a subclass of Tensor, but got {cls!r}.")
    overrides(cls)  # raises if it defines __torch_dispatch__
    return retyped(Tensor.__getitem__(input, ...), cls)


def in_class_of(x: Tensor, fresh: Tensor) -> Tensor:
    """`fresh`, which replaces `x`, with the subclass and the attributes of `x`."""
    if type(x) is Tensor or not overrides(type(x)):
        return fresh
    result = retyped(fresh, type(x))
    own = x._instance_dict.items()
    result._instance_dict.update({name: each for name, each in own if not hasattr(Tensor, name)})
    return result


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor) and not isinstance(result, cls):
        return result.as_subclass(cls)
    if isinstance(result, tuple | list):
        return sequence_like(result, [_converted(each, cls) for each in result])
    return result


def _torch_function(
    cls: type[Tensor],
    func: Function,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Keywords | None = None,
) -> Any:
    """Call `func` as on plain tensors, and give its results the class `cls`."""
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    result = disabled_torch_function(func, types, args, kwargs)
    return result if func in NOWRAP else _converted(result, cls)


class _HidesInternals:
    """Goes first among the bases where a mixin's `__dict__` would come before the tensor's."""

    __dict__ = vars(Tensor)["__dict__"]


def _init_subclass(cls: Any, /, **keywords: Any) -> None:
    super(Tensor, cls).__init_subclass__(**keywords)
    nearest = next(base for base in cls.__mro__ if "__dict__" in vars(base))
    if not issubclass(nearest, Tensor | _HidesInternals):
        cls.__bases__ = (_HidesInternals, *cls.__bases__)
    if cls.__torch_function__ is not disabled_torch_function:
        intercept_properties()


add_member("__torch_function__", classmethod(_torch_function))
add_member("__torch_dispatch__", staticmethod(disabled_torch_dispatch))
add_member("__init_subclass__", classmethod(_init_subclass))
declare_absent(Tensor, "_make_wrapper_subclass")
