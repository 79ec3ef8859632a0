"""Storages: the cell in which handles find their value, and the memory that it shares.

A plain cell owns an immutable value. A borrowed one has its elements in a NumPy array that others
can read and write at any time. Pending work never reads such an array: it reads a snapshot, which
serves for as long as the bytes stay equal. Once nobody else reaches the array, the cell adopts it.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import Device
from jitloom._engine.backends.memory import HOST_POOL, Memory, borrowed_memory, evicted
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.ir.graph import Order, row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.host import host_array, is_on_host
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.transfer import from_numpy, to_numpy
from jitloom._engine.runtime.value import Value, computed
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.upkeep import compute

Array = NDArray[Any]

SMALL_BYTES = 1 << 14
"""So few are copied sooner than their memory changes hands."""
LARGE_BYTES = 1 << 24
"""The snapshot of so many is kept only from their second read on."""

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _references(holder: list[object]) -> int:
    only = holder.pop()
    return getrefcount(only)


_HELD_ONCE = _references([object()]) + 1


class Storage:
    """The one mutable thing: where a handle finds its current value."""

    if not TYPE_CHECKING:  # which would not know that `stored` is one of them
        __slots__ = ("home", "shared", "snapshot", "value", "version")

    value: Value
    stored: Value
    """The slot of `value`, under a name that the special cells leave alone."""
    version: int
    home: Memory | None
    """Set once its address is known to others, and then always the same. None if it is borrowed."""
    shared: Array
    snapshot: Value | ref[Value] | None


Storage.stored = Storage.__dict__["value"]


def stand_in(type: ArrayType) -> Value:
    """What a special cell stores: it tells the type, and has no elements."""
    return Value(None, (), type, PLACEMENT.device, None)


class BorrowedCell(Storage):
    """A write is computed at once, and goes to the array."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        with LOCK:
            return self.stored if adopt(self) else self.current_snapshot()

    @value.setter
    def value(self, value: Value) -> None:
        with LOCK:
            self._write(value)

    def current_snapshot(self) -> Value:
        array, kept = self.shared, self.snapshot
        if type(kept) is Value and (_never_changes(array) or _has_bytes_of(kept, array)):
            return kept
        self.snapshot = None
        fresh = from_numpy(array, self.stored.type.dtype, PLACEMENT.device)
        self.snapshot = ref(fresh) if kept is None and array.nbytes >= LARGE_BYTES else fresh
        return fresh

    def _write(self, value: Value) -> None:
        before = self.snapshot() if isinstance(self.snapshot, ref) else self.snapshot
        write_into(self.shared, value, before if before in value.args else None)
        if type(self.snapshot) is Value:
            self.snapshot = value


class _BorrowedUntilAssigned(BorrowedCell):
    __slots__ = ()

    def _write(self, value: Value) -> None:
        _own(self, value)


def borrow(cell: Storage, array: Array, *, writes_through: bool = True) -> None:
    """From now on the cell's elements are those of `array`, or else until it is assigned."""
    cell.stored = Value(None, (), cell.stored.type, cell.stored.device, None)
    cell.shared, cell.snapshot = array, None
    cell.__class__ = BorrowedCell if writes_through else _BorrowedUntilAssigned


def _own(cell: Storage, value: Value) -> None:
    cell.stored = value
    cell.__class__ = Storage
    del cell.shared, cell.snapshot


def adopt(cell: Storage, *, may_copy: bool = True) -> bool:
    """Make a borrowed cell a plain one if nobody else reaches its array. Gives whether it is."""
    if not isinstance(cell, BorrowedCell):
        return True
    if not _is_alone(cell):
        return False
    with LOCK:
        if not isinstance(cell, BorrowedCell) or not _is_alone(cell):
            return type(cell) is Storage
        has_address = hasattr(cell, "home")
        is_small = cell.shared.nbytes <= SMALL_BYTES and not has_address
        value = None if is_small else _in_place(cell.shared, cell.stored.type)
        if value is None and (has_address or not (may_copy or is_small)):
            return False
        if value is not None and has_address:
            cell.home = value.memory
        _own(cell, value or cell.current_snapshot())
        return True


def _is_alone(cell: Storage) -> bool:
    """Every NumPy view refers to its base, so the counts along that chain tell."""
    link: Any = getattr(cell, "shared", None)
    while getrefcount(link) <= _HELD_ONCE:
        if not isinstance(link, np.ndarray):
            return type(link) is _Lent
        if link.base is None:
            return bool(link.flags.owndata)
        link = link.base
    return False


def owner_of(array: Array) -> Any:
    """The object that keeps the array's memory alive."""
    owner: Any = array
    while (
        base := getattr(owner, "obj" if type(owner) is memoryview else "base", None)
    ) is not None:
        owner = base
    return owner


def _never_changes(array: Array) -> bool:
    if array.flags.writeable:
        return False
    owner = owner_of(array)
    return isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly


def _has_bytes_of(value: Value, array: Array) -> bool:
    if not is_on_host(value):
        return False
    own = host_array(value)
    if array.flags.c_contiguous and own.flags.c_contiguous and array.nbytes > SMALL_BYTES:
        return not _memcmp(array.ctypes.data, value.memory.address, array.nbytes)
    if array.nbytes <= SMALL_BYTES:
        return array.tobytes() == own.tobytes()
    return np.array_equal(_bits(array), _bits(own))


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def write_into(array: Array, value: Value, before: Value | None = None) -> None:
    """Given what it held `before`, only what differs is written: others may write the rest."""
    if not array.flags.writeable:
        raise RuntimeError("This tensor shares read-only memory, so write to its clone() instead.")
    with LOCK:
        compute([value])
        new = _on_host(value)
        np.copyto(array, new, where=before is None or _bits(new) != _bits(_on_host(before)))


