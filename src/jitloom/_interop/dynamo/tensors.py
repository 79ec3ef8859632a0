"""PyTorch's tensors as the memory that plans read, and the memory that they write as tensors."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from ctypes import memmove
from sys import getrefcount
from typing import NamedTuple
from weakref import ref

import numpy as np
import torch

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import HOST_POOL, Memory, borrowed_memory
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.node import Shape
from jitloom._engine.tensor.layout import span
from jitloom._engine.tensor.storage import RawBytes
from jitloom._interop.dynamo.symbols import Binding
from jitloom._interop.dynamo.write_watch import WriteWatch, watch

MIN_WATCHED_BYTES = 1 << 14
LONG_WATCH = 16
"""So many calls repay the page faults that end a watch."""
MIN_PARALLEL_BYTES, MIN_MAPPED_BYTES = 1 << 20, 1 << 25
_LARGE_STORAGES: deque[torch.UntypedStorage] = deque(maxlen=2)
_IDLE_REFERENCES = 3
"""From that queue, a loop's variable and the argument of `getrefcount`."""


class TensorType(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorType:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def at(self, bound: Binding) -> TensorType:
        return TensorType(bound(self.shape), bound(self.strides), self.dtype)

    @property
    def order(self) -> Shape:
        """From outermost to innermost, such that a dense layout has these very strides."""
        shape, strides, _ = self
        return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))

    @property
    def nbytes(self) -> int:
        """From the first element to the last."""
        return span(self.shape, self.strides) * self.dtype.itemsize


def as_bytes(memory: Memory) -> torch.Tensor:
    """All of its block, which goes back to the pool when the tensor's storage is freed."""
    return torch.from_numpy(np.asarray(_Lent(memory)))


def as_tensor(memory: Memory, type: TensorType) -> torch.Tensor:
    """To autograd it is no view, and has never been written to."""
    storage = torch.from_numpy(np.asarray(_Lent(memory, type.nbytes))).untyped_storage()
    empty = torch.empty(0, dtype=type.dtype, device="cpu")
    return empty.set_(storage, 0, type.shape, type.strides).data


def copied_tensor(memory: Memory, type: TensorType) -> torch.Tensor:
    """In a storage of PyTorch's own. A lent one cannot grow, and `resize_` fails on it only after
    it has changed the tensor's shape."""
    shape, strides, dtype = type
    if (nbytes := math.prod(shape) * dtype.itemsize) < MIN_PARALLEL_BYTES:
        result = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        memmove(result.data_ptr(), memory.address, nbytes)
        return result
    storage = _storage_of(nbytes)
    storage.copy_(as_tensor(memory, type).untyped_storage())
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides).data


def _storage_of(nbytes: int) -> torch.UntypedStorage:
    """The latest large ones are reused, since `malloc` would map new pages each time."""
    with LOCK:
        for storage in _LARGE_STORAGES:
            is_free = getrefcount(storage) == _IDLE_REFERENCES
            is_free = is_free and torch._C._storage_Use_Count(storage._cdata) == 1
            is_private = storage.resizable() and not storage.is_shared()
            if is_free and is_private and storage.nbytes() == nbytes:
                return storage
        storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        if nbytes >= MIN_MAPPED_BYTES:
            _LARGE_STORAGES.append(storage)
        return storage


class _Lent(RawBytes):
    def __init__(self, memory: Memory, nbytes: int | None = None) -> None:
        super().__init__(memory.address, memory.block.capacity if nbytes is None else nbytes)
        self.memory = memory


def with_strides(tensor: torch.Tensor, strides: Shape) -> torch.Tensor:
    """A hook for saved tensors may give back the same elements in another layout."""
    if tensor.stride() == strides:
        return tensor
    distinct = tuple([slice(None) if step else slice(1) for step in strides])
    result = tensor.new_empty_strided(tensor.shape, strides)
    result[distinct] = tensor[distinct]
    return result


def borrow(address: int, nbytes: int) -> Memory:
    """The bytes where they lie, or a copy if a kernel's last read could leave their last page."""
    if not nbytes:
        return HOST_POOL.allocate(0)
    data = np.asarray(RawBytes(address, nbytes))
    if (memory := borrowed_memory(data)) is None:
        memory = HOST_POOL.allocate(nbytes)
        memory.block.owner[:nbytes] = data
    return memory


class _Borrowed:
    """A range of a storage. Its `memory` holds prepacked copies, so it lasts only while a watch
    shows that the bytes are unchanged: version counters miss writes through `.data` and NumPy."""

    def __init__(self, tensor: torch.Tensor, key: tuple[int, int]) -> None:
        self.key, self.memory = key, borrow(*key)
        self.watch: WriteWatch | None = None
        self._calls, self._patience = 0, 1
        self._storage = ref(tensor.untyped_storage(), lambda _: _forget(key))

    def refresh(self) -> bool:
        """Make `memory` current. Gives whether it is time to watch the bytes."""
        self._calls += 1
        if self.watch is not None:
            if self.watch.is_unchanged():
                return False
            self.watch.close()
            self._patience = 1 if self._calls > LONG_WATCH else 4 * self._patience
            self.watch, self._calls = None, 0
        elif self.memory.prepacked is None and self.memory.address == self.key[0]:
            return False
        self.memory = borrow(*self.key)
        return self._calls >= self._patience and self.key[1] >= MIN_WATCHED_BYTES

    def start(self, watch: WriteWatch | None) -> None:
        self.watch, self._calls = watch, 0
        if watch is None:
            self._patience *= 4
        elif self.memory.address != self.key[0]:  # a copy, which another thread may have outdated
            self.memory = borrow(*self.key)


_BORROWED: BoundedCache[tuple[int, int], _Borrowed] = BoundedCache(1 << 14)
"""By address and length."""


def _forget(key: tuple[int, int]) -> None:
    if (found := _BORROWED.pop(key, None)) is not None and found.watch is not None:
        found.watch.close()


def memories(
    tensors: Sequence[torch.Tensor], lengths: Sequence[int], may_last: Sequence[bool]
) -> list[Memory]:
    """Of tensors that span `lengths` bytes. Those that `may_last` unchanged are worth watching."""
    found, due = [], {}
    for tensor, nbytes, is_lasting in zip(tensors, lengths, may_last, strict=True):
        key = tensor.data_ptr(), nbytes
        if (borrowed := _BORROWED.get(key)) is None:
            borrowed = _BORROWED.put(key, _Borrowed(tensor, key))
        elif borrowed.refresh() and is_lasting and not tensor.is_pinned():  # DMA goes unseen
            due[range(key[0], key[0] + nbytes)] = borrowed
        found.append(borrowed)
    if due:
        for borrowed, new in zip(due.values(), watch(list(due)), strict=True):
            borrowed.start(new)
    return [each.memory for each in found]
