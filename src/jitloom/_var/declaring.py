"""Decorators that give an element-wise function its body.

The `def` holds the signature and the docstring, where editors can read them, and a call still
goes straight to the engine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jitloom._engine.ir.composite import Composite
from jitloom._engine.tensor.handle import TensorBase, apply
from jitloom._var import tensor
from jitloom._var.creation import check_fits
from jitloom._var.recording import VarLike, as_var

F = TypeVar("F", bound=Callable[..., Any])

_NEED_NO_CHECK = (TensorBase, float)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NOT_IN_THE_DTYPE = ("divide", "atan2", "logical_and", "logical_or", "logical_xor")


def unary_op(op: Composite[..., Any], **attributes: Any) -> Callable[[F], F]:
    fixed = tuple(attributes.items())

    def define(declared: F) -> F:
        def body(x: VarLike) -> Any:
            return apply(tensor.Var, op, (x if isinstance(x, TensorBase) else as_var(x),), fixed)

        return _in_place_of(declared, body)

    return define


def binary_op(op: Composite[..., Any], *, swap: bool = False) -> Callable[[F], F]:
    def define(declared: F) -> F:
        name = declared.__name__.lstrip("_")

        def body(x: VarLike, y: VarLike) -> Any:
            if not isinstance(x, TensorBase):
                y, x = with_number(name, y, x) if isinstance(y, TensorBase) else (y, as_var(x))
            elif not isinstance(y, _NEED_NO_CHECK) and not (type(y) is int and 0 <= y < 128):
                x, y = with_number(name, x, y)
            return apply(tensor.Var, op, (y, x) if swap else (x, y))

        return _in_place_of(declared, body)

    return define


def _in_place_of(declared: F, body: Any) -> F:
    """Not by `functools.wraps`, whose `__wrapped__` would lead to a function with no body."""
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        setattr(body, name, getattr(declared, name))
    function: F = body
    return function


def with_number(who: str, x: Any, other: Any) -> tuple[Any, Any]:
    """An integer that `x` cannot hold raises, unless the result need not hold it either."""
    dtype = x._stored.type.dtype
    if isinstance(other, TensorBase) or not (
        dtype.is_integer and isinstance(other, int | np.integer)
    ):
        return x, other
    number = other if isinstance(other, bool) else int(other)
    if who in _COMPARISONS and not dtype.limits[0] <= number <= dtype.limits[1]:
        return x.cast("float64" if dtype.itemsize == 8 else "int64"), number
    if who not in _NOT_IN_THE_DTYPE:
        check_fits(who, number, number, dtype)
    return x, number
