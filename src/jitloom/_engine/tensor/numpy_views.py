"""Views and subscripts in NumPy, for elements that are on the host already.

Moving elements rounds nothing, so the result is the same as a kernel's, and it takes no plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import NDArray

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.ops import indexing, manipulation, shapes
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, Key
from jitloom._engine.runtime.value import Value

ViewOp: TypeAlias = tuple[Composite[..., Any], Attributes]

_SELECTIONS = indexing.select, shapes.at_least_1d(indexing.select)


def numpy_view(array: NDArray[Any], ops: Sequence[ViewOp]) -> NDArray[Any] | None:
    """The same view of a NumPy array, or None if NumPy cannot give it without a copy."""
    for op, attributes in ops:
        setting: Any = attributes[0][1] if attributes else None
        if op is indexing.select:
            array = array[_subscripts(setting)]
        elif op is shapes.permute:
            array = array.transpose(setting)
        elif op is shapes.reshape:
            before, array = array, array.reshape(setting)
            if array.size and not np.may_share_memory(before, array):
                return None
        elif op is shapes.expand:
            kept = [n != 1 for n in array.shape]
            strides = [0] * (len(setting) - array.ndim) + [*map(mul, array.strides, kept)]
            array = as_strided(array, setting, strides)
        elif op is manipulation.diagonal:
            found = array.diagonal(setting, *attributes[1][1])
            found.flags.writeable = array.flags.writeable
            array = found
        elif op is shapes.sliding_windows:
            size, step = attributes[1][1], attributes[2][1]
            windows = sliding_window_view(array, size, setting, writeable=array.flags.writeable)
            array = windows[(*[slice(None)] * setting, slice(None, None, step))]
        elif op is shapes.strided:
            strides = [step * array.strides[0] for step in attributes[1][1]]
            array = as_strided(array[attributes[2][1] :], setting, strides)
        else:
            return None
    return array


def numpy_take(
    array: NDArray[Any], key: Key, indices: NDArray[Any], limit: float
) -> NDArray[Any] | None:
    """`select` for a key with one `LOOKUP`. None for a bad index, or for over `limit` elements."""
    subscripts, axis = _around_lookup(key)
    whole = array[subscripts]  # first, since NumPy would count the key's ints as lookups
    if not whole.size or indices.size * whole.size > limit * whole.shape[axis]:
        return None
    try:
        if whole.flags.c_contiguous:  # quicker, but it would copy all of any other array
            return whole.take(indices, axis)  # type: ignore[no-any-return]
        return whole[(*[slice(None)] * axis, indices)]  # type: ignore[no-any-return]
    except IndexError:
        return None


@lru_cache(maxsize=1024)
def _around_lookup(key: Key) -> tuple[tuple[Any, ...], int]:
    """The key's other subscripts, and the axis of their result that the lookup is for."""
    return _subscripts(key), sum(type(entry) is not int for entry in key[: key.index(LOOKUP)])


def selection_source(value: Value) -> tuple[Value, list[Key]]:
    """The value that a pending one only selects from, and the keys, last first."""
    keys = []
    while type(call := value.call) is Call and call.op in _SELECTIONS and len(call.operands) == 1:
        keys.append(call.attributes[0][1])
        value = value.args[0]
    return value, keys


def numpy_selection(array: NDArray[Any], keys: Sequence[Key]) -> NDArray[Any]:
    """For what `selection_source` gives. Where a front end has no 0-d arrays, this still may."""
    for key in reversed(keys):
        array = np.atleast_1d(array) if array.ndim < len(key) - key.count(None) else array
        array = array[_subscripts(key)]
    return array


@lru_cache(maxsize=4096)
def _subscripts(key: Key) -> tuple[Any, ...]:
    return *map(_subscript, key), ...


def _subscript(entry: Any) -> Any:
    if type(entry) is tuple:
        start, count, step = entry
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step)
    return slice(None) if entry is WHOLE or entry is LOOKUP else entry
