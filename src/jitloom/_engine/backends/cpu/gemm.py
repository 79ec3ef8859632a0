"""The library calls of gemm.h and streaming_gemm.h, their tasks, and the pass that merges them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import (
    TILE_M,
    Launch,
    LaunchArgument,
    Pack,
    Prepackable,
    Strided,
    Unpack,
    is_dense,
    library_source,
    microkernel,
    output_arguments,
    size_of,
    tile_n,
)
from jitloom._engine.backends.cpu.microkernels import MicroKernel
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import Shifted
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv, floordiv, maximum, minimum, mod
from jitloom._engine.ir.elementwise import ADD
from jitloom._engine.ir.expr import Index, hint, product
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import Reindex

BLOCK_M = 192
BLOCK_N = 128
BLOCK_K = 256
"""In steps of the micro-kernel."""
PACK_N = 64
PACKED_M = 8
STREAMED_M, MIN_STREAMED_M = 264, 24
MIN_STREAMED_K = 64
MIN_STREAMED_RUN = 16
"""In steps, of the elements of K that lie side by side in the lhs."""
MAX_MERGED = 64


def _source(function: str, kernel: MicroKernel) -> KernelSource:
    sizes = {"BLOCK_M": BLOCK_M, "BLOCK_K": BLOCK_K, "PACK_N": PACK_N, "PACKED_M": PACKED_M}
    files = ("gemm.h", "streaming_gemm.h") if function == "streaming_gemm" else ("gemm.h",)
    return library_source(files, function, kernel, STREAMED_M=STREAMED_M, **sizes)


class Matrices(NamedTuple):
    """Where an operand's elements lie. `free` is M for the lhs, and N for the rhs."""

    batch: Strided
    free: Strided
    k: Strided

    @property
    def arguments(self) -> list[Index]:
        return [word for axes in self for word in (len(axes), *chain(*axes))]


@dataclass(frozen=True)
class PackRhs(Pack):
    """The rhs, packed into the panels that `Gemm` streams through.

    The result has the accumulator's dtype, and holds the bits of the factors.
    """

    kernel: MicroKernel
    rhs: Matrices
    start: Index

    @property
    def steps(self) -> Index:
        return ceildiv(size_of(self.rhs.k), self.kernel.k_group)

    @property
    def size(self) -> Index:
        rhs, tile = self.rhs, tile_n(self.kernel.accumulator)
        per_step = tile // 2 if self.kernel.widens_rhs else tile
        return size_of(rhs.batch) * self.steps * ceildiv(size_of(rhs.free), tile) * per_step

    def inverse(self, size: Index) -> Unpack | None:
        return partial(_unpack_rhs, self.kernel) if is_dense(chain(*self.rhs), size) else None

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        rhs = self.rhs
        across = ceildiv(size_of(rhs.free), PACK_N)
        return Launch(
            _source("pack_rhs", self.kernel),
            [Shifted(reads[0], self.start), result, *rhs.arguments],
            tasks=size_of(rhs.batch) * across * ceildiv(self.steps, BLOCK_K),
            work=self.size * 4,
        )


