"""One step of a CPU plan, before its sizes are known.

What the CPU's contraction routines have in common.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from jitloom._engine.backends.compiled import Argument
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.writer import header, short_name
from jitloom._engine.compiler.target import LibraryCall
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Axis, Index, hint, product

LaunchArgument: TypeAlias = "Argument | KernelSource"


@dataclass(frozen=True)
class Launch:
    """`source` defines `void KERNEL(const index_t *args, begin, end, void *scratch)`."""

    source: KernelSource
    arguments: list[LaunchArgument]
    """A `KernelSource` among them is passed as a function pointer."""
    tasks: Index
    work: Index
    """Roughly, in additions of one element. It decides how many threads are worth waking."""
    rearranges: bool = False
    """Whether it only rearranges one array, so that its result holds while that array does."""


TILE_ROWS = 6

Strided = tuple[tuple[Index, Index], ...]
"""An extent and a stride for each axis, outermost first."""


class CpuLibraryCall(LibraryCall, ABC):
    @abstractmethod
    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        """With an `epilogue`, the result goes to it, and is not stored."""


class Prepackable(CpuLibraryCall, ABC):
    """A routine that rearranges its second operand as it goes, unless that is done beforehand."""

    @property
    @abstractmethod
    def repeats(self) -> int:
        """About how many times it would rearrange each element."""

    @abstractmethod
    def packer(self, dtype: DType) -> tuple[CpuLibraryCall, Index] | None:
        """The routine that does it beforehand, and the size of its result. Given that as one more
        operand, this routine gives the same bits."""


def _tile_vectors() -> int:
    return 2 if instruction_set().registers == 16 else 4


def tile_columns(dtype: DType) -> int:
    return _tile_vectors() * instruction_set().lanes * 4 // dtype.itemsize


@cache
def library_source(
    files: tuple[str, ...], function: str, dtype: DType, **constants: int
) -> KernelSource:
    """A kernel that is `function` of `files`, which build on tile.h and pack.h."""
    name = short_name(dtype)
    macros = {
        "TILE_M": TILE_ROWS,
        "TILE_VECTORS": _tile_vectors(),
        "real": f"{name}_t",
        "vec": f"native_{name}",
        "FMA": f"FMA_{name}",
        **constants,
    }
    defines = "".join(f"#define {key} {value}\n" for key, value in macros.items())
    signature = f"void {NAME}(const index_t *args, index_t begin, index_t end, void *scratch)"
    prelude = (
        header("cpu/base.h", "index.h")
        + defines
        + header("cpu/microkernel.h", *(f"cpu/{file}" for file in files))
    )
    return KernelSource(
        f"{signature} {{\n    {function}(args, begin, end, scratch);\n}}\n", prelude
    )


def sink(result: Buffer, epilogue: Launch | None) -> list[LaunchArgument]:
    """The arguments that start a `sink_t`."""
    return [0, epilogue.source] if epilogue else [result, 0]


def size_of(axes: Strided) -> Index:
    return product(extent for extent, _ in axes)


def by_stride(axes: Sequence[Axis], strides: dict[Axis, Index]) -> list[Axis]:
    return sorted((a for a in axes if a.extent != 1), key=lambda a: -abs(hint(strides.get(a, 0))))


def strided(axes: Sequence[Axis], strides: dict[Axis, Index]) -> Strided:
    """Neighbours that run on in memory become one axis."""
    merged: list[tuple[Index, Index]] = []
    for axis in axes:
        extent, stride = axis.extent, strides.get(axis, 0)
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)
