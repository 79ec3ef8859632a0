"""Cutting batches on the host, without a flush.

`stack([data[i : i + length] for i in starts])` is how programs cut them. As recorded ops, each of
those numbers would cost a flush, and each count of parts a plan. Copying elements and adding
integers round nothing, so doing this much at once changes no result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, Key
from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch._aliasing import base_of, borrowing, host_view
from jitloom.torch._tensor import Tensor

ONE_INTEGER = ArrayType((), INT64)
_FEWEST_PARTS = 4
_MOST_ELEMENTS = 1 << 20


def _number(x: Any) -> int | None:
    if type(x) is int:
        return x
    found = host_view(x) if isinstance(x, Tensor) and x._stored.type is ONE_INTEGER else None
    return None if found is None else int(found)


def fold_integers(function: Callable[[int, int], int], left: Any, right: Any) -> Tensor | None:
    """`function` of two integers, if both are on the host and the result does not overflow."""
    a, b = _number(left), _number(right)
    if a is None or b is None or (result := function(a, b)).bit_length() > 63:
        return None
    return borrowing(Tensor, np.array(result, np.int64), INT64)


def gather_rows(x: Tensor, key: Key, lookups: Sequence[Tensor]) -> Tensor | None:
    """`x[positions]` of borrowed memory, such as a data set, without a snapshot of all of it."""
    if base_of(x)._storage.array is None or len(lookups) > 1 or CAPTURES:
        return None
    takes_rows = key[0] is LOOKUP and all(entry is WHOLE for entry in key[1:])
    if not takes_rows or x.requires_grad or (array := host_view(x)) is None:
        return None
    try:
        return Tensor._from_numpy(array[lookups[0]._read()], x._stored.type.dtype)
    except IndexError:  # the recorded op explains what is wrong
        return None


def join_on_host(join: Callable[..., Any], parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """NumPy's `join` of many small parts, if all are on the host and have one dtype."""
    if len(parts) < _FEWEST_PARTS:
        return None
    dtype, arrays, count = parts[0]._stored.type.dtype, [], 0
    for part in parts:
        array = None if CONTEXT.grad_enabled and part.requires_grad else host_view(part)
        if array is None or part._stored.type.dtype is not dtype:
            return None
        if (count := count + array.size) > _MOST_ELEMENTS:
            return None
        arrays.append(array)
    try:
        return Tensor._from_numpy(join(arrays, axis), dtype)
    except ValueError:  # the recorded op explains what is wrong
        return None