def _unpack_rhs(kernel: MicroKernel, arguments: Sequence[int], packed: Any, plain: Any) -> None:
    words, dtype = iter(arguments[1:]), np.dtype(f"u{kernel.rhs.itemsize}")
    groups = [[(next(words), next(words)) for _ in range(next(words))] for _ in Matrices._fields]
    batch, n, k = (math.prod(extent for extent, _ in axes) for axes in groups)
    shape, strides = zip(*chain(*groups), strict=True)
    tile, group = tile_n(kernel.accumulator), kernel.k_group
    panels = np.ndarray((batch, -(-n // tile), -(-k // group), tile, group), dtype, packed)
    matrices = panels.swapaxes(2, 3).reshape(batch, panels.shape[1] * tile, -1)[:, :n, :k]
    steps = [stride * dtype.itemsize for stride in strides]
    np.ndarray(shape, dtype, plain, strides=steps)[...] = matrices.reshape(shape)


@dataclass(frozen=True)
class Gemm(Prepackable):
    """The sum of the products of pairs of operands, which are all laid out alike."""

    kernel: MicroKernel
    lhs: Matrices
    rhs: Matrices
    starts: tuple[Index, ...]
    """The offset of each operand's first element."""
    skips_padding: bool = False
    """Whether a -0 in the lhs is padding, which is not multiplied; see `Factor`."""
    may_be_weight: bool = True
    streams_rhs: bool = False
    """Whether the rhs is one large weight, which comes from memory."""

    @property
    def repeats(self) -> int:
        return -(-hint(size_of(self.lhs.free)) // (STREAMED_M if self._streams else BLOCK_M))

    def prepack_call(self) -> Pack | None:
        return PackRhs(self.kernel, self.rhs, self.starts[1]) if len(self.starts) == 2 else None

    @property
    def epilogue_space(self) -> tuple[Index, ...]:
        return size_of(self.lhs.batch), size_of(self.lhs.free), size_of(self.rhs.free)

    @property
    def operations(self) -> Index:
        return product(self.epilogue_space) * size_of(self.lhs.k) * len(self.starts)

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        batch, m, n = self.epilogue_space
        group, tile = self.kernel.k_group, tile_n(result.dtype)
        factors = [Shifted(*pair) for pair in zip(reads, self.starts, strict=False)]
        operands: list[LaunchArgument] = [
            *output_arguments(result, epilogue),
            reads[-1] if len(reads) % 2 else 0,
            len(factors) // 2,
            *(factors[::2] + factors[1::2]),
            *self.lhs.arguments,
            *self.rhs.arguments,
            *(epilogue.arguments if epilogue else ()),
        ]
        # Reading the rhs takes as long as some rows do.
        work = batch * (m + TILE_M * self.streams_rhs) * n * (self._steps + 8)
        if self._streams:
            down = self._streamed_blocks(tile)
            source = _source("streaming_gemm", self.kernel)
            return Launch(source, [down, *operands], batch * down * ceildiv(n, tile), work)
        block_m, block_n = self._block(tile)
        variant = (PACKED_M * group, TILE_M) if self._packs_lhs else (group,)
        settings = int(self.skips_padding), block_m, block_n, int(self._packs_lhs)
        return Launch(
            _source("gemm", self.kernel),
            [microkernel(self.kernel, *variant), *settings, *operands],
            tasks=batch * ceildiv(m, block_m) * ceildiv(n, block_n),
            work=work,
        )

    @property
    def _streams(self) -> bool:
        """Whether it suits streaming_gemm.h. With a small K, wide rows of results matter more."""
        if self._packs_lhs or self.skips_padding or len(self.starts) > 2:
            return False
        has_runs = self.lhs.k and hint(self.lhs.k[-1][0]) >= MIN_STREAMED_RUN * self.kernel.k_group
        is_deep = self.streams_rhs or hint(self._steps) >= MIN_STREAMED_K
        return bool(has_runs and is_deep and self.rhs.free)

    def _streamed_blocks(self, tile: int) -> Index:
        """Of rows. Each reads all of the rhs, so there are more only to give every thread work."""
        batch, m, n = self.epilogue_space
        across, threads = hint(batch * ceildiv(n, tile)), thread_count()
        down = least = -(-hint(m) // STREAMED_M)
        while down * across < 4 * threads and down * across % threads:
            down += 1
        wanted = minimum(down, floordiv(m, MIN_STREAMED_M)) if down > least else 0
        return maximum(ceildiv(m, STREAMED_M), wanted)

    @property
    def _steps(self) -> Index:
        return ceildiv(size_of(self.lhs.k) * (len(self.starts) // 2), self.kernel.k_group)

    @property
    def _packs_lhs(self) -> bool:
        """Unless the elements of every step are known to lie side by side."""
        extent, stride = self.lhs.k[-1] if self.lhs.k else (1, 1)
        return stride != 1 or mod(extent, self.kernel.k_group) != 0

    def _block(self, tile: int) -> tuple[int, int]:
        """Even blocks, as large as the caches allow while every thread still gets several."""
        batch, m, n = self.epilogue_space
        tall = hint(m) if isinstance(m, int) else max(hint(m), BLOCK_M)
        wide = hint(n) if isinstance(n, int) else max(hint(n), BLOCK_N)
        k = self._steps
        # With a small K a block can be wider in the same cache, and a wider one shares its lhs.
        widening = min(BLOCK_K // k, 8) if isinstance(k, int) else 1
        widest = BLOCK_N * max(widening, 1 + self._packs_lhs)
        down, across = -(-tall // BLOCK_M), -(-wide // widest)
        threads = thread_count()
        while threads > 1 and (tasks := hint(batch) * down * across) < 8 * threads:
            if tasks >= 2 * threads and tasks % threads == 0:
                break
            can_lower, can_narrow = tall // down > 8 * TILE_M, wide // across > 2 * tile
            # Each block down reads all of the rhs, and each across all of the lhs.
            if can_lower and (not can_narrow or tall // down > wide // across):
                down += 1
            elif can_narrow:
                across += 1
            else:
                break
        return -(-tall // (down * TILE_M)) * TILE_M, -(-wide // (across * tile)) * tile


def merge_gemms(graph: Graph) -> Graph:
    """Make one GEMM of a sum of those with a small K, as an unrolled loop's weight gradient is."""
    if sum(map(_has_small_k, graph.nodes)) < 2:
        return graph
    readers = graph.readers()
    shared: set[Node] = set()

    def merged(a: Node, b: Node) -> Node | None:
        first, second = a.primitive, b.primitive
        if a in shared or b in shared or a is b or a.type is not b.type:
            return None
        if isinstance(first, Reindex) and first == second and len(a.args) == 1:
            inner = merged(a.args[0], b.args[0])
            return None if inner is None else Node(first, (inner,), a.type)
        if not (isinstance(first, Gemm) and isinstance(second, Gemm) and _has_small_k(a)):
            return None
        both = replace(first, starts=first.starts + second.starts)
        fits = replace(second, starts=both.starts) == both and len(both.starts) <= 2 * MAX_MERGED
        return Node(both, a.args + b.args, a.type) if fits else None

    def summed(a: Node, b: Node) -> Node | None:
        result = merged(a, b)
        if result is None and a.primitive is ADD and a not in shared:
            last = merged(a.args[1], b)
            return None if last is None else Node(ADD, (a.args[0], last), a.type)
        return result

    def rule(node: Node, old: Node) -> Node:
        result = summed(*node.args) if node.primitive is ADD else None
        result = node if result is None else result
        if len(readers[old]) > 1:
            shared.add(result)
        return result

    return graph.rewritten(rule)


def _has_small_k(node: Node) -> bool:
    """Whether its factors are smaller than its result, so that keeping them longer costs little."""
    gemm = node.primitive
    if not isinstance(gemm, Gemm):
        return False
    _, m, n = map(hint, gemm.epilogue_space)
    return hint(size_of(gemm.lhs.k)) * (m + n) <= m * n
