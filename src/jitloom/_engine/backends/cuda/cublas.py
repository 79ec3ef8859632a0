"""Lower contractions to cuBLAS's strided batched GEMM, and offer convolutions to cuDNN."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from jitloom._engine.backends.cuda.cudnn import as_convolution
from jitloom._engine.backends.cuda.driver import Library, Resource, driver
from jitloom._engine.backends.cuda.steps import CudaLibraryCall, Prepared, allows_tf32, one_and_zero
from jitloom._engine.compiler.codegen.writer import Argument, Shifted
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.rewrites import col2im, split_k
from jitloom._engine.compiler.loop_passes.simt_schedule import fits_int32
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import is_nonnegative
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from jitloom._engine.ir.expr import Axis, Index, extents_of, hint, volume
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reindex

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
WORKSPACE_BYTES = 32 << 20
"""What NVIDIA recommends for Hopper. With one of our own, a graph captures no allocation."""

_MATRIX = [c_void_p, c_int, c_int, c_longlong]  # address, data type, leading dimension, stride
_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasGemmStridedBatchedEx": [
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),
        *(c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX),
        *(c_int, c_int, c_int),
    ],
}


class Cublas(Library):
    out_of_memory = (3,)

    def __init__(self) -> None:
        super().__init__("cublas", "nvidia-cublas", _SIGNATURES, "cublasGetStatusString")
        gpu, self.handle = driver(), c_void_p()
        self._workspace = Resource(gpu, gpu.cuMemAlloc(WORKSPACE_BYTES), "cuMemFree")
        self.cublasCreate_v2(ctypes.pointer(self.handle))
        self.cublasSetStream_v2(self.handle, int(gpu.stream))  # which resets the workspace
        self.cublasSetWorkspace_v2(self.handle, int(self._workspace.handle), WORKSPACE_BYTES)
        self.cublasSetMathMode(self.handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)


cublas = cache(Cublas)


class Matrix(NamedTuple):
    """A GEMM operand. Either K or its other axis has stride 1."""

    start: Index
    strides: tuple[Index, Index]
    """The leading dimension, and the stride of the batch."""
    is_k_major: bool


@dataclass(frozen=True)
class Gemm(CudaLibraryCall):
    """result[batch, m, n], row-major."""

    batch: Index
    m: Index
    n: Index
    k: Index
    left: Matrix
    right: Matrix
    operand_type: DType
    result_type: DType
    tf32: bool

    @property
    def operations(self) -> Index:
        return self.batch * self.m * self.n * self.k * 2

    @property
    def sizes(self) -> list[Index]:
        return [self.batch, self.m, self.n, self.k, *self.left.strides, *self.right.strides]

    def addresses(self, operands: Sequence[Buffer], result: Buffer) -> list[Argument]:
        left, right = operands
        return [Shifted(left, self.left.start), Shifted(right, self.right.start), result]

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        batch, m, n, k, *strides = sizes
        library, operand_type = cublas(), _DATA_TYPES[self.operand_type]
        compute = _COMPUTE_32F_FAST_TF32 if self.tf32 else _COMPUTE_32F
        compute = _COMPUTE_64F if self.operand_type is FLOAT64 else compute
        one, zero = one_and_zero(self.operand_type)
        # cuBLAS is column-major, so it computes the transposed result: right comes first.
        problem = library.handle, int(self.right.is_k_major), int(not self.left.is_k_major), n, m, k
        a, b = (operand_type, *strides[2:]), (operand_type, *strides[:2])
        c = _DATA_TYPES[self.result_type], n, m * n
        gemm, options = library.cublasGemmStridedBatchedEx, (batch, compute, _DEFAULT_ALGORITHM)

        def call(left: int, right: int, result: int, _workspace: int) -> None:
            gemm(*problem, one, right, *a, left, *b, zero, result, *c, *options)

        return Prepared(call, 0)


Axes = Sequence[Axis]

TILE = 128
MIN_TILES = 256
MIN_SPLIT_K = 1024
MIN_SPLITS = 32
"""Split-K: a long K with few output tiles is cut into slices, which fill the GPU as a batch."""


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    """A matrix-vector product is left to a loop nest, which can fuse."""
    taps = tuple(window.tap for window in contraction.windows)
    groups = contraction.m, contraction.n, contraction.k + taps
    sizes = map(volume, (contraction.batch, *groups))
    if min(map(extent_hint, groups)) < 2 or not fits_int32(*sizes):
        return None
    left, right, dtype = contraction.lhs, contraction.rhs, contraction.dtype
    if left.node.dtype is not right.node.dtype:
        contraction = replace(contraction, lhs=left.cast(dtype), rhs=right.cast(dtype))
    if left.is_windowed or contraction.windows:
        result = as_convolution(contraction)
        if result is not None:
            return result
    if contraction.windows:
        return col2im(contraction, lambda columns: _as_gemm(columns, layouts))
    batch, m, n, k = contraction.hints
    tiles = batch * -(-m // TILE) * -(-n // TILE)
    splits = min(MIN_TILES // tiles, k // MIN_SPLIT_K)
    if left.is_windowed or splits < MIN_SPLITS:
        return _as_gemm(contraction, layouts)
    return split_k(contraction, splits, layouts, lambda part: _as_gemm(part, layouts))


def _as_gemm(contraction: Contraction, layouts: Layouts) -> Node:
    left, right = contraction.lhs, contraction.rhs

    def in_memory_order(axes: Axes, factor: Factor) -> list[Axis]:
        strides = layouts.strides(factor.node, factor.index)[0]
        return sorted((a for a in axes if a.extent != 1), key=lambda a: -hint(strides.get(a, 0)))

    larger = max(left, right, key=lambda factor: extent_hint(factor.axes))
    batch, k = (in_memory_order(axes, larger) for axes in (contraction.batch, contraction.k))
    m, n = in_memory_order(contraction.m, left), in_memory_order(contraction.n, right)
    left_node, left_matrix = _as_matrix(left, batch, m, k, layouts)
    right_node, right_matrix = _as_matrix(right, batch, n, k, layouts)

    given = left_node.dtype
    wanted = given if contraction.rounded_to is given else contraction.dtype
    tf32 = allows_tf32(contraction) and given is FLOAT32
    extents = volume(batch), volume(m), volume(n), volume(k)
    gemm = Gemm(*extents, left_matrix, right_matrix, given, wanted, tf32)
    axes = batch + m + n
    result = Node(gemm, (left_node, right_node), ArrayType(extents_of(axes), wanted))
    return reindex(result, contraction.result_axes, axes, in_bounds=True).cast(contraction.dtype)


def _as_matrix(
    factor: Factor, batch: Axes, free: Axes, k: Axes, layouts: Layouts
) -> tuple[Node, Matrix]:
    """The operand in place, if cuBLAS can read its strides, and else a copy."""
    strides, start = layouts.strides(factor.node, factor.index)
    batch_stride, free_stride, k_stride = (
        _merged_stride(axes, strides) for axes in (batch, free, k)
    )
    if not factor.mask and batch_stride is not None and is_nonnegative(batch_stride):
        node = stored(factor.node, layouts.order(factor.node))
        for unit, leading, extent, is_k_major in (
            (k_stride, free_stride, volume(k), True),
            (free_stride, k_stride, volume(free), False),
        ):
            if unit == 1 and leading and is_nonnegative(leading - extent) and fits_int32(leading):
                return node, Matrix(start, (leading, batch_stride), is_k_major)

    def least_stride(axes: Axes) -> float:
        return min((abs(hint(strides.get(axis, 0))) for axis in axes), default=float("inf"))

    is_k_major = least_stride(k) <= least_stride(free)
    slow, fast = (free, k) if is_k_major else (k, free)
    view = factor.over([*batch, *slow, *fast]).node
    matrix = Matrix(0, (volume(fast), volume(slow) * volume(fast)), is_k_major)
    return stored(view, range(view.ndim)), matrix


def _merged_stride(axes: Axes, strides: dict[Axis, Index]) -> Index | None:
    """The stride of `axes` merged into one, if they are contiguous with each other."""
    steps = [strides.get(axis, 0) for axis in axes]
    pairs = zip(steps, steps[1:], axes[1:], strict=False)
    if any(outer != inner * axis.extent for outer, inner, axis in pairs):
        return None
    return steps[-1] if steps else 0
