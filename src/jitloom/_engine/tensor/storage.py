"""Storages: where a tensor finds its current value, and the memory that it shares with others.

A plain storage owns an immutable value. A borrowed one has its elements in a NumPy array that
others can read and write at any time. Pending work never reads such an array: it reads a snapshot,
which is reused while the bytes stay equal. Once nobody else reaches the array, it is adopted.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from functools import lru_cache
from sys import getrefcount
from typing import Any, Protocol
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK, Device
from jitloom._engine.backends.memory import HOST_POOL, Memory, borrowed_memory, evicted
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.capture import CAPTURES, refuse_capture
from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.ir.graph import Order, row_major
from jitloom._engine.ir.node import ArrayType, Shape
from jitloom._engine.ops.shapes import contiguous
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import (
    Value,
    computed,
    elements_of,
    from_numpy,
    host_array,
    is_on_host,
    next_serial,
)
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.layout import axis_order, dense, is_compact, span

Array = NDArray[Any]

SMALL_BYTES = 1 << 16
"""Up to this size, copying is quicker than handing memory over."""
LARGE_BYTES = 1 << 24
"""From this size on, a snapshot is cached only from its second read."""
MIN_KERNEL_TRANSPOSE = 1 << 18
"""From so many elements on, transposing for NumPy soon repays compiling a kernel."""

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def references(holder: list[object]) -> int:
    """How many references there are to the only item, apart from the list's."""
    only = holder.pop()
    return getrefcount(only) - _UNHELD


_UNHELD = 0
_UNHELD = references([object()])  # what a local and an argument count for depends on the Python


class Backing(Protocol):
    """Supplies the value of a storage that does not own one."""

    def read(self, storage: Storage) -> Value: ...
    def write(self, storage: Storage, value: Value) -> None: ...


@opaque
@intrinsic
class Storage:
    """The one mutable object under a tensor. Its aliases share it; a view has one of its own."""

    __slots__ = ("__dict__", "backing", "stored", "version")

    # Most storages keep these defaults, and so never pay for setting them.
    base: Storage | None = None
    """Of a view: the storage that `view_ops` lead from."""
    view_ops: tuple[tuple[Composite[..., Any], Attributes], ...] = ()
    has_address = False
    """Whether others know its address, which then never changes."""
    home: Memory | None = None
    """The memory at that address, unless it is borrowed."""
    written_at = 0
    """The serial of the last write that counted in `version`."""
    touched_at = 0
    """The serial of the last write of any kind, or of the last chance for others to write."""
    detached_at = 0
    """The serial at which it first got a detached alias."""
    moved_tensor: ref[Any] | None = None
    """The last tensor that left it for another storage."""

    def __init__(self, value: Value, backing: Backing | None = None) -> None:
        self.stored = value
        """The value or, with a `backing`, a placeholder that has its type and device."""
        self.backing = backing
        self.version = 0

    @property
    def value(self) -> Value:
        """Hot paths inline this test."""
        return self.stored if self.backing is None else self.backing.read(self)

    @value.setter
    def value(self, value: Value) -> None:
        if self.backing is None:
            self.stored = value
        else:
            self.backing.write(self, value)

    @property
    def array(self) -> Array | None:
        """The NumPy array that it borrows, if any."""
        return self.backing.array if type(self.backing) is Borrowed else None


def placeholder_value(type: ArrayType) -> Value:
    """Has a type, but no elements."""
    return Value(None, (), type, PLACEMENT.device, None)


# Borrowed memory


@opaque
@intrinsic
class Borrowed:
    """A write is computed at once and goes to the array, or else ends the sharing."""

    __slots__ = ("__weakref__", "array", "snapshot", "writes_through")

    def __init__(self, array: Array, writes_through: bool) -> None:
        self.array, self.writes_through = array, writes_through
        self.snapshot: Value | ref[Value] | None = None

    def read(self, storage: Storage) -> Value:
        with LOCK:
            if adopt(storage) or storage.backing is not self:
                return storage.value
            return self.current_snapshot(storage.stored.type)

    def current_snapshot(self, type: ArrayType) -> Value:
        array, cached = self.array, self.snapshot
        if isinstance(cached, Value) and (
            _is_immutable(array) or (is_on_host(cached) and same_bytes(host_array(cached), array))
        ):
            return cached
        self.snapshot = None
        fresh = from_numpy(array, type.dtype, PLACEMENT.device)
        self.snapshot = ref(fresh) if cached is None and array.nbytes >= LARGE_BYTES else fresh
        return fresh

    def write(self, storage: Storage, value: Value) -> None:
        with LOCK:
            if storage.backing is not self:  # another thread was quicker
                storage.value = value
            elif not self.writes_through:
                storage.stored, storage.backing = value, None
            else:
                before = self.snapshot() if isinstance(self.snapshot, ref) else self.snapshot
                write_into(self.array, value, before if before in value.args else None)
                if type(self.snapshot) is Value:
                    self.snapshot = value


