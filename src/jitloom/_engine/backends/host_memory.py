"""The part of a device that keeps its arrays in this process's own memory."""

from __future__ import annotations

import mmap
import sys
from abc import ABC
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.pool import METER, Block, Memory, Pool
from jitloom._engine.ir.dtypes import DType

CACHE_LINE = 64


def _acquire(capacity: int) -> Block:
    if capacity > sys.maxsize // 2:
        raise MemoryError
    # The spare line at the end lets a kernel read one whole vector from the last element.
    raw = np.empty(capacity + 2 * CACHE_LINE, np.uint8)
    address = raw.__array_interface__["data"][0]
    skip = -address % CACHE_LINE
    return Block(address + skip, capacity, raw[skip:])


HOST_POOL = Pool("cpu", _acquire, limit=2 << 30)


def borrowed_memory(data: NDArray[np.uint8]) -> Memory | None:
    """Bytes that are not the pool's, unless that spare line would lie in another page."""
    address = data.ctypes.data
    if (address + len(data) - 1) % mmap.PAGESIZE + CACHE_LINE >= mmap.PAGESIZE:
        return None
    METER.count(len(data))
    return Memory(Block(address, len(data), data), HOST_POOL, finaliser=object)


def evicted(memory: Memory) -> Memory:
    """Take over the address of `memory`, whose holders get a copy of its bytes elsewhere."""
    count = memory.block.capacity
    other = HOST_POOL.allocate(count)
    other.block.owner[:count] = memory.block.owner[:count]
    for name in ("block", "address", "__del__"):
        theirs, ours = getattr(memory, name), getattr(other, name)
        setattr(memory, name, ours)
        setattr(other, name, theirs)
    return other


class HostDevice(Device, ABC):
    pool = HOST_POOL

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        np.ndarray(array.shape, dtype.numpy, memory.block.owner)[...] = array
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return np.ndarray(count, dtype.numpy, memory.block.owner)