def _on_host(value: Value) -> Array:
    return host_array(value) if is_on_host(value) else to_numpy(value)


def _dense_order(shape: Sequence[int], strides: Sequence[int]) -> Order | None:
    """The order of the axes, if these strides leave no gap and no overlap."""
    order = sorted(
        [axis for axis, extent in enumerate(shape) if extent != 1], key=strides.__getitem__
    )
    step = 1
    for axis in order:
        if strides[axis] != step:
            return None
        step *= shape[axis]
    return tuple(order[::-1])


def _in_place(array: Array, type: ArrayType) -> Value | None:
    """A value that has the array's own memory, if kernels can work there."""
    order = _dense_order(array.shape, [step // array.itemsize for step in array.strides])
    if order is None or not (array.flags.writeable and array.flags.aligned and array.size):
        return None
    owner, flat = owner_of(array), array.ravel("K")
    is_lent = isinstance(owner, _Lent) and owner.memory.address == flat.ctypes.data
    memory = owner.memory if is_lent else borrowed_memory(flat.view(np.uint8))
    if memory is None:
        return None
    memory.prepacked = None
    return computed(memory, type, order, _host_device())


def _host_device() -> Device:
    return PLACEMENT.device if PLACEMENT.device.pool is HOST_POOL else device_named("cpu")


class _Lent:
    """The base of an array in the pool's memory, which it keeps from being handed out again."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (memory.address, False),
        }


def aligned_bytes(count: int) -> Array:
    """Uninitialised, and adopted without a copy."""
    return np.asarray(_Lent(HOST_POOL.allocate(count), count))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else 1 + sum(reaches)


def strided_over(buffer: Array, type: ArrayType, strides: Sequence[int]) -> Array:
    steps = [step * type.dtype.itemsize for step in strides]
    return np.ndarray(type.shape, type.dtype.numpy, buffer, strides=steps if type.size else None)


def _exclusive_memory(cell: Storage, strides: Sequence[int]) -> Memory:
    """Memory that no other value has, with a plain cell's elements at `strides`."""
    type, home = cell.stored.type, getattr(cell, "home", None)
    is_in_place = (
        is_on_host(cell.stored)
        and cell.stored.order == _dense_order(type.shape, strides)
        and _references([cell.stored]) <= _HELD_ONCE
        and (
            cell.stored.memory is home if home else _references([cell.stored.memory]) <= _HELD_ONCE
        )
    )
    if is_in_place:
        memory: Memory = cell.stored.memory
    else:
        del home
        nbytes = span(type.shape, strides) * type.dtype.itemsize
        if getattr(cell, "home", None) and _references([cell.home]) > _HELD_ONCE:
            cell.home = evicted(cell.home)  # type: ignore[arg-type]
        memory = getattr(cell, "home", None) or HOST_POOL.allocate(nbytes)
        strided_over(memory.block.owner, type, strides)[...] = _on_host(cell.stored)
    memory.prepacked = None
    return memory


def lend(
    cell: Storage, strides: Sequence[int] | None = None, *, writes_through: bool = True
) -> None:
    """Have the cell's elements lie in `cell.shared`, at `strides` or else row-major."""
    with LOCK:
        if isinstance(cell, BorrowedCell):
            return refuse_capture("it reads the elements of an array")
        compute([cell.stored])
        type = cell.stored.type
        strides = _row_major_strides(type) if strides is None else strides
        nbytes = span(type.shape, strides) * type.dtype.itemsize
        if nbytes <= SMALL_BYTES and not hasattr(cell, "home"):
            array = strided_over(np.empty(nbytes, np.uint8), type, strides)
            array[...] = _on_host(cell.stored)
        else:
            lent = _Lent(_exclusive_memory(cell, strides), nbytes)
            array = strided_over(np.asarray(lent), type, strides)
        return borrow(cell, array, writes_through=writes_through)


def _row_major_strides(type: ArrayType) -> list[int]:
    strides = [1] * len(type.shape)
    for axis in reversed(range(len(strides) - 1)):
        strides[axis] = strides[axis + 1] * max(type.shape[axis + 1], 1)
    return strides


def address(cell: Storage, strides: Sequence[int]) -> int:
    """Where the elements now lie on the host, to be read or written until the cell is next used."""
    with LOCK:
        order = _dense_order(cell.stored.type.shape, strides)
        if order is None or not adopt(cell):
            lend(cell, strides)
            cell.home = getattr(cell, "home", None)
            return int(cell.shared.ctypes.data)
        compute([cell.stored])
        cell.home = memory = _exclusive_memory(cell, strides)
        cell.value = computed(memory, cell.stored.type, order, _host_device())
        return memory.address


def reshape_in_place(cell: Storage, type: ArrayType) -> bool:
    """Give a plain cell's own row-major memory another shape, if no other value has it."""
    old = cell.stored.type
    is_free = _references([cell.stored]) <= _HELD_ONCE and is_on_host(cell.stored)
    if is_free := is_free and cell.stored.order == row_major(old):
        cell.stored.memory.prepacked = None
        cell.value = computed(cell.stored.memory, type, row_major(type), cell.stored.device)
    return is_free
