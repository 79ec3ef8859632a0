"""The steps of a CUDA plan: a library call, a loop's marker, a kernel or a user's code."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jitloom._engine.backends.base import run_external
from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.codegen.simt import write_cuda
from jitloom._engine.compiler.codegen.writer import (
    Argument,
    FaultRecord,
    Shifted,
)
from jitloom._engine.compiler.graph_passes.contraction import Contraction
from jitloom._engine.compiler.loop_passes.rounds import LoopMarker
from jitloom._engine.compiler.loop_passes.simt_schedule import SimtSchedule
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.external import External, extents_of
from jitloom._engine.ir.node import LibraryCall


@cache
def prelude(*extra: str) -> str:
    """Index arithmetic is there in 32 and in 64 bits, and each kernel picks its namespace."""
    widths = {"narrow": 32, "wide": 64}
    spaces = "".join(
        f"namespace {name} {{\ntypedef i{bits}_t index_t;\ntypedef u{bits}_t uindex_t;\n"
        f"{header('index.h')}}}\n"
        for name, bits in widths.items()
    )
    return header("cuda/base.cuh") + spaces + header("scalar.h", "cuda/ops.cuh", *extra)


@dataclass(frozen=True)
class KernelStep:
    """Every parameter of the kernel is 8 bytes wide."""

    source: KernelSource
    arguments: list[Argument]
    blocks: Index
    threads: int


_ALPHA_BETA: dict[bool, ctypes.Array[Any]] = {
    False: (ctypes.c_float * 2)(1, 0),
    True: (ctypes.c_double * 2)(1, 0),
}


def one_and_zero(dtype: DType) -> tuple[int, int]:
    """The host addresses of the alpha and beta that make a library overwrite its result."""
    pair = _ALPHA_BETA[dtype is FLOAT64]
    return ctypes.addressof(pair), ctypes.addressof(pair) + ctypes.sizeof(pair) // 2


def allows_tf32(contraction: Contraction) -> bool:
    return SETTINGS.cudnn_allow_tf32 if contraction.has_tf32_factor else SETTINGS.allow_tf32


class Prepared(NamedTuple):
    call: Callable[..., None]
    """Queues the work, given the address of each operand, of the result, and of the workspace."""
    workspace_bytes: int


class CudaLibraryCall(LibraryCall, ABC):
    can_be_captured = True
    """Whether a CUDA graph may replay the call."""

    @property
    def sizes(self) -> list[Index]:
        """What `prepare` needs as plain numbers."""
        return []

    @abstractmethod
    def prepare(self, sizes: Sequence[int]) -> Prepared: ...

    def addresses(self, operands: Sequence[Buffer], result: Buffer) -> list[Argument]:
        return [*operands, result]


@dataclass(frozen=True)
class LibraryStep:
    call: CudaLibraryCall
    arguments: list[Argument]


@dataclass(frozen=True)
class MarkerStep:
    """The host opens a loop, or runs its later rounds."""

    marker: LoopMarker
    first_slot: int
    """In the frame, of its cursors."""

    @property
    def arguments(self) -> list[Argument]:
        """Each cursor's first and second address, and its step."""
        cursors = self.marker.cursors
        return [x for c in cursors for x in (Shifted(*c.first), Shifted(*c.second), c.step)]


@dataclass(frozen=True)
class _ExternalCall(CudaLibraryCall):
    key: int
    origin: int
    extents: tuple[Index, ...]

    can_be_captured = False  # its host code runs at each call

    @property
    def sizes(self) -> list[Index]:
        return list(self.extents)

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        def call(fault_record: int, *addresses: int) -> None:
            if not (fault_record and _has_faulted(fault_record)):
                run_external(self.key, self.origin, addresses[:-1], sizes, on_gpu=True)

        return Prepared(call, 0)


def _has_faulted(fault_record: int) -> bool:
    gpu, check = driver(), ctypes.c_int64()
    gpu.cuMemcpyDtoHAsync(ctypes.addressof(check), fault_record, 8, gpu.stream)
    gpu.synchronize()
    return bool(check.value)


def external_step(extern: ExternCall, call: External, *, has_checks: bool) -> LibraryStep:
    """After a failed check its operands may be garbage, so it waits to know of one."""
    step = _ExternalCall(call.key, extern.node.origin, tuple(extents_of(extern.node)))
    return LibraryStep(step, [FaultRecord if has_checks else 0, *extern.reads, *extern.extras])


def nest_step(schedule: SimtSchedule) -> KernelStep:
    text, arguments = write_cuda(schedule, NAME)
    blocks = ceildiv(schedule.rows, schedule.rows_per_block)
    return KernelStep(KernelSource(text, prelude()), arguments, blocks, schedule.threads)
