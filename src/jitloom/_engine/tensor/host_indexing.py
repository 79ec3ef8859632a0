"""Subscripts, masks and tests of range that NumPy applies at once, to elements on the host.

A loop that filters its data has new sizes in each round. Recorded, each would need a call and a
plan, and a mask would take two flushes: one to count and one to select.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import BOOL, INT64, DType
from jitloom._engine.ops import elementwise
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, Key, select
from jitloom._engine.ops.shapes import reshape
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.checks import extremes_of
from jitloom._engine.runtime.value import from_numpy, is_on_host
from jitloom._engine.tensor.base import TensorBase, TensorT, apply
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.numpy_views import numpy_take
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED
from jitloom._engine.tensor.view_ops import NEGATION

LARGEST_RESULT = 1 << 14
"""In elements. A larger one is better left to a kernel, which fuses with what follows."""


@intrinsic
def take_on_host(
    kind: type[TensorT], x: TensorT, key: Key, lookups: Sequence[TensorT]
) -> TensorT | None:
    """`x[key]`, if it needs no gradient, and is small or else of borrowed memory, as a data set's.

    Gives None where the op has to be recorded, which also explains a bad index.
    """
    storage = x._storage.base or x._storage
    if storage.stored.call is not None or len(lookups) != 1 or CAPTURES:
        return None
    index, is_borrowed = lookups[0], storage.backing is not None and storage.array is not None
    if not is_borrowed and (index._storage.stored.call or PLACEMENT.device.pool is not HOST_POOL):
        return None
    if _is_tracked(x):
        return None
    with LOCK:
        indices = index._read() if is_borrowed else index._on_host()
        if indices is None or indices.dtype.kind != "i" or (array := x._on_host()) is None:
            return None
        found = numpy_take(array, key, indices, math.inf if is_borrowed else LARGEST_RESULT)
    return None if found is None else _constant(kind, found, storage.stored.type.dtype)


@intrinsic
def masked_on_host(kind: type[TensorT], x: TensorT, mask: TensorT) -> TensorT | None:
    """`x[mask]`, with one position for all the axes of the mask, which this computes.

    Gives None in a capture or on a GPU, and for a mask that does not fit.
    """
    if CAPTURES or PLACEMENT.device.pool is not HOST_POOL:
        return None
    type, covered = x._storage.stored.type, mask._storage.stored.type.shape
    if not covered or covered != type.shape[: len(covered)]:
        return None
    positions = mask._read(_positions)
    shape = math.prod(covered), *type.shape[len(covered) :]
    if not _is_tracked(x):
        with LOCK:
            if (array := x._on_host()) is not None and array.flags.c_contiguous:
                return _constant(kind, array.reshape(shape).take(positions, 0), type.dtype)
    rows = x if len(covered) == 1 else apply(kind, reshape, (x,), (("shape", shape),))
    operands, key = (rows, kind._from_numpy(positions, INT64)), (LOOKUP, *[WHOLE] * len(shape[1:]))
    return apply(kind, select, operands, (("key", key),))  # type: ignore[no-any-return]


@intrinsic
def nonzero_on_host(kind: type[TensorT], x: TensorT) -> NDArray[np.int64] | None:
    """Compute `x`, and give the coordinates of its elements that are not zero: a row per axis.

    Gives None in a capture or on a GPU, where kernels count them and then find them. So it does for
    a large `x` of several axes, which is better flattened, so that a kernel divides the positions.
    """
    type = x._storage.stored.type
    if CAPTURES or PLACEMENT.device.pool is not HOST_POOL:
        return None
    if len(type.shape) > 1 and math.prod(type.shape) > 4 * LARGEST_RESULT:
        return None
    if type.dtype is not BOOL:
        x = apply(kind, elementwise.cast, (x,), (("dtype", BOOL),))
    coordinates: NDArray[np.int64] = x._read(_coordinates)
    return coordinates


@intrinsic
def bounds_on_host(tensors: Sequence[TensorBase]) -> list[tuple[Any, ...]]:
    """Compute them in one flush, and give for each two numbers that its elements lie between.

    Both are NaN if an element is. They are left out where the host does not have the elements.
    """
    if CAPTURES or PLACEMENT.device.pool is not HOST_POOL:
        return [()] * len(tensors)
    with LOCK:
        values = [_covering(x._storage).value for x in tensors]
        if pending := [value for value in values if value.call is not None]:
            compute(pending)
        return [extremes_of(value) if is_on_host(value) else () for value in values]


def _covering(storage: Storage) -> Storage:
    """For a view that repeats or only moves elements, its base."""
    base: Any = storage.base
    is_covered = base is not None and base.stored.type.size <= storage.stored.type.size
    return base if is_covered and NEGATION not in storage.view_ops else storage


def _is_tracked(x: TensorBase) -> bool:
    return CONTEXT.grad_enabled and not x._grad_node().stopped


def _constant(kind: type[TensorT], array: NDArray[Any], dtype: DType) -> TensorT:
    return kind._of(from_numpy(array, dtype, PLACEMENT.device), STOPPED)


def _positions(mask: NDArray[Any]) -> NDArray[np.int64]:
    return mask.ravel().nonzero()[0]


def _coordinates(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Several times as quick as `mask.nonzero()` is for more than one axis."""
    rest = _positions(mask)
    if mask.ndim == 1:
        return rest[None]
    coordinates = np.empty((mask.ndim, len(rest)), np.int64)
    for axis in range(mask.ndim - 1):
        step = math.prod(mask.shape[axis + 1 :])
        rest -= np.floor_divide(rest, step, out=coordinates[axis]) * step
    coordinates[-1] = rest
    return coordinates
