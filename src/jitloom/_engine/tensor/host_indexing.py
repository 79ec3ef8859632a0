"""Subscripts and masks that NumPy applies at once, to elements that are on the host.

A loop that filters its data has new sizes in each round. Recorded, each would need a call and a
plan, and a mask would take two flushes: one to count and one to select.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import BOOL
from jitloom._engine.ops import elementwise
from jitloom._engine.ops.indexing import Key
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import from_numpy
from jitloom._engine.tensor.base import TensorT, apply
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.numpy_views import numpy_take
from jitloom._engine.tensor.tape import STOPPED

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
    if CONTEXT.grad_enabled and not x._grad_node().stopped:
        return None
    with LOCK:
        indices = index._read() if is_borrowed else index._on_host()
        if indices is None or indices.dtype.kind != "i" or (array := x._on_host()) is None:
            return None
        found = numpy_take(array, key, indices, math.inf if is_borrowed else LARGEST_RESULT)
    if found is None:
        return None
    return kind._of(from_numpy(found, storage.stored.type.dtype, PLACEMENT.device), STOPPED)


@intrinsic
def nonzero_on_host(kind: type[TensorT], x: TensorT) -> NDArray[np.int64] | None:
    """Compute `x`, and give the coordinates of its elements that are not zero: a row per axis.

    Gives None in a capture or on a GPU, where kernels count them and then find them.
    """
    if CAPTURES or PLACEMENT.device.pool is not HOST_POOL:
        return None
    if x._storage.stored.type.dtype is not BOOL:
        x = apply(kind, elementwise.cast, (x,), (("dtype", BOOL),))
    coordinates: NDArray[np.int64] = x._read(_coordinates)
    return coordinates


def _coordinates(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Several times as quick as `mask.nonzero()` is for more than one axis."""
    (rest,) = mask.ravel().nonzero()
    if mask.ndim == 1:
        return rest[None]
    coordinates = np.empty((mask.ndim, len(rest)), np.int64)
    for axis in range(mask.ndim - 1):
        step = math.prod(mask.shape[axis + 1 :])
        rest -= np.floor_divide(rest, step, out=coordinates[axis]) * step
    coordinates[-1] = rest
    return coordinates
