"""Functions that end in `_`: each points its first argument at the result, and returns it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from jitloom._engine.maths import creation as maths
from jitloom._var import arithmetic, creation, indexing, matrices, sampling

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


def fill_(x: Var, value: Any = 0.0) -> Var:
    return x.assign(creation.full_like(x, value))


def zero_(x: Var) -> Var:
    return fill_(x, 0)


def one_(x: Var) -> Var:
    return fill_(x, 1)


def gauss_(x: Var, mean: float = 0.0, std: float = 1.0) -> Var:
    return x.assign(sampling.normal(mean, std, x.shape, x.dtype))


def uniform_(x: Var, low: float = 0, high: float = 1) -> Var:
    if low > high:
        raise ValueError(f"uniform_ needs low <= high, but got {low} and {high}.")
    return x.assign(creation.draw(maths.uniform, x.shape, x.dtype, low, high))


def random_(x: Var) -> Var:
    return uniform_(x)


def initialiser(name: str) -> Callable[..., Var]:
    """The function of that name in `jitloom.init`, which is built on this package."""

    def method(x: Var, *args: Any, **keywords: Any) -> Var:
        result: Var = getattr(importlib.import_module("jitloom.init"), name)(x, *args, **keywords)
        return result

    method.__name__ = method.__qualname__ = name
    return method
