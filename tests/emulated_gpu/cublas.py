"""A double of cuBLAS."""

# ruff: noqa: N802 - NVIDIA's names

from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from emulated_gpu.c_library import blend, check_operands, read_factors, widened
from emulated_gpu.memory import Span, Strided
from emulated_gpu.rules import require
from emulated_gpu.streams import Stream, Work

R_32F, R_64F, R_16F, R_16BF = 0, 1, 2, 14
DTYPES = {R_32F: np.float32, R_64F: np.float64, R_16F: np.float16, R_16BF: bfloat16}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
COMBINATIONS = {
    COMPUTE_32F: [(given, c) for given in (R_16F, R_16BF, R_32F) for c in (given, R_32F)],
    COMPUTE_32F_FAST_TF32: [(R_32F, R_32F)],
    COMPUTE_64F: [(R_64F, R_64F)],
}
"""For each compute type, the types of A and B and of C that go with it."""
TF32_TENSOR_OP_MATH, DISALLOW_REDUCED_PRECISION_REDUCTION = 3, 16


@dataclass
class CublasHandle:
    stream: Stream
    workspace: Span | None = None
    math_mode: int = 0


def _matrices(address, data_type, transposed, rows, columns, leading, stride, count):
    """op(X) of each batch, where X is column-major."""
    require(transposed in (0, 1, 2), "INVALID_VALUE", "the operation is N, T or C")
    least = max(columns if transposed else rows, 1)
    require(leading >= least, "INVALID_VALUE", "a leading dimension covers a stored column")
    strides = (stride, leading, 1) if transposed else (stride, 1, leading)
    return Strided(address or 0, np.dtype(DTYPES[data_type]), (count, rows, columns), strides)


class Cublas:
    PREFIX, STATUS_TEXT = "CUBLAS_STATUS_", "cublasGetStatusString"
    STATUSES = {  # noqa: RUF012
        "NOT_INITIALIZED": 1,
        "ALLOC_FAILED": 3,
        "INVALID_VALUE": 7,
        "EXECUTION_FAILED": 13,
        "INTERNAL_ERROR": 14,
        "NOT_SUPPORTED": 15,
    }

    def __init__(self, machine):
        self.machine = machine

    def _state(self, handle):
        self.machine.require_context("NOT_INITIALIZED")
        return self.machine.find(handle, CublasHandle, "NOT_INITIALIZED")

    def cublasCreate_v2(self, handle: POINTER(c_void_p)):
        self.machine.require_context("NOT_INITIALIZED")
        is_capturing = any(stream.capture for stream in self.machine.streams)
        require(not is_capturing, "NOT_INITIALIZED", "no handle is made during a capture")
        handle[0] = self.machine.register(CublasHandle(self.machine.default_stream))

    def cublasSetStream_v2(self, handle: c_void_p, stream: c_void_p):
        state = self._state(handle)
        state.stream, state.workspace = self.machine.stream(stream, "INVALID_VALUE"), None

    def cublasSetWorkspace_v2(self, handle: c_void_p, address: c_void_p, nbytes: c_size_t):
        state, workspace = self._state(handle), Span(address or 0, nbytes)
        require(workspace.address % 256 == 0, "INVALID_VALUE", "the workspace is aligned to 256")
        self.machine.memory.check(workspace, "INVALID_VALUE", "the workspace")
        state.workspace = workspace

    def cublasSetMathMode(self, handle: c_void_p, mode: c_int):
        state, mode = self._state(handle), mode & ~DISALLOW_REDUCED_PRECISION_REDUCTION
        require(mode in range(4), "INVALID_VALUE", "the math mode is known")
        state.math_mode = mode

    def cublasGemmStridedBatchedEx(
        self,
        handle: c_void_p,
        transa: c_int,
        transb: c_int,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: c_void_p,
        a: c_void_p,
        a_type: c_int,
        lda: c_int,
        a_stride: c_longlong,
        b: c_void_p,
        b_type: c_int,
        ldb: c_int,
        b_stride: c_longlong,
        beta: c_void_p,
        c: c_void_p,
        c_type: c_int,
        ldc: c_int,
        c_stride: c_longlong,
        count: c_int,
        compute: c_int,
        algorithm: c_int,
    ):
        state = self._state(handle)
        require(min(m, n, k, count) >= 0, "INVALID_VALUE", "no size is negative")
        is_listed = a_type == b_type and (a_type, c_type) in COMBINATIONS.get(compute, ())
        require(is_listed, "NOT_SUPPORTED", "the data types go with the compute type")
        is_known = -1 <= algorithm <= 23 or 99 <= algorithm <= 115
        require(is_known, "INVALID_VALUE", "the algorithm is known")
        # The library would take one of its own, and a graph would then hold an allocation.
        has_room = state.workspace or state.stream.capture is None
        require(has_room, "NOT_SUPPORTED", "a captured product has the caller's workspace")
        left = _matrices(a, a_type, transa, m, k, lda, a_stride, count)
        right = _matrices(b, b_type, transb, k, n, ldb, b_stride, count)
        result = _matrices(c, c_type, 0, m, n, ldc, c_stride, count)
        check_operands([left, right], result, "INVALID_VALUE")
        scale, kept = read_factors(self.machine, (alpha, beta), result.dtype, "INVALID_VALUE")
        tf32 = compute == COMPUTE_32F_FAST_TF32 or state.math_mode == TF32_TENSOR_OP_MATH

        @np.errstate(all="ignore")
        def run():
            blend(result, scale, widened(left, tf32=tf32) @ widened(right, tf32=tf32), kept)

        spans = [left.span, right.span, result.span, *filter(None, [state.workspace])]
        self.machine.queue(state.stream, Work("a product", run, spans), "EXECUTION_FAILED")
