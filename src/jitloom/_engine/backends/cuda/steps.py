"""The steps of a CUDA plan: a kernel of our own, or a call into a library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from jitloom._engine.backends.building import Source
from jitloom._engine.backends.c_writer import header
from jitloom._engine.backends.compiled import Argument
from jitloom._engine.compiler.target import Routine
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.sizes import as_size

INT32_LIMIT = (1 << 31) - (1 << 20)
"""Leaves room for the last block's threads to count past the end."""


def fits_int32(*sizes: Index) -> bool:
    """Leaves a guard on any size that is symbolic."""
    return all(as_size(size) < INT32_LIMIT for size in sizes)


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

    source: Source
    arguments: list[Argument]
    blocks: Index
    threads: int


class Prepared(NamedTuple):
    call: Callable[..., None]
    """Queues the work, given the address of each operand, of the result, and of the workspace."""
    workspace_bytes: int


class LibraryRoutine(Routine, ABC):
    can_be_captured = True
    """Whether a graph may replay the call."""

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
    routine: LibraryRoutine
    arguments: list[Argument]
