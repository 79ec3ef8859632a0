"""The steps of a CUDA plan: a generated kernel, or a library call."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import Argument
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.expr import Index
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


class Prepared(NamedTuple):
    call: Callable[..., None]
    """Queues the work, given the address of each operand, of the result, and of the workspace."""
    workspace_bytes: int


class CudaLibraryCall(LibraryCall, ABC):
    can_be_captured = True
    """Whether a CUDA graph may replay the call."""

    @property
    @abstractmethod
    def sizes(self) -> list[Index]:
        """What `prepare` needs as plain numbers."""

    @abstractmethod
    def prepare(self, sizes: Sequence[int]) -> Prepared: ...

    def addresses(self, operands: Sequence[Buffer], result: Buffer) -> list[Argument]:
        return [*operands, result]


@dataclass(frozen=True)
class LibraryStep:
    call: CudaLibraryCall
    arguments: list[Argument]
