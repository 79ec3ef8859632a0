"""Values whose elements stay in a file until a flush or a read needs them.

They live on a device of their own, so the first flush that uses one moves it, as it would from
any other device. No kernel ever sees the file's pages: truncating a file discards even the
privately written pages of its mappings, and would take a trained parameter with it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from jitloom._engine.devices.base import Device, Plan
from jitloom._engine.devices.pool import Block, Memory, Pool
from jitloom._engine.errors import DeviceError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import Graph, row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import Value, computed

Reader: TypeAlias = Callable[[], NDArray[Any]]


class _FileDevice(Device):
    """Its blocks hold no bytes: the owner of each is the function that reads the elements."""

    name = "file"
    pool = Pool(name, lambda capacity: Block(0, capacity, None), limit=-1)

    def hold(self, read: Reader) -> Memory:
        return Memory(Block(0, 0, read), self.pool, finaliser=object)

    def plan(self, graph: Graph) -> Plan:
        raise DeviceError("A file cannot run kernels.")

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        snapshot = array.astype(dtype.numpy, order="C")
        return self.hold(lambda: snapshot)

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        elements: NDArray[Any] = memory.block.owner().reshape(count)
        return elements


_FILE = _FileDevice()


def mapped(read: Reader, type: ArrayType) -> Value:
    """The value that `read` gives, as an array of any strides and alignment, each time."""
    return computed(_FILE.hold(read), type, row_major(type), _FILE)