def is_copied_alone(part: ArrayType, whole: ArrayType) -> bool:
    """Whether a view of borrowed memory is read by itself, rather than from a snapshot of all."""
    size: Any = part.size
    return size * part.dtype.itemsize <= SMALL_BYTES or bool(2 * size < whole.size)


@intrinsic
def borrow(storage: Storage, array: Array, *, writes_through: bool = True) -> None:
    """From now on the storage's elements are those of `array`."""
    placeholder = Value(None, (), storage.stored.type, storage.stored.device, None)
    storage.backing, storage.stored = Borrowed(array, writes_through), placeholder


def adopt(storage: Storage, *, may_copy: bool = True) -> bool:
    """Take over a borrowed array that nobody else reaches. Returns False if it stays borrowed."""
    borrowed = storage.backing
    if not isinstance(borrowed, Borrowed):
        return True
    if not _is_exclusive(borrowed):
        return False
    with LOCK:
        if storage.backing is not borrowed or not _is_exclusive(borrowed):
            return storage.backing is None
        type = storage.stored.type
        is_small = borrowed.array.nbytes <= SMALL_BYTES and not storage.has_address
        value = None if is_small else _value_over(borrowed.array, type)
        if value is None and (storage.has_address or not (may_copy or is_small)):
            return False
        if value is not None and storage.has_address:
            storage.home, value.memory.is_pinned = value.memory, True
        storage.stored, storage.backing = value or borrowed.current_snapshot(type), None
        storage.touched_at = next_serial()
        return True


def _is_exclusive(borrowed: Borrowed) -> bool:
    """Every NumPy view refers to its base, so the reference counts along that chain tell."""
    link: Any = borrowed.array
    while getrefcount(link) <= _UNHELD + 1:
        if not isinstance(link, np.ndarray):
            return type(link) is _PoolBytes
        if link.base is None:
            return bool(link.flags.owndata)
        link = link.base
    return False


@intrinsic
def owner_of(array: Any) -> Any:
    """The object that keeps the array's memory alive."""
    base = getattr(array, "obj" if type(array) is memoryview else "base", None)
    return array if base is None else owner_of(base)


def _is_immutable(array: Array) -> bool:
    if array.flags.writeable:
        return False
    owner = owner_of(array)
    return isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly


@intrinsic
def same_bytes(a: Array, b: Array) -> bool:
    if a.nbytes <= SMALL_BYTES:
        return a.tobytes() == b.tobytes()
    if a.flags.c_contiguous and b.flags.c_contiguous:
        return not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
    return np.array_equal(_bits(a), _bits(b))


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def write_into(array: Array, value: Value, before: Value | None = None) -> None:
    """Given what it held `before`, only what differs is written: others may write the rest."""
    if not array.flags.writeable:
        raise RuntimeError("This tensor shares read-only memory, so write to its clone() instead.")
    with LOCK:
        compute([value])
        new = elements_of(value)
        np.copyto(array, new, where=before is None or _bits(new) != _bits(elements_of(before)))


@lru_cache(maxsize=1024)
def _memory_order(shape: Shape, strides: Shape) -> Order | None:
    """The order of the axes, if these strides leave no gap and no overlap."""
    is_dense = is_compact(shape, strides)
    return tuple([axis for axis in axis_order(strides) if shape[axis] != 1]) if is_dense else None


