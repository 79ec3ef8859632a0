"""Immutable arrays that are either computed or still a recorded call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, count
from threading import get_ident
from typing import Any, NamedTuple, Protocol
from weakref import ref

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.meta import META
from jitloom._engine.errors import DeviceError
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import CAPTURES, SymbolicNumber, capturing
from jitloom._engine.ir.dtypes import BOOL, FLOAT64, INT64, Scalar
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.host import check_on_host
from jitloom._engine.runtime.sites import Site
from jitloom._engine.runtime.turns import enqueue_collective
from jitloom._engine.runtime.watching import OBSERVERS

next_serial = count().__next__


class Holder(Protocol):
    def _holds(self, value: Value) -> bool: ...


@dataclass(frozen=True, eq=False)
class TupleItem:
    """In place of a call: one output of the multi-output call that is this value's argument."""

    position: int


tuple_item = cache(TupleItem)


def _no_holder() -> None:
    return None


@opaque
@intrinsic
class Value:
    """A computed value has `memory`, and has dropped its `call` and `args`.

    A Python number is a computed value of a weak type, whose `memory` is the number itself.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "call",
        "device",
        "extremes",
        "holder",
        "memory",
        "order",
        "outputs",
        "serial",
        "site",
        "status",
        "type",
    )

    memory: Any
    order: Order
    extremes: tuple[Any, ...]
    """Its least and its greatest element, once a check has needed them."""
    outputs: list[Callable[[], Value | None]]
    """Weak references, on a call with several outputs that are best computed together."""

    def __init__(
        self,
        call: Call | TupleItem | None,
        args: tuple[Value, ...],
        type: ArrayType,
        device: Device,
        site: Site | None,
    ) -> None:
        self.call = call
        self.args = args
        self.type = type
        self.device = device
        self.site = site
        self.serial = next_serial()
        self.holder: Callable[[], Holder | None] = _no_holder
        """A weak reference to the last tensor that was bound to it."""
        self.status: Any = None
        """Of a pending value: `FAILED`, or which earlier flush computed it without storing it."""


class PendingCheck(NamedTuple):
    value: ref[Value]
    thread: int


PENDING_CHECKS: list[PendingCheck] = []
"""The calls with checks that no kernel has passed yet, and the thread that recorded each."""

TUPLE = ArrayType((0,), BOOL, weak=True)
"""Stands for the type of a call with several outputs, which has no elements of its own."""

WEAK_TYPES = {
    kind: ArrayType((), dtype, weak=True)
    for kind, dtype in ((bool, BOOL), (int, INT64), (float, FLOAT64))
}


@intrinsic
def computed(memory: Any, type: ArrayType, order: Order, device: Device) -> Value:
    value = Value(None, (), type, device, None)
    value.memory, value.order = memory, order
    return value


@intrinsic
def type_only(value: Any) -> Any:
    """Stands in for a float array whose elements will not be read, so that they can be freed."""
    if value is None or value.type.weak or not value.type.dtype.is_float:
        return value
    return Value(None, (), value.type, value.device, value.site)


def number(scalar: Scalar, device: Device) -> Value:
    kind = type(scalar)
    if kind is int and not -(1 << 63) <= scalar < 1 << 63:
        raise OverflowError(f"The integer {scalar} does not fit in 64 bits.")
    if CAPTURES and isinstance(scalar, SymbolicNumber):
        kind = scalar.__class__
    value = Value(None, (), WEAK_TYPES[kind], device, None)
    value.memory, value.order = scalar, ()
    return value


@intrinsic
def meta_value(type: ArrayType, site: Site | None = None) -> Value:
    value = Value(None, (), type, META, site)
    value.memory, value.order = None, ()
    META.add_user(value)
    return value


def _meta_outputs(call: Call, operands: Sequence[Any], site: Site | None) -> list[Any]:
    """Single numbers and indices may have elements, and so may what is written to a part."""
    read = [operands[position] for position in call.used]
    if call.op.name != "update" and any(value.device is META for value in read):
        for value in read:
            is_mixed = value.type.shape and (value.type.dtype.is_float or call.kind == "pointwise")
            if is_mixed and value.device is not META:
                raise DeviceError(
                    f"{call.op.name} expected all tensors to be on the same device, but got one "
                    f"on meta and one of {value.type} that has data.",
                    hint="A layer that is still on meta has had no weights loaded.",
                )
    return [type and meta_value(type, site) for type in call.outputs]


@intrinsic
def record(call: Call, operands: Sequence[Any], device: Device, site: Site | None) -> list[Any]:
    """The outputs of `call` on `operands`: a value each, or None where the call gives none."""
    if call.forwarded is not None:
        return [None if position is None else operands[position] for position in call.forwarded]
    if META.is_in_use and any(value and value.device is META for value in operands):
        return _meta_outputs(call, operands, site)
    # Each value gets a tuple of its own, since a flush counts references to see who else has one.
    args = tuple(operands if call.uses_all else compress(operands, call.uses))
    if call.returns_tuple:
        whole = Value(call, args, TUPLE, device, site)
        outputs = [
            type and Value(tuple_item(position), (whole,), type, device, site)
            for position, type in enumerate(call.outputs)
        ]
    else:
        outputs = [Value(call, args, call.outputs[0], device, site)]  # type: ignore[arg-type]
    if CAPTURES and (recorder := capturing()):
        recorder.recorded(call, operands, outputs)
        return outputs
    if call.checks and not check_on_host(call, operands, site):
        PENDING_CHECKS.append(
            PendingCheck(ref(whole if call.returns_tuple else outputs[0]), get_ident())
        )  # type: ignore[arg-type]
    if call.start is not None:
        enqueue_collective(call, outputs)  # type: ignore[arg-type]
    if OBSERVERS.of_ops is not None:
        OBSERVERS.of_ops(call, args, outputs)
    return outputs


def tie_outputs(outputs: Sequence[Value | None]) -> None:
    """Have a flush that computes one of a call's `outputs` compute those that are held too."""
    present = [output for output in outputs if output is not None]
    if present[0].device is not META:
        present[0].args[0].outputs = list(map(ref, present))


