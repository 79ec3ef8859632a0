"""Convolutions and their two gradients by cuDNN."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

from jitloom._engine.backends.cuda import libraries
from jitloom._engine.backends.cuda.cublas import one_and_zero
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.steps import LibraryRoutine, Prepared
from jitloom._engine.errors import DeviceError, OutOfMemoryError
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from jitloom._engine.ir.expr import Index, product

Pass: TypeAlias = Literal["Forward", "BackwardData", "BackwardFilter"]

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 9}
_TENSOR_OP_MATH, _FMA_MATH = 1, 3
_NCHW, _NHWC = 0, 1
_CROSS_CORRELATION = 1
_DETERMINISTIC = 1
_ALLOCATION_FAILURES = (4003, 4004)
_DIRECT_ALGORITHMS = {"Forward": (0, 1, 2), "BackwardData": (0, 1), "BackwardFilter": (0, 1, 3)}
"""The others go through an FFT or Winograd's transform, which spread NaN and lose digits."""
MAX_WORKSPACE_BYTES = 1 << 30


class AlgorithmChoice(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and its two siblings."""

    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("time", ctypes.c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("math_type", c_int),
        ("reserved", c_int * 3),
    )


_INTS, _OUT = POINTER(c_int), POINTER(c_void_p)
_SIGNATURES: dict[str, list[Any]] = {
    "cudnnCreate": [_OUT],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnSetTensorNdDescriptor": [c_void_p, c_int, c_int, _INTS, _INTS],
    "cudnnSetFilterNdDescriptor": [c_void_p, c_int, c_int, c_int, _INTS],
    "cudnnSetConvolutionNdDescriptor": [c_void_p, c_int, _INTS, _INTS, _INTS, c_int, c_int],
    "cudnnSetConvolutionGroupCount": [c_void_p, c_int],
    "cudnnSetConvolutionMathType": [c_void_p, c_int],
}
for _kind in ("Tensor", "Filter", "Convolution"):
    _SIGNATURES[f"cudnnCreate{_kind}Descriptor"] = [_OUT]
    _SIGNATURES[f"cudnnDestroy{_kind}Descriptor"] = [c_void_p]
# The three passes take their two operands, the convolution and the result in the same places.
_PROBLEM = [c_void_p] * 5
for _kind in _DIRECT_ALGORITHMS:
    _SIGNATURES |= {
        f"cudnnGetConvolution{_kind}Algorithm_v7": [
            *_PROBLEM,
            c_int,
            _INTS,
            POINTER(AlgorithmChoice),
        ],
        f"cudnnGetConvolution{_kind}WorkspaceSize": [*_PROBLEM, c_int, POINTER(c_size_t)],
        f"cudnnConvolution{_kind}": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3],
    }


class Cudnn(libraries.Functions):
    def __init__(self) -> None:
        super().__init__(libraries.shared_library("cudnn", "nvidia-cudnn-cu13"), _SIGNATURES)
        gpu, self.handle = driver(), c_void_p()
        self.cudnnCreate(ctypes.pointer(self.handle))
        self.cudnnSetStream(self.handle, int(gpu.stream))

    def failure(self, name: str, status: int) -> Exception:
        kind = OutOfMemoryError if status in _ALLOCATION_FAILURES else DeviceError
        return kind(f"{name} failed: {self.status_text('cudnnGetErrorString', status)}.")


cudnn = cache(Cudnn)


class _Descriptor(c_void_p):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self._destroy = getattr(cudnn(), f"cudnnDestroy{kind}Descriptor")
        getattr(cudnn(), f"cudnnCreate{kind}Descriptor")(ctypes.cast(ctypes.pointer(self), _OUT))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.value and not is_exiting():
            self._destroy(self)


def _ints(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)


@dataclass(frozen=True)
class Convolution(LibraryRoutine):
    """y = x convolved with w, or the gradient of x or of w. All three are dense.

    x is [batch, channels, *space], w is [filters, channels / groups, *kernel], and y is
    [batch, filters, *steps]. The operands are (x, w), (w, y) or (x, y), by `kind`.
    """

    kind: Pass
    x: tuple[Index, ...]
    w: tuple[Index, ...]
    y: tuple[Index, ...]
    padding: tuple[Index, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    dtype: DType
    tensor_cores: bool
    """They want the channels last; without them cuDNN is quicker with the channels first."""
    deterministic: bool = False

    @property
    def order(self) -> list[int]:
        """Of the axes of x, w and y in memory, outermost first."""
        batch, channels, *space = range(len(self.x))
        return [batch, *space, channels] if self.tensor_cores else [batch, channels, *space]

    @property
    def operations(self) -> Index:
        return product(self.y) * product(self.w[1:]) * 2

    @property
    def sizes(self) -> list[Index]:
        return [*self.x, *self.w, *self.y, *self.padding]

    def prepare(self, sizes: Sequence[int]) -> Prepared:
        return _prepare(self, tuple(sizes))


@lru_cache(maxsize=2048)
def _prepare(convolution: Convolution, sizes: tuple[int, ...]) -> Prepared:
    library, kind = cudnn(), convolution.kind
    problem = _describe(convolution, sizes)
    algorithm, workspace_bytes = _choose(kind, problem, convolution.deterministic)
    first, second, settings, result = problem
    run, handle = getattr(library, f"cudnnConvolution{kind}"), library.handle
    one, zero = one_and_zero(convolution.dtype)

    def call(a: int, b: int, out: int, workspace: int) -> None:
        run(
            handle,
            one,
            first,
            a,
            second,
            b,
            settings,
            algorithm,
            workspace,
            workspace_bytes,
            zero,
            result,
            out,
        )

    return Prepared(call, workspace_bytes)


def _describe(convolution: Convolution, sizes: tuple[int, ...]) -> list[_Descriptor]:
    """The two operands, the convolution and the result."""
    library, rank, data_type = cudnn(), len(convolution.x), _DATA_TYPES[convolution.dtype]
    x_shape, w_shape, y_shape, padding = (sizes[n * rank : (n + 1) * rank] for n in range(4))

    def tensor(shape: tuple[int, ...]) -> _Descriptor:
        strides, stride = [0] * rank, 1
        for axis in reversed(convolution.order):
            strides[axis], stride = stride, stride * shape[axis]
        descriptor = _Descriptor("Tensor")
        library.cudnnSetTensorNdDescriptor(
            descriptor, data_type, rank, _ints(shape), _ints(strides)
        )
        return descriptor

    x, y = tensor(x_shape), tensor(y_shape)
    w, settings = _Descriptor("Filter"), _Descriptor("Convolution")
    layout = _NHWC if convolution.tensor_cores else _NCHW
    library.cudnnSetFilterNdDescriptor(w, data_type, layout, rank, _ints(w_shape))
    library.cudnnSetConvolutionNdDescriptor(
        settings,
        rank - 2,
        _ints(padding),
        _ints(convolution.stride),
        _ints(convolution.dilation),
        _CROSS_CORRELATION,
        _DATA_TYPES[convolution.dtype.working],
    )
    library.cudnnSetConvolutionGroupCount(settings, x_shape[1] // w_shape[1])
    math_type = _TENSOR_OP_MATH if convolution.tensor_cores else _FMA_MATH
    library.cudnnSetConvolutionMathType(settings, math_type)
    return {
        "Forward": [x, w, settings, y],
        "BackwardData": [w, y, settings, x],
        "BackwardFilter": [x, y, settings, w],
    }[convolution.kind]


def _choose(kind: Pass, problem: list[_Descriptor], deterministic: bool) -> tuple[int, int]:
    """The heuristics' best direct algorithm, a deterministic one if any is, and its workspace."""
    library, count, found = cudnn(), c_int(), (AlgorithmChoice * 16)()
    ask = getattr(library, f"cudnnGetConvolution{kind}Algorithm_v7")
    ask(library.handle, *problem, len(found), ctypes.pointer(count), found)
    usable = [
        c for c in found[: count.value] if not c.status and c.algorithm in _DIRECT_ALGORITHMS[kind]
    ]
    usable = [c for c in usable if c.determinism == _DETERMINISTIC or not deterministic]
    usable.sort(key=lambda c: (c.memory > MAX_WORKSPACE_BYTES, c.determinism != _DETERMINISTIC))
    wanted = "deterministic algorithm" if deterministic else "algorithm"
    failure = DeviceError(f"cuDNN has no {wanted} for this convolution's {kind} pass.")
    for choice in usable:
        nbytes = c_size_t()
        try:  # the choice may have been made for another math type than ours
            measure = getattr(library, f"cudnnGetConvolution{kind}WorkspaceSize")
            measure(library.handle, *problem, choice.algorithm, ctypes.pointer(nbytes))
        except DeviceError as error:
            failure = error
        else:
            return choice.algorithm, nbytes.value
    raise failure
