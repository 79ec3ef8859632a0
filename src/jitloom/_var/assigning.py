"""Functions that end in `_`: each points its first argument at the result, and returns it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from jitloom._var import arithmetic, indexing, matrices

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

__all__ = [
    "abs_", "add_", "clamp_", "erf_", "erfinv_", "index_add_", "index_fill_", "multiply_",
    "scatter_", "sigmoid_", "sqrt_", "triu_",
]  # fmt: skip


def in_place(function: Callable[..., Var]) -> Callable[..., Var]:
    @wraps(function)
    def assigning(x: Var, *args: Any, **keywords: Any) -> Var:
        return x.assign(function(x, *args, **keywords))

    assigning.__name__ = assigning.__qualname__ = f"{function.__name__}_"
    assigning.__doc__ = f"Point `x` at `{function.__name__}(x, ...)`, and return `x`."
    return assigning


abs_, sqrt_, clamp_ = map(in_place, (arithmetic.abs, arithmetic.sqrt, arithmetic.clamp))
erf_, erfinv_, sigmoid_ = map(in_place, (arithmetic.erf, arithmetic.erfinv, arithmetic.sigmoid))
add_, multiply_, triu_ = map(in_place, (arithmetic.add, arithmetic.multiply, matrices.triu))
index_add_, index_fill_ = map(in_place, (indexing.index_add, indexing.index_fill))
scatter_ = in_place(indexing.scatter)


def initialiser(name: str) -> Callable[..., Var]:
    """The function of that name in `jitloom.init`, which is built on this package."""

    def method(x: Var, *args: Any, **keywords: Any) -> Var:
        result: Var = getattr(importlib.import_module("jitloom.init"), name)(x, *args, **keywords)
        return result

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"Refill this Var as `jitloom.init.{name}` does, and return it."
    return method
