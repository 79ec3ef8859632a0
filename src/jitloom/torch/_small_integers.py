"""Reading positions and token streams without a flush.

`data[i : i + length] for i in starts` is how batches are cut. As recorded ops, each of those
numbers would cost a flush, and each new offset a plan's binding. Integers have no gradient and no
rounding, so doing this much at once on the host changes nothing else.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.maths.elementwise import BINARY
from jitloom._engine.maths.indexing import select
from jitloom._engine.runtime.value import Value
from jitloom.torch._steps import Step, follow_on_host

_ARITHMETIC: dict[Any, Any] = {
    BINARY["add"]: operator.add,
    BINARY["sub"]: operator.sub,
    BINARY["mul"]: operator.mul,
}
_MAX_DEPTH = 4
_LONGEST_RUN = 1 << 16


def _at_hand(value: Value) -> NDArray[Any] | None:
    """The elements of a computed vector or number of integers in the host's memory, uncopied."""
    type = value.type
    if value.call is not None or len(type.shape) > 1 or not type.dtype.is_integer or CAPTURES:
        return None
    if value.device.name not in ("cpu", "reference") or not hasattr(value, "memory"):
        return None
    return value.device.read(value.memory, type.dtype, math.prod(type.shape)).reshape(type.shape)


def short_run(value: Value, steps: Sequence[Step]) -> NDArray[Any] | None:
    """The elements that slicing a vector by `steps` leads to, if they are few and at hand."""
    elements = _at_hand(value) if all(op is select for op, _ in steps) else None
    run = None if elements is None else follow_on_host(elements, steps)
    return run if run is not None and run.size <= _LONGEST_RUN else None


def worked_out(value: Value, depth: int = _MAX_DEPTH) -> int | None:
    """The number that a 0-d value of int64 will be, if a little arithmetic tells."""
    if value.type.dtype is not INT64 or value.type.shape or CAPTURES:
        return None
    if value.type.weak:
        return int(value.memory)
    if value.call is None:
        elements = _at_hand(value)
        return None if elements is None else int(elements)
    function = _ARITHMETIC.get(getattr(value.call, "op", None))
    if function is None or not depth:
        return None
    operands = [worked_out(arg, depth - 1) for arg in value.args]
    result: int | None = None if None in operands else function(*operands)
    return result if result is not None and result.bit_length() < 64 else None
