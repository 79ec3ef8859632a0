"""Finding elements. Where the data decides the result's shape, the input is computed at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ops import manipulation, sorting
from jitloom._engine.ops.vision import nms as suppress_overlaps
from jitloom._var.arithmetic import ternary
from jitloom._var.creation import array
from jitloom._var.dtypes import DTypeLike, index_dtype
from jitloom._var.recording import VarLike, as_var, axis_in, record, record_all

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def coordinates_of(x: Var, dtype: DTypeLike = "int32") -> tuple[Var, ...]:
    """For each axis, the coordinates of the elements that are not zero."""
    count = record(sorting.count_nonzero, x).item()
    return record_all(
        sorting.nonzero, x, count=count, dtype=index_dtype("where", dtype, max(x.shape))
    )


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
    return ternary(cond, x, y)


def nonzero(x: VarLike) -> Var:
    """The coordinates of the elements that are not zero, one row for each."""
    return record(manipulation.stack, *coordinates_of(as_var(x)), axis=1)


def searchsorted(sorted: VarLike, values: VarLike, right: bool = False) -> Var:
    """Where each value belongs on the last axis of `sorted`: before equals, or `right` after."""
    return record(
        sorting.searchsorted, as_var(sorted), as_var(values), right=bool(right), dtype=INT32
    )


def isin(
    elements: VarLike, test_elements: VarLike, assume_unique: bool = False, invert: bool = False
) -> Var:
    """Whether each element is among `test_elements`. `assume_unique` is a hint, and not needed."""
    found = record(sorting.isin, as_var(elements), as_var(test_elements))
    return found.logical_not() if invert else found


def unique(
    input: VarLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order.

    If asked for, also where each original went, and how often each result occurs.
    """
    x = as_var(input)
    slices, axis = (x.flatten(), 0) if dim is None else (x, axis_in("unique", x, dim))
    groups, count = record_all(sorting.unique_inverse, slices, axis=axis, dtype=INT32)
    values, sizes = record_all(sorting.unique_values, slices, groups, axis=axis, count=count.item())
    inverse = groups.reshape(x.shape) if dim is None else groups
    extras = [inverse] * bool(return_inverse) + [sizes] * bool(return_counts)
    return (values, *extras) if extras else values


def nms(dets: VarLike, thresh: float) -> Var:
    """Non-maximum suppression of rows `[x1, y1, x2, y2, score]`: the rows kept, best first.

    Corners are pixels that belong to the box, so its width is `x2 - x1 + 1`.
    """
    rows = as_var(dets)
    if rows.ndim != 2 or rows.shape[1] < 5:
        raise ShapeError(f"nms expects rows [x1, y1, x2, y2, score], but got shape {rows.shape}.")
    table = rows.numpy().astype(np.float64)
    kept = suppress_overlaps(table[:, :4] + np.array([0, 0, 1, 1]), table[:, 4], float(thresh))
    return array(kept, "int32")
