"""Finding elements. Where the data decides the result's shape, the input is computed at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.maths import elementwise, joining, searching
from jitloom._var.dtypes import DTypeLike, engine_dtype
from jitloom._var.recording import VarLike, as_var, record, record_all

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

__all__ = ["nonzero", "where"]


def coordinates_of(x: Var, dtype: DTypeLike = "int32") -> tuple[Var, ...]:
    """For each axis, the coordinates of the elements that are not zero."""
    count = record(searching.count_nonzero, x).item()
    return record_all(searching.nonzero, x, count=count, dtype=engine_dtype(dtype))


def where(cond: VarLike, x: Any = None, y: Any = None, *, dtype: DTypeLike | None = None) -> Any:
    """`x` where `cond` is not zero, else `y`.

    Without `x` and `y`, a list with the coordinates of those elements on each axis.
    """
    if y is None and isinstance(x, str | type | np.dtype) and dtype is None:
        x, dtype = None, x
    if x is None and y is None:
        return list(coordinates_of(as_var(cond), dtype or "int32"))
    if x is None or y is None or dtype is not None:
        raise TypeError("where takes a condition with either both x and y, or a dtype.")
    return record(elementwise.where, as_var(cond), x, y)


def nonzero(x: VarLike) -> Var:
    """The coordinates of the elements that are not zero, one row for each."""
    return record(joining.stack, *coordinates_of(as_var(x)), axis=1)
