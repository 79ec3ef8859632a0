"""Functions of several ops round a 16-bit result once, as a single op does."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, TypeVar

from jitloom._engine.ir.dtypes import promote
from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch._dtypes import REAL
from jitloom.torch._tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _is_16_bit(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_floating_point and x.itemsize == 2


def rounded_once(function: F) -> F:
    """Widens the 16-bit tensors among the arguments. Under autocast, its policy decides instead."""

    @wraps(function)
    def widening(*args: Any, **keywords: Any) -> Any:
        given = [x for x in (*args, *keywords.values()) if isinstance(x, Tensor)]
        if not any(map(_is_16_bit, given)) or CONTEXT.autocast is not None:
            return function(*args, **keywords)
        result = function(*map(_widened, args), **{k: _widened(x) for k, x in keywords.items()})
        dtype = reduce(promote, [x._stored.type.dtype for x in given])
        return result if dtype is dtype.working else result.to(REAL[dtype])

    return widening  # type: ignore[return-value]


def _widened(x: Any) -> Any:
    return x.float() if _is_16_bit(x) else x