def is_held(value: Value) -> bool:
    holder = value.holder()
    return holder is not None and holder._holds(value)


MAX_VIRTUAL_DEPTH = 8
EXPANSION = 4


def is_virtual(value: Value) -> bool:
    """Whether a pending value is a view or a product of broadcasts: never stored unasked."""
    call = value.call
    if not isinstance(call, Call) or call.kind == "other":
        return False
    footprint = _footprint(value, MAX_VIRTUAL_DEPTH)
    if call.kind == "view":
        return footprint < math.inf
    return 0 < footprint * EXPANSION < value.type.size  # type: ignore[operator]


def worth_storing(value: Value) -> list[Value]:
    """For a pending value that is held: itself or, if it is virtual, what it is made from."""
    if not is_virtual(value):
        return [value]
    stored, waiting, seen = [], [value], {value}
    for each in waiting:
        if not is_virtual(each):
            stored.append(each)
            continue
        for arg in each.args:
            if arg.call is not None and arg not in seen:
                seen.add(arg)
                waiting.append(arg)
    return stored


def _footprint(value: Value, depth: int) -> float:
    """The elements of the largest array that it is computed from; infinite if too deep to tell."""
    call = value.call
    size: int = value.type.size  # type: ignore[assignment]
    if not isinstance(call, Call) or call.kind == "other":
        return 0 if size == 1 else size
    if depth == 0:
        return math.inf if call.kind == "view" else size
    largest = 0.0
    for arg in value.args:
        largest = max(largest, _footprint(arg, depth - 1))
        if call.kind == "pointwise" and largest >= size:
            return size
    return largest
