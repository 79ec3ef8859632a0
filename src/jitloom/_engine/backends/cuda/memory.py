"""GPU memory, and transfers that go through pinned host memory without stalling the stream."""

from __future__ import annotations

import ctypes
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import Download
from jitloom._engine.backends.cuda.driver import Event, Resource, driver
from jitloom._engine.backends.memory import Block, Memory, Pool
from jitloom._engine.ir.dtypes import DType

MAX_PINNED_BYTES = 256 << 20
"""Larger arrays are copied from ordinary memory, since pinning them costs more than it saves."""


def _acquire_device(capacity: int) -> Block:
    if capacity >= 1 << 62:
        raise MemoryError
    gpu = driver()
    pointer, gpu.has_allocated = gpu.cuMemAlloc(capacity), True
    return Block(int(pointer), capacity, Resource(gpu, pointer, "cuMemFree"))


def _acquire_pinned(capacity: int) -> Block:
    gpu = driver()
    address = int(gpu.cuMemHostAlloc(capacity, 0))
    return Block(address, capacity, Resource(gpu, address, "cuMemFreeHost"))


def device_pool() -> Pool:
    """Work is queued on one stream, so a freed block can be handed out again at once."""
    return Pool("cuda", _acquire_device, limit=1 << 62)


def host_view(pinned: Memory, shape: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    raw = (ctypes.c_char * pinned.block.capacity).from_address(pinned.address)
    return np.ndarray(shape, dtype, memoryview(raw))


class Transfers:
    def __init__(self) -> None:
        self.pinned = Pool("pinned", _acquire_pinned, limit=2 * MAX_PINNED_BYTES)
        self._in_flight: deque[tuple[Event, Memory]] = deque()

    def _staging(self, nbytes: int) -> Memory:
        while self._in_flight and (
            self.pinned.used_bytes > 2 * MAX_PINNED_BYTES or self._in_flight[0][0].query()
        ):
            self._in_flight.popleft()[0].wait()
        return self.pinned.allocate(nbytes)

    def upload(self, target: Memory, array: NDArray[Any], dtype: DType) -> None:
        gpu, nbytes = driver(), array.size * dtype.itemsize
        if nbytes > MAX_PINNED_BYTES:
            plain = np.ascontiguousarray(array, dtype.numpy)
            gpu.cuMemcpyHtoDAsync(target.address, plain.ctypes.data, nbytes, gpu.stream)
            gpu.synchronize()
        elif nbytes:
            staging, done = self._staging(nbytes), Event(gpu)
            host_view(staging, array.shape, dtype.numpy)[...] = array
            gpu.cuMemcpyHtoDAsync(target.address, staging.address, nbytes, gpu.stream)
            self._in_flight.append((done.record(), staging))

    def download(self, address: int, dtype: DType, count: int) -> Download:
        gpu, nbytes = driver(), count * dtype.itemsize
        if not 0 < nbytes <= MAX_PINNED_BYTES:
            array = np.empty(count, dtype.numpy)
            if nbytes:
                gpu.cuMemcpyDtoHAsync(array.ctypes.data, address, nbytes, gpu.stream)
                gpu.synchronize()
            return Download(array)
        staging, done = self._staging(nbytes), Event(gpu)
        gpu.cuMemcpyDtoHAsync(staging.address, address, nbytes, gpu.stream)
        self._in_flight.append((done.record(), staging))
        return _PinnedDownload(*self._in_flight[-1], host_view(staging, count, dtype.numpy))


class _PinnedDownload(Download):
    def __init__(self, event: Event, staging: Memory, view: NDArray[Any]) -> None:
        super().__init__(view)
        self._event, self._staging = event, staging

    def ready(self) -> bool:
        driver()
        return self._event.query()

    def result(self) -> NDArray[Any]:
        driver()
        self._event.wait()
        return self._array.copy()
