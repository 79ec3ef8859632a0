"""Batched matrix products by cuBLAS."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jitloom._engine.backends.compiled import Argument, Shifted
from jitloom._engine.backends.cuda import libraries
from jitloom._engine.backends.cuda.driver import Owned, driver
from jitloom._engine.backends.cuda.steps import LibraryRoutine, Prepared
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.errors import DeviceError, OutOfMemoryError
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from jitloom._engine.ir.expr import Index

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOC_FAILED = 3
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

_FACTORS: dict[bool, ctypes.Array[Any]] = {
    False: (ctypes.c_float * 2)(1, 0),
    True: (ctypes.c_double * 2)(1, 0),
}


def one_and_zero(dtype: DType) -> tuple[int, int]:
    """The host addresses of the alpha and beta that make a library overwrite its result."""
    pair = _FACTORS[dtype is FLOAT64]
    return ctypes.addressof(pair), ctypes.addressof(pair) + ctypes.sizeof(pair) // 2


class Cublas(libraries.Functions):
    def __init__(self) -> None:
        super().__init__(libraries.shared_library("cublas", "nvidia-cublas"), _SIGNATURES)
        gpu, self.handle = driver(), c_void_p()
        self._workspace = Owned(gpu, gpu.cuMemAlloc(WORKSPACE_BYTES), "cuMemFree")
        self.cublasCreate_v2(ctypes.pointer(self.handle))
        self.cublasSetStream_v2(self.handle, int(gpu.stream))  # which resets the workspace
        self.cublasSetWorkspace_v2(self.handle, int(self._workspace.handle), WORKSPACE_BYTES)
        self.cublasSetMathMode(self.handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def failure(self, name: str, status: int) -> Exception:
        kind = OutOfMemoryError if status == _ALLOC_FAILED else DeviceError
        return kind(f"{name} failed: {self.status_text('cublasGetStatusString', status)}.")


cublas = cache(Cublas)


class Matrix(NamedTuple):
    """An operand with one free axis and the depth, one of which has stride 1."""

    start: Index
    batch_stride: Index
    pitch: Index
    """The stride of the other."""
    depth_is_contiguous: bool


@dataclass(frozen=True)
class MatrixProduct(LibraryRoutine):
    """result[batch, row, column], row-major."""

    batch: Index
    rows: Index
    columns: Index
    depth: Index
    left: Matrix
    right: Matrix
    operand_type: DType
    result_type: DType
    tf32: bool

    @property
    def operations(self) -> Index:
        return self.batch * self.rows * self.columns * self.depth * 2

    @property
    def sizes(self) -> list[Index]:
        strides = [n for each in (self.left, self.right) for n in (each.pitch, each.batch_stride)]
        return [self.batch, self.rows, self.columns, self.depth, *strides]

    def addresses(self, operands: Sequence[Buffer], result: Buffer) -> list[Argument]:
        left, right = operands
        return [Shifted(left, self.left.start), Shifted(right, self.right.start), result]

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        batch, rows, columns, depth, left_pitch, left_stride, right_pitch, right_stride = sizes
        library = cublas()
        multiply, handle = library.cublasGemmStridedBatchedEx, library.handle
        given, wanted = _DATA_TYPES[self.operand_type], _DATA_TYPES[self.result_type]
        compute = _COMPUTE_32F_FAST_TF32 if self.tf32 else _COMPUTE_32F
        compute = _COMPUTE_64F if self.operand_type is FLOAT64 else compute
        one, zero = one_and_zero(self.operand_type)
        # cuBLAS is column-major, so it computes the transposed result: right comes first.
        transposes = int(self.right.depth_is_contiguous), int(not self.left.depth_is_contiguous)

        def call(left: int, right: int, result: int, _workspace: int) -> None:
            multiply(
                handle,
                *transposes,
                columns,
                rows,
                depth,
                one,
                right,
                given,
                right_pitch,
                right_stride,
                left,
                given,
                left_pitch,
                left_stride,
                zero,
                result,
                wanted,
                columns,
                rows * columns,
                batch,
                compute,
                _DEFAULT_ALGORITHM,
            )

        return Prepared(call, 0)
