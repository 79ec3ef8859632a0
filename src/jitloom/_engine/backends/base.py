"""The backend interface: a `Device` compiles a graph to a `Plan`, which is bound and run."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.memory import HOST_POOL, Memory, Pool
from jitloom._engine.errors import DeviceError, DomainError
from jitloom._engine.ir.checks import NO_SIZE
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.external import EXTERNAL_FUNCTIONS
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType, Shape
from jitloom._engine.purity import opaque

LOCK = threading.RLock()
"""The one lock under which threads flush, and write to tensors.

Transfers take it too, or a flush that captures a CUDA graph would capture them.
"""
os.register_at_fork(
    before=LOCK.acquire,
    after_in_parent=LOCK.release,
    after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)

Commit: TypeAlias = Callable[[list[Memory]], None]
Run: TypeAlias = Callable[[list[Any], Commit], None]
"""Takes a `Memory` for each input, or the number itself for a weak one.

It calls `commit` with the outputs as soon as an input may have been overwritten, even if an
interrupt arrives just then. If one arrives during `commit`, it calls that once more.
"""


class CheckFailure(Exception):  # noqa: N818 - the runtime turns it into the error that users see
    """A run-time check failed: an index is out of range, or an element outside an op's domain."""

    def __init__(self, origin: int, what: str, value: int, size: int) -> None:
        self.origin, self._is_index = origin, size != NO_SIZE
        out_of_range = f"{what} {value} is out of range for size {size}"
        super().__init__(out_of_range if self._is_index else what)

    def error(self, op: object, place: str) -> Exception:
        if self._is_index:
            return IndexError(f"{op}: {self}, at {place}.")
        return DomainError(f"{str(self).removesuffix('.')}, at {place}.")


class ExternalFailure(CheckFailure):
    """A user's own code has raised `cause`."""

    def __init__(self, origin: int, cause: Exception) -> None:
        super().__init__(origin, str(cause), 0, NO_SIZE)
        self._cause = cause

    def error(self, op: object, place: str) -> Exception:
        self._cause.add_note(f"It was called at {place}.")
        return self._cause


def run_external(
    key: int, origin: int, addresses: Sequence[int], extents: Sequence[int], *, on_gpu: bool
) -> None:
    try:
        EXTERNAL_FUNCTIONS[key].run(addresses, extents, on_gpu=on_gpu)
    except Exception as error:
        raise ExternalFailure(origin, error.with_traceback(None)) from None


class KernelText(NamedTuple):
    source: str
    origins: frozenset[int]
    schedule: object = None
    library_call: object = None


class Plan(ABC):
    """A compiled graph, valid for all sizes that satisfy its guards."""

    orders: list[Order]
    """The layout of each output."""

    @property
    @abstractmethod
    def kernels(self) -> list[KernelText]: ...

    @abstractmethod
    def temporary_bytes(self, sizes: Sequence[int]) -> int: ...

    @abstractmethod
    def bind(self, sizes: Sequence[int]) -> Run:
        """Compile if need be, and work out all that depends on the sizes."""


class HostKernel(NamedTuple):
    """A device's own kernel for a host op on matrices."""

    run: Run
    """Its last output has a byte for each matrix, set for those that it leaves to the host op."""
    orders: list[Order]
    """The layout in which it needs each operand."""
    results: list[tuple[ArrayType, Order]]
    batch: Shape


class Download:
    """An asynchronous copy to the host."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def ready(self) -> bool:
        return True

    def result(self) -> NDArray[Any]:
        """Wait for the copy. The caller owns the flat array."""
        return self._array


@opaque
class Device(ABC):
    name: str
    pool: Pool
    count = 1
    """How many of its kind the machine has."""
    fuses_attention = False
    """Whether its float32 attention stores no weights, and so needs no division into blocks."""

    def check_available(self) -> None:  # noqa: B027 - most devices are always there
        """Raise `DeviceError`, with the remedy, if plans can be made but not run."""

    @abstractmethod
    def plan(self, graph: Graph) -> Plan: ...

    def compile(self, plans: Iterable[Plan]) -> None:  # noqa: B027 - binding compiles what is left
        """Compile the kernels of several plans together, where that is quicker."""

    @abstractmethod
    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        """A row-major copy of `array`, cast to `dtype`."""

    @abstractmethod
    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        """The elements as a flat array, which may be a view that lasts only as long as `memory`."""

    def host_kernel(
        self,
        name: str,
        layouts: Sequence[tuple[ArrayType, Order]],
        settings: dict[str, Any],
        by_columns: bool,
    ) -> HostKernel | None:
        """For real operands of one dtype, and results that lie `by_columns` or else by rows."""
        return None

    def read_async(self, memory: Memory, dtype: DType, count: int) -> Download:
        """`read`, without waiting for the device."""
        return Download(self.read(memory, dtype, count).copy())

    def synchronize(self) -> None:  # noqa: B027 - most devices finish before they return
        """Wait for the work that has been started."""

    def release_cache(self) -> None:
        self.pool.release()


class HostDevice(Device, ABC):
    """A device whose arrays are in this process's own memory."""

    pool = HOST_POOL

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        np.ndarray(array.shape, dtype.numpy, memory.block.owner)[...] = array
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return np.ndarray(count, dtype.numpy, memory.block.owner)


_EMPTY: frozenset[Any] = frozenset()


class NoDataError(DeviceError, NotImplementedError, TypeError):
    """PyTorch raises one or another of these, by the way in which the elements are asked for."""


def no_data(*args: Any, **keywords: Any) -> NoReturn:
    raise NoDataError(
        "Cannot copy out of meta tensor; no data! It has only a shape and a dtype.",
        hint="Give a module memory with to_empty(), or with load_state_dict(assign=True).",
    )


class _Meta(Device):
    """The device of values that have a type and no elements."""

    name = "meta"
    pool: Any = None
    plan = upload = read = no_data

    def __init__(self) -> None:
        self.is_in_use = False
        """Whether any of its users is alive. Until then, ops need not look for its values."""
        self._users: set[ref[Any]] = set()

    def add_user(self, user: object) -> None:
        self._users.add(ref(user, self._remove_user))
        self.is_in_use = True

    def _remove_user(self, user: ref[Any]) -> None:
        self._users.discard(user)
        self.is_in_use = self._users != _EMPTY  # with no call, at which threads could switch


META = _Meta()
