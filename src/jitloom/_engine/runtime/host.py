"""Values whose elements the host has already: reading them, and checking them at the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import CheckFailure
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.backends.reference import evaluate_nodes
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.checks import HostCheck
from jitloom._engine.ir.graph import logical_view
from jitloom._engine.runtime.sites import Site, describe

if TYPE_CHECKING:
    from jitloom._engine.runtime.value import Value

MAX_VIEW_DEPTH = 8
SMALL_ARRAY = 64


def is_on_host(value: Value) -> bool:
    """Whether its elements are computed, and in the host's memory."""
    return value.call is None and value.device.pool is HOST_POOL and hasattr(value, "memory")


def host_array(value: Value) -> NDArray[Any]:
    """The elements of a value that `is_on_host`. They last only while someone holds `value`."""
    type = value.type
    flat = value.device.read(value.memory, type.dtype, type.size)  # type: ignore[arg-type]
    return flat if len(type.shape) == 1 else logical_view(flat, type.shape, value.order)


def check_on_host(call: Call, operands: Sequence[Value], site: Site | None) -> bool:
    """Raise if a computed operand fails a check of `call`. Gives whether all could be made."""
    are_all_made = True
    for check in call.checks:
        if check is None or not (
            _is_within_bounds(check, call, operands) or _evaluate_check(check, call, operands, site)
        ):
            are_all_made = False
    return are_all_made


def _is_within_bounds(check: HostCheck, call: Call, operands: Sequence[Value]) -> bool:
    for position, compare, limit_at in check.bounds or ():
        extremes = getattr(operands[position], "extremes", None)
        if extremes is None:
            if (source := _source(operands[position])) is None:
                return False
            extremes = source.extremes = getattr(source, "extremes", None) or _extremes(
                _elements(source)
            )
        if check.ignored is not None and (ignored := operands[check.ignored].memory) in extremes:
            elements = _elements(_source(operands[position]))
            extremes = _extremes(elements[elements != ignored])
        (limit,) = limit_at(call.symbols)
        if extremes and not (compare(extremes[0], limit) and compare(extremes[1], limit)):
            return False
    return bool(check.bounds)


def _evaluate_check(
    check: HostCheck, call: Call, operands: Sequence[Value], site: Site | None
) -> bool:
    if any(_source(operands[position]) is None for position in check.operands):
        return False
    try:
        evaluate_nodes(
            check.nodes, {n: _elements(operands[n]) for n in check.operands}, call.symbols
        )
    except CheckFailure as failure:
        raise failure.error(call.op, describe(site)) from None
    return True


def _source(value: Value) -> Any:
    """The value on the host that this one only casts or moves the elements of, or None."""
    for _ in range(MAX_VIEW_DEPTH):
        call, args = value.call, value.args
        if call is None:
            return value if value.type.weak or is_on_host(value) else None
        if not isinstance(call, Call) or call.moves is None or len(args) != 1:
            break
        value = args[0]
    return None


def _elements(value: Value) -> NDArray[Any]:
    """Of a value that has a `_source`."""
    args, call = value.args, value.call
    if isinstance(call, Call) and call.moves:
        return evaluate_nodes(call.moves, {call.used[0]: _elements(args[0])}, call.symbols)
    return np.array(value.memory, value.type.dtype.numpy) if value.type.weak else host_array(value)


def _extremes(array: NDArray[Any]) -> tuple[Any, ...]:
    """The least and the greatest element, or nothing if there is none."""
    if array.size <= SMALL_ARRAY and array.dtype.kind == "i":  # quicker than NumPy
        numbers = array.ravel().tolist()
        return (min(numbers), max(numbers)) if numbers else ()
    return (array.min().item(), array.max().item()) if array.size else ()
