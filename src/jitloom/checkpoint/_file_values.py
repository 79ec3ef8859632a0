"""Values whose elements are still in a file.

They live on a device of their own, so the first flush that uses one moves it, as it would from
any other device. No kernel ever sees the file's pages: truncating a file discards even the
privately written pages of its mappings, and would take a trained parameter with it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK, Device, Plan
from jitloom._engine.backends.memory import Block, Memory, Pool
from jitloom._engine.errors import DeviceError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import opaque
from jitloom._engine.runtime.value import Value, computed

Fill: TypeAlias = Callable[[NDArray[Any]], object]
"""Writes the elements to a flat array, in row-major order."""

_BYTES_FOR_A_THREAD = 16 << 20
_MOST_THREADS = 8


class _FileDevice(Device):
    """Its blocks hold no bytes: the owner of each is the function that reads the elements."""

    name = "file"
    pool = Pool(name, lambda capacity: Block(0, capacity, None), limit=-1)

    def hold(self, fill: Fill) -> Memory:
        return Memory(Block(0, 0, fill), self.pool, finaliser=object)

    def plan(self, graph: Graph) -> Plan:
        raise DeviceError("A file cannot run kernels.")

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        snapshot = array.astype(dtype.numpy, order="C").reshape(-1)
        return self.hold(lambda out: np.copyto(out, snapshot))

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        memory.block.owner(elements := np.empty(count, dtype.numpy))
        return elements


_FILE = _FileDevice()


@opaque
class Loader:
    """Makes the values of one load, and can then read them all."""

    def __init__(self) -> None:
        self._made: list[ref[Value]] = []

    def value(self, fill: Fill, type: ArrayType) -> Value:
        value = computed(_FILE.hold(fill), type, row_major(type), _FILE)
        self._made.append(ref(value))
        return value

    def read_all(self) -> None:
        """Straight into the host's memory, after which they owe nothing to their file."""
        host = device_named("cpu")
        with LOCK:
            values = [x for each in self._made if (x := each()) is not None and x.device is _FILE]
            fills: dict[Value, Fill] = {value: value.memory.block.owner for value in values}
        sizes = [math.prod(value.type.shape) * value.type.dtype.itemsize for value in values]
        memories = [host.pool.allocate(nbytes) for nbytes in sizes]

        def read(value: Value, memory: Memory) -> tuple[Value, Memory]:
            fills.pop(value)(host.read(memory, value.type.dtype, math.prod(value.type.shape)))
            return value, memory

        with _mapper(min(sum(sizes) // _BYTES_FOR_A_THREAD, _MOST_THREADS)) as each:
            for value, memory in each(read, values, memories):
                with LOCK:
                    if value.device is _FILE:  # or another thread's flush has needed it
                        value.memory, value.device = memory, host


@contextmanager
def _mapper(most_threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map`. Reading and checksums release the GIL, so threads pay."""
    from jitloom._engine.backends.cpu.host import thread_count  # noqa: PLC0415 - slow to import

    threads = min(most_threads, thread_count())
    if threads < 2 or not threading.main_thread().is_alive():  # exit handlers get no threads
        yield map
        return
    from concurrent.futures import ThreadPoolExecutor  # noqa: PLC0415 - slow to import

    pool = ThreadPoolExecutor(threads)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
