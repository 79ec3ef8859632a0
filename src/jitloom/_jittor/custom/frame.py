"""Pass arrays to compiled C++ and take them back. The structures mirror those in host.h."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_char, c_char_p, c_double, c_int64, c_void_p
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import Shape

MAX_RANK = 16

OutputType: TypeAlias = tuple[Shape, DType]


class Array(NamedTuple):
    """Row-major. A negative extent of an output is an upper bound, which the code must fix."""

    memory: Memory
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return capacity_of(self.shape) * self.dtype.itemsize


def capacity_of(shape: Shape) -> int:
    return abs(math.prod(shape))


def index_type(shapes: Sequence[Shape]) -> str:
    """Jittor's code takes index_t for an int, so it is one wherever that is enough."""
    return "int" if all(capacity_of(shape) < 1 << 31 for shape in shapes) else "long long"


class Descriptor(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        *((name, c_int64) for name in ("num", "size", "capacity", "is_shaped", "rank")),
        ("extents", c_int64 * MAX_RANK),
        ("dtype", c_char * 32),
    )

    def describe(self, array: Array) -> None:
        if len(array.shape) > MAX_RANK:
            raise ShapeError(f"Custom code takes up to {MAX_RANK} axes, not {len(array.shape)}.")
        self.address, self.dtype = array.memory.address, array.dtype.name.encode()
        self.num = self.capacity = capacity_of(array.shape)
        self.size = array.nbytes
        self.is_shaped, self.rank = min(array.shape, default=0) >= 0, len(array.shape)
        self.extents[: self.rank] = [abs(extent) for extent in array.shape]

    @property
    def shape(self) -> Shape:
        return tuple(self.extents[: self.rank])


class _Frame(ctypes.Structure):
    _fields_ = (
        ("vars", c_void_p),
        ("length", c_int64),
        ("keys", POINTER(c_char_p)),
        ("values", POINTER(c_double)),
        ("context", c_void_p),
        ("error", c_char * 2048),
    )


_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, POINTER(_Frame))


def descriptors(arrays: Sequence[Array]) -> ctypes.Array[Descriptor]:
    table = (Descriptor * len(arrays))()
    for descriptor, array in zip(table, arrays, strict=True):
        descriptor.describe(array)
    return table


def with_final_shapes(
    who: str, table: Sequence[Descriptor], inputs: Sequence[Array], outputs: Sequence[Array]
) -> list[Array]:
    """The outputs as the code left them. `table` describes the inputs and then the outputs."""
    for number, array in enumerate(inputs):
        if table[number].shape != array.shape:
            raise ShapeError(f"{who} changed the shape of input {number}; only an output's can.")
    described = table[len(inputs) :]
    if not all(each.is_shaped for each in described):
        raise ShapeError(
            f"{who} left an output with a negative extent.",
            hint="That is only an upper bound; fix it with out->set_shape({n}).",
        )
    return [a._replace(shape=d.shape or (1,)) for a, d in zip(outputs, described, strict=True)]


def enter(
    who: str,
    address: int,
    table: ctypes.Array[Descriptor] | None = None,
    data: Mapping[str, float] | None = None,
    context: Any = None,
) -> None:
    """Call an entry point with the GIL released, and raise what it throws."""
    frame = _Frame(
        vars=None if table is None else ctypes.addressof(table),
        context=None if context is None else ctypes.addressof(context),
    )
    if data:
        frame.length = len(data)
        frame.keys = (c_char_p * len(data))(*[key.encode() for key in data])
        frame.values = (c_double * len(data))(*data.values())
    if _ENTRY(address)(frame):
        raise JitloomError(f"{who} failed: {frame.error.decode(errors='replace')}")


@contextmanager
def profiled(
    name: str, source: str, inputs: Sequence[Array], outputs: Sequence[Array]
) -> Iterator[None]:
    """Count the block as one kernel launch, and time it for the profiler."""
    COUNTERS.launches += 1
    observer = SETTINGS.observer
    if observer is None:
        yield
        return
    start = time.perf_counter_ns()
    yield
    elapsed = time.perf_counter_ns() - start
    read, written = (sum(each.nbytes for each in arrays) for arrays in (inputs, outputs))
    observer([KernelTiming(name, source, elapsed, read, written, operations=0)])
