"""Values: immutable arrays that are either computed, or pending as a recorded call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import META, Device
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import CAPTURES, SymbolicNumber
from jitloom._engine.ir.dtypes import BOOL, FLOAT64, INT64, DType, Scalar
from jitloom._engine.ir.graph import Order, logical_view, row_major
from jitloom._engine.ir.node import ArrayType, concrete_type
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.call_sites import Site, user_site

next_serial = count().__next__
_SERIAL = attrgetter("serial")


class Holder(Protocol):
    def _holds(self, value: Value) -> bool: ...


@dataclass(frozen=True, eq=False)
class TupleItem:
    """In place of a call: one output of the multi-output call that is this value's argument."""

    position: int
    structure: TupleItem = field(init=False, repr=False)
    """Itself, since it has no sizes to erase."""
    sizes: ClassVar[Sequence[int]] = ()
    checks: ClassVar[Sequence[Any]] = ()
    start: ClassVar[None] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "structure", self)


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


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The pending values that `roots` depend on, themselves included, in the order of recording."""
    seen = set(roots)
    found = list(seen)
    for value in found:
        for arg in value.args:
            if arg.call is not None and arg not in seen:
                seen.add(arg)
                found.append(arg)
    found.sort(key=_SERIAL)
    return found


def is_on_host(value: Value) -> bool:
    """Whether its elements are computed, and in the host's memory."""
    return value.call is None and value.device.pool is HOST_POOL and hasattr(value, "memory")


def host_array(value: Value) -> NDArray[Any]:
    """The elements of a value that `is_on_host`. They last only while someone holds `value`."""
    type = value.type
    strides = _byte_strides(type, value.order)
    return np.ndarray(type.shape, type.dtype.numpy, value.memory.block.owner, 0, strides)


@lru_cache(maxsize=4096)
def _byte_strides(type: ArrayType, order: Order) -> list[int] | None:
    """None stands for row-major."""
    if order == row_major(type) or not type.size:
        return None
    strides, step = [0] * len(type.shape), type.dtype.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * type.shape[axis]
    return strides


def is_held(value: Value) -> bool:
    holder = value.holder()
    return holder is not None and holder._holds(value)


def must_be_stored(value: Value) -> bool:
    """Whether a pending value is held, or is an output of an op that must not run again."""
    whole = value.args[0].call if value.args and value.args[0].type is TUPLE else None
    return is_held(value) or (isinstance(whole, Call) and whole.op.runs_once)


MAX_VIRTUAL_DEPTH = 8
EXPANSION = 4


def is_virtual(value: Value) -> bool:
    """Whether a pending value is a view, a product of broadcasts or a sparse gradient.

    Those are never stored unasked.
    """
    call = value.call
    if not isinstance(call, Call) or (call.kind == "other" and not call.is_scatter):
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
    if not isinstance(call, Call) or (call.kind == "other" and not call.is_scatter):
        return 0 if size == 1 else size
    if depth == 0:
        return math.inf if call.kind == "view" else size
    largest = 0.0
    for arg in value.args:
        largest = max(largest, _footprint(arg, depth - 1))
        if call.kind != "view" and largest >= size:
            return size
    return largest


@intrinsic
def from_numpy(
    array: NDArray[Any], dtype: DType, device: Device, site: Site | None = None
) -> Value:
    """A snapshot: later writes to `array` do not reach it."""
    type = concrete_type(array.shape, dtype)
    value = Value(None, (), type, device, site or user_site(2))
    value.memory, value.order = device.upload(array, dtype), row_major(type)
    return value


def read_flat(value: Value) -> NDArray[Any]:
    return value.device.read(value.memory, value.type.dtype, value.type.size)  # type: ignore[arg-type]


@intrinsic
def elements_of(value: Value) -> NDArray[Any]:
    """The elements of a computed value, to read only, and only while someone holds `value`."""
    if value.device.pool is HOST_POOL:
        return host_array(value)
    return logical_view(read_flat(value), value.type.shape, value.order)


@intrinsic
def to_numpy(value: Value) -> NDArray[Any]:
    """A row-major copy of a computed value."""
    return elements_of(value).copy()


def move(value: Value, device: Device) -> Any:
    """Move a computed value to `device` in place, and return its new memory."""
    if not value.type.weak and value.device.pool is not device.pool:
        value.memory = device.upload(read_flat(value), value.type.dtype)
    value.device = device
    return value.memory