def _value_over(array: Array, type: ArrayType) -> Value | None:
    """A value that has the array's own memory, if kernels can work there."""
    order = _memory_order(array.shape, tuple([n // array.itemsize for n in array.strides]))
    if order is None or not (array.flags.writeable and array.flags.aligned and array.size):
        return None
    owner, flat = owner_of(array), array.ravel("K")
    is_pooled = isinstance(owner, _PoolBytes) and owner.address == flat.ctypes.data
    memory = owner.memory if is_pooled else borrowed_memory(flat.view(np.uint8))
    if memory is None:
        return None
    memory.prepacked, memory.is_pinned = None, False
    return computed(memory, type, order, _host_device())


def _host_device() -> Device:
    return PLACEMENT.device if PLACEMENT.device.pool is HOST_POOL else device_named("cpu")


# Lending memory to others


class RawBytes:
    """The base of the NumPy arrays over some memory, which a subclass keeps alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.address, data, shape = address, (address, False), (nbytes,)
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": "|u1", "data": data}


class _PoolBytes(RawBytes):
    def __init__(self, memory: Memory, nbytes: int) -> None:
        super().__init__(memory.address, nbytes)
        self.memory = memory


@intrinsic
def aligned_bytes(count: int) -> Array:
    """Uninitialised, and adopted without a copy."""
    return np.asarray(_PoolBytes(HOST_POOL.allocate(count), count))


@intrinsic
def strided_over(buffer: Array, type: ArrayType, strides: Sequence[int]) -> Array:
    steps = [step * type.dtype.itemsize for step in strides]
    return np.ndarray(type.shape, type.dtype.numpy, buffer, strides=steps if type.size else None)


def _exclusive_memory(storage: Storage, strides: Sequence[int]) -> Memory:
    """Memory that no other value has, with a plain storage's elements at `strides`."""
    type = storage.stored.type
    is_in_place = (
        is_on_host(storage.stored)
        and storage.stored.order == _memory_order(type.shape, tuple(strides))
        and references([storage.stored]) == 1
        and not storage.stored.memory.is_shared
        and (
            storage.stored.memory is storage.home
            if storage.home
            else references([storage.stored.memory]) == 1
        )
    )
    if is_in_place:
        memory: Memory = storage.stored.memory
    else:
        if storage.home and references([storage.home]) > 1:
            storage.home = evicted(storage.home)
        memory = storage.home or HOST_POOL.allocate(span(type.shape, strides) * type.dtype.itemsize)
        strided_over(memory.block.owner, type, strides)[...] = elements_of(storage.stored)
    memory.prepacked = None
    return memory


@intrinsic
def in_row_major(value: Value) -> Value:
    """A computed value itself or, if NumPy would be slow to transpose it, a row-major copy."""
    type: Any = value.type
    if type.size < MIN_KERNEL_TRANSPOSE or value.order[-1] == row_major(type)[-1]:
        return value
    (copy,) = record(call_for(contiguous, (type,), ()), [value], value.device, value.site)
    compute([copy])
    return copy  # type: ignore[no-any-return]


@intrinsic
def lend(
    storage: Storage, strides: Sequence[int] | None = None, *, writes_through: bool = True
) -> Array:
    """Move the elements to an array that the storage borrows, at `strides` or else row-major."""
    with LOCK:
        if CAPTURES:
            refuse_capture("it reads the elements of an array")
        if storage.backing is not None and (array := storage.array) is not None:
            return array
        if storage.stored.call is not None:
            compute([storage.stored])
        type: Any = storage.stored.type
        in_rows = dense(type.shape).strides
        strides = in_rows if strides is None else strides
        is_row_major = strides == in_rows
        nbytes = (type.size if is_row_major else span(type.shape, strides)) * type.dtype.itemsize
        if is_row_major and nbytes > SMALL_BYTES and not storage.has_address:
            storage.stored = in_row_major(storage.stored)
        is_copied = nbytes <= SMALL_BYTES and not storage.has_address
        if is_copied and is_row_major:
            array = elements_of(storage.stored).copy()
        elif is_copied:
            array = strided_over(np.empty(nbytes, np.uint8), type, strides)
            array[...] = elements_of(storage.stored)
        else:
            lent = _PoolBytes(_exclusive_memory(storage, strides), nbytes)
            array = strided_over(np.asarray(lent), type, strides)
        borrow(storage, array, writes_through=writes_through)
        return array


@intrinsic
def address(storage: Storage, strides: Sequence[int]) -> int:
    """Where the elements now lie on the host, to be read or written until their next use."""
    with LOCK:
        order = _memory_order(storage.stored.type.shape, tuple(strides))
        if order is None or not adopt(storage):
            start = int(lend(storage, strides).ctypes.data)
        else:
            compute([storage.stored])
            storage.home = memory = _exclusive_memory(storage, strides)
            storage.value = computed(memory, storage.stored.type, order, _host_device())
            start, memory.is_pinned = memory.address, True
        storage.has_address, storage.touched_at = True, next_serial()
        return start


def reshape_in_place(storage: Storage, type: ArrayType) -> bool:
    """Give a plain storage's own row-major memory another shape, if no other value has it."""
    is_free = references([storage.stored]) == 1 and is_on_host(storage.stored)
    if is_free := is_free and storage.stored.order == row_major(storage.stored.type):
        old = storage.stored
        old.memory.prepacked = None
        storage.value = computed(old.memory, type, row_major(type), old.device)
    return is_free
