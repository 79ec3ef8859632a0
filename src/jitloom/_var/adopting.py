"""Vars whose dtype is taken from elsewhere: another Var, an array, or the flags."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.purity import pure
from jitloom._engine.tensor.storage import borrow
from jitloom._var.creation import array, empty
from jitloom._var.flags import PREFER_16_BITS, flags
from jitloom._var.recording import VarLike, as_var

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def new(x: Var, *args: Any) -> Var:
    """A Var in the dtype of `x`: `empty` for extents, and otherwise an `array` of the data."""
    if len(args) == 1 and not isinstance(args[0], Integral):
        return array(args[0], x.dtype)
    return empty(args or (0,), x.dtype)


@pure
def automatic_float() -> str:
    return flags.amp_dtype if flags.amp_reg & PREFER_16_BITS else "float32"


def float_auto(x: VarLike) -> Var:
    """Cast to `flags.amp_dtype` if mixed precision is on, and otherwise to float32."""
    return as_var(x).cast(automatic_float())


def reuse_np_array(obj: NDArray[Any]) -> Var:
    """A Var that shares the memory of `obj`, and has its dtype, until it is assigned."""
    if not isinstance(obj, np.ndarray) or not obj.dtype.isnative:
        raise TypeError(f"reuse_np_array takes an ndarray in native byte order, not {obj!r}.")
    shared = np.atleast_1d(np.asarray(obj))
    result = empty(shared.shape, shared.dtype)
    borrow(result._storage, shared, writes_through=False)
    return result
