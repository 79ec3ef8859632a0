"""Reading positions and token streams without a flush.

`data[i : i + length] for i in starts` is how batches are cut. As recorded ops, each of those
numbers would cost a flush, and each new offset a plan's binding. Integers have no gradient and no
rounding, so doing this much at once on the host changes nothing else.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from numpy.typing import NDArray

from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.maths.elementwise import BINARY
from jitloom._engine.runtime.value import Value

_ARITHMETIC: dict[Any, Any] = {
    BINARY["add"]: operator.add,
    BINARY["sub"]: operator.sub,
    BINARY["mul"]: operator.mul,
}
_MAX_DEPTH = 4


def at_hand(value: Value) -> NDArray[Any] | None:
    """The elements of a computed vector or number of integers in the host's memory, uncopied."""
    type = value.type
    if value.call is not None or len(type.shape) > 1 or not type.dtype.is_integer or CAPTURES:
        return None
    if value.device.name not in ("cpu", "reference") or not hasattr(value, "memory"):
        return None
    return value.device.read(value.memory, type.dtype, math.prod(type.shape)).reshape(type.shape)


def worked_out(value: Value, depth: int = _MAX_DEPTH) -> int | None:
    """The number that a 0-d value of int64 will be, if a little arithmetic tells."""
    if value.type.dtype is not INT64 or value.type.shape or CAPTURES:
        return None
    if value.type.weak:
        return int(value.memory)
    if value.call is None:
        elements = at_hand(value)
        return None if elements is None else int(elements)
    function = _ARITHMETIC.get(getattr(value.call, "op", None))
    if function is None or not depth:
        return None
    operands = [worked_out(arg, depth - 1) for arg in value.args]
    result: int | None = None if None in operands else function(*operands)
    return result if result is not None and result.bit_length() < 64 else None
