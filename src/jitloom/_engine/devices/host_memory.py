"""The part of a device that keeps its arrays in this process's own memory."""

from __future__ import annotations

import sys
from abc import ABC
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.devices.base import Device
from jitloom._engine.devices.pool import Block, Memory, Pool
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


class HostDevice(Device, ABC):
    pool = HOST_POOL

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        np.ndarray(array.shape, dtype.numpy, memory.block.owner)[...] = array
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return np.ndarray(count, dtype.numpy, memory.block.owner)
