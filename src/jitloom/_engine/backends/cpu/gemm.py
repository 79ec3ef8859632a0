"""The routines of gemm.h, and how their work is cut into tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitloom._engine.backends.compiled import Shifted
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import (
    TILE_ROWS,
    CpuLibraryCall,
    Launch,
    LaunchArgument,
    Prepackable,
    Strided,
    library_source,
    sink,
    size_of,
    tile_columns,
)
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Index, hint, product

BLOCK_ROWS = 192
BLOCK_COLUMNS = 128
BLOCK_DEPTH = 256
PACK_COLUMNS = 64


def _source(function: str, dtype: DType) -> KernelSource:
    return library_source(
        ("gemm.h",),
        function,
        dtype,
        BLOCK_M=BLOCK_ROWS,
        BLOCK_K=BLOCK_DEPTH,
        PACK_N=PACK_COLUMNS,
    )


@dataclass(frozen=True)
class Matrices:
    """Where a factor's elements lie. `free` is the rows of the left, or the right's columns."""

    batch: Strided
    free: Strided
    depth: Strided

    @property
    def arguments(self) -> list[Index]:
        groups = self.batch, self.free, self.depth
        return [n for axes in groups for n in (len(axes), *(x for pair in axes for x in pair))]


@dataclass(frozen=True)
class PackRhs(CpuLibraryCall):
    """The right factor, rearranged into the panels that `Multiply` streams through."""

    right: Matrices
    start: Index

    def size(self, dtype: DType) -> Index:
        right, tile = self.right, tile_columns(dtype)
        return size_of(right.batch + right.depth) * ceildiv(size_of(right.free), tile) * tile

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        right = self.right
        across = ceildiv(size_of(right.free), PACK_COLUMNS)
        return Launch(
            _source("pack_rhs", result.dtype),
            [Shifted(reads[0], self.start), result, *right.arguments],
            tasks=size_of(right.batch) * across * ceildiv(size_of(right.depth), BLOCK_DEPTH),
            work=result.size * 4,
            rearranges=True,
        )


@dataclass(frozen=True)
class Gemm(Prepackable):
    """The sum of the products of pairs of operands, which are all laid out alike."""

    left: Matrices
    right: Matrices
    starts: tuple[Index, ...]
    """For each operand, where its factor starts."""

    @property
    def repeats(self) -> int:
        return -(-hint(size_of(self.left.free)) // BLOCK_ROWS)

    def packer(self, dtype: DType) -> tuple[CpuLibraryCall, Index] | None:
        pack = PackRhs(self.right, self.starts[1])
        return (pack, pack.size(dtype)) if len(self.starts) == 2 else None

    @property
    def epilogue_space(self) -> tuple[Index, ...]:
        return size_of(self.left.batch), size_of(self.left.free), size_of(self.right.free)

    @property
    def operations(self) -> Index:
        return product(self.epilogue_space) * size_of(self.left.depth) * len(self.starts)

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        batch, rows, columns = self.epilogue_space
        left, right = self.left, self.right
        block_rows, block_columns = self._block(tile_columns(result.dtype))
        factors = [Shifted(*pair) for pair in zip(reads, self.starts, strict=False)]
        arguments: list[LaunchArgument] = [
            *sink(result, epilogue),
            *(block_rows, block_columns, int(self._gathers)),
            reads[-1] if len(reads) % 2 else 0,
            len(factors) // 2,
            *(factors[::2] + factors[1::2]),
            *left.arguments,
            *right.arguments,
            *(epilogue.arguments if epilogue else ()),
        ]
        return Launch(
            _source("gemm", result.dtype),
            arguments,
            tasks=batch * ceildiv(rows, block_rows) * ceildiv(columns, block_columns),
            work=batch * rows * columns * (size_of(left.depth) * (len(factors) // 2) + 8),
        )

    @property
    def _gathers(self) -> bool:
        return bool(self.left.depth) and self.left.depth[-1][1] != 1

    def _block(self, tile: int) -> tuple[int, int]:
        """Even blocks, as large as the caches allow while every thread still gets several."""
        batch, rows, columns = self.epilogue_space
        tall = hint(rows) if isinstance(rows, int) else max(hint(rows), BLOCK_ROWS)
        wide = hint(columns) if isinstance(columns, int) else max(hint(columns), BLOCK_COLUMNS)
        depth = size_of(self.left.depth) * (len(self.starts) // 2)
        # A shallow block can be wider in the same cache, and a wider one shares its gathering.
        widening = min(BLOCK_DEPTH // depth, 8) if isinstance(depth, int) else 1
        widest = BLOCK_COLUMNS * max(widening, 1 + self._gathers)
        down, across = -(-tall // BLOCK_ROWS), -(-wide // widest)
        threads = thread_count()
        while threads > 1 and (tasks := hint(batch) * down * across) < 8 * threads:
            if tasks >= 2 * threads and tasks % threads == 0:
                break
            can_lower, can_narrow = tall // down > 8 * TILE_ROWS, wide // across > 2 * tile
            # Each block down reads all of the right factor, and each across all of the left.
            if can_lower and (not can_narrow or tall // down > wide // across):
                down += 1
            elif can_narrow:
                across += 1
            else:
                break
        return -(-tall // (down * TILE_ROWS)) * TILE_ROWS, -(-wide // (across * tile)) * tile
