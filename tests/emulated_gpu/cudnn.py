"""A double of cuDNN's convolutions."""

# ruff: noqa: N802 - NVIDIA's names

import itertools
import math
from ctypes import POINTER, Structure, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from emulated_gpu.c_library import blend, check_operands, read_factors, widened
from emulated_gpu.memory import Span, Strided
from emulated_gpu.rules import Refusal, require
from emulated_gpu.streams import Stream, Work

FLOAT, DOUBLE, HALF, BFLOAT16 = 0, 1, 2, 9
DTYPES = {FLOAT: np.float32, DOUBLE: np.float64, HALF: np.float16, BFLOAT16: bfloat16}
CONFIGURATIONS = [(HALF, HALF), (HALF, FLOAT), (BFLOAT16, FLOAT), (FLOAT, FLOAT), (DOUBLE, DOUBLE)]
"""The data types, each with a compute type that it allows."""
NCHW, NHWC = 0, 1
DEFAULT_MATH, TENSOR_OP_MATH, CONVERTING_MATH, FMA_MATH = range(4)
CROSS_CORRELATION = 1
ALGORITHMS = {
    "Forward": {3: "absent", 7: "transform", 1: "direct", 0: "direct", 2: "direct", 4: "transform"},
    "BackwardData": {5: "transform", 0: "atomic", 1: "direct", 2: "transform"},
    "BackwardFilter": {4: "absent", 5: "transform", 3: "atomic", 0: "atomic", 1: "direct"},
}
"""In the order of the heuristics, which put first what a careless caller should not take."""
INTS, OUT = POINTER(c_int), POINTER(c_void_p)


class Performance(Structure):
    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


@dataclass
class CudnnHandle:
    stream: Stream


@dataclass
class _Layout:
    data_type: int | None = None
    shape: tuple = ()
    strides: tuple = ()

    def at(self, address):
        return Strided(address or 0, np.dtype(DTYPES[self.data_type]), self.shape, self.strides)


class Tensor(_Layout):
    pass


class Filter(_Layout):
    pass


@dataclass
class Convolution:
    data_type: int | None = None
    padding: tuple = ()
    stride: tuple = ()
    dilation: tuple = ()
    mode: int = 0
    groups: int = 1
    math_type: int = 0


def _check_layout(data_type, shape):
    require(data_type in DTYPES, "BAD_PARAM", "the data type is known")
    require(3 <= len(shape) <= 8, "NOT_SUPPORTED", "a tensor has 3 to 8 axes")
    require(min(shape) > 0, "BAD_PARAM", "extents are positive")
    require(math.prod(shape) < 1 << 31, "NOT_SUPPORTED", "a tensor has under 2^31 elements")


def _check_problem(x, w, y, settings):
    for holds, rule in (
        (x.data_type == w.data_type == y.data_type, "the tensors have one data type"),
        ((x.data_type, settings.data_type) in CONFIGURATIONS, "the compute type fits the data"),
        (len(x.shape) in (4, 5), "there are two or three spatial axes"),
        ({len(each.shape) - 2 for each in (x, w, y)} == {len(settings.stride)}, "the ranks agree"),
        (x.shape[1] == w.shape[1] * settings.groups, "the channels fit the filter and the groups"),
        (w.shape[0] % settings.groups == 0, "the groups divide the filters"),
    ):
        require(holds, "BAD_PARAM", rule)
    axes = x.shape[2:], w.shape[2:], settings.padding, settings.stride, settings.dilation
    steps = [
        1 + (extent + 2 * padding - (taps - 1) * dilation - 1) // stride
        for extent, taps, padding, stride, dilation in zip(*axes, strict=True)
    ]
    shape = (x.shape[0], w.shape[0], *steps)
    require(y.shape == shape, "BAD_PARAM", f"the output has the shape {shape}, not {y.shape}")


def _convolve(kind, first, second, shape, settings):
    import torch  # noqa: PLC0415 - slow, and most runs convolve nothing

    first, second = torch.from_numpy(first), torch.from_numpy(second)
    rank = f"conv{len(settings.stride)}d"
    options = settings.stride, settings.padding, settings.dilation, settings.groups
    if kind == "Forward":
        return getattr(torch.nn.functional, rank)(first, second, None, *options).numpy()
    if kind == "BackwardData":
        return getattr(torch.nn.grad, f"{rank}_input")(shape, first, second, *options).numpy()
    return getattr(torch.nn.grad, f"{rank}_weight")(first, shape, second, *options).numpy()


class Cudnn:
    PREFIX, STATUS_TEXT = "CUDNN_STATUS_", "cudnnGetErrorString"
    STATUSES = {  # noqa: RUF012
        "NOT_INITIALIZED": 1001,
        "BAD_PARAM": 2000,
        "NOT_SUPPORTED": 3000,
        "INTERNAL_ERROR": 4000,
        "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": 4004,
        "EXECUTION_FAILED": 5000,
    }

    def __init__(self, machine):
        self.machine = machine
        self.algorithms_run = set()
        """Pairs of a pass and the sort of algorithm that it was run with."""
        self.math_types_run = set()
        self.algorithms = {kind: dict(ranked) for kind, ranked in ALGORITHMS.items()}
        self.math_types = [TENSOR_OP_MATH, DEFAULT_MATH]
        """Those that each algorithm is ranked with, and the only ones beside FMA that it takes."""
        for kind in (Tensor, Filter, Convolution):
            setattr(self, f"cudnnCreate{kind.__name__}Descriptor", partial(self._create, kind))
            setattr(self, f"cudnnDestroy{kind.__name__}Descriptor", partial(self._destroy, kind))
        for kind in ALGORITHMS:
            setattr(self, f"cudnnGetConvolution{kind}Algorithm_v7", partial(self._rank, kind))
            setattr(self, f"cudnnGetConvolution{kind}WorkspaceSize", partial(self._measure, kind))
            setattr(self, f"cudnnConvolution{kind}", partial(self._run, kind))

    def _find(self, handle, kind):
        return self.machine.find(handle, kind, "BAD_PARAM")

    def _state(self, handle):
        self.machine.require_context("NOT_INITIALIZED")
        return self._find(handle, CudnnHandle)

    def cudnnCreate(self, handle: OUT):
        self.machine.require_context("NOT_INITIALIZED")
        handle[0] = self.machine.register(CudnnHandle(self.machine.default_stream))

    def cudnnSetStream(self, handle: c_void_p, stream: c_void_p):
        self._state(handle).stream = self.machine.stream(stream, "BAD_PARAM")

    def _create(self, kind, descriptor: OUT):
        descriptor[0] = self.machine.register(kind())

    def _destroy(self, kind, descriptor: c_void_p):
        self.machine.destroy(descriptor, kind, "BAD_PARAM")

    def cudnnSetTensorNdDescriptor(
        self, descriptor: c_void_p, data_type: c_int, rank: c_int, shape: INTS, strides: INTS
    ):
        tensor = self._find(descriptor, Tensor)
        _check_layout(data_type, shape[:rank])
        require(min(strides[:rank]) > 0, "BAD_PARAM", "strides are positive")
        tensor.data_type = data_type
        tensor.shape, tensor.strides = tuple(shape[:rank]), tuple(strides[:rank])

    def cudnnSetFilterNdDescriptor(
        self, descriptor: c_void_p, data_type: c_int, layout: c_int, rank: c_int, shape: INTS
    ):
        weights = self._find(descriptor, Filter)
        _check_layout(data_type, shape[:rank])
        require(layout in (NCHW, NHWC), "BAD_PARAM", "the format is known")
        order = [0, *range(2, rank), 1] if layout == NHWC else list(range(rank))
        inside = [order[order.index(axis) + 1 :] for axis in range(rank)]
        weights.data_type, weights.shape = data_type, tuple(shape[:rank])
        weights.strides = tuple(math.prod(shape[axis] for axis in axes) for axes in inside)

    def cudnnSetConvolutionNdDescriptor(
        self,
        descriptor: c_void_p,
        rank: c_int,
        padding: INTS,
        stride: INTS,
        dilation: INTS,
        mode: c_int,
        data_type: c_int,
    ):
        settings = self._find(descriptor, Convolution)
        require(1 <= rank <= 6, "BAD_PARAM", "there are 1 to 6 spatial axes")
        require(min(padding[:rank]) >= 0, "BAD_PARAM", "padding is not negative")
        require(min(stride[:rank] + dilation[:rank]) > 0, "BAD_PARAM", "steps are positive")
        require(mode in (0, 1) and data_type in DTYPES, "BAD_PARAM", "mode and type are known")
        assert mode == CROSS_CORRELATION, "flipped filters have no double"
        settings.data_type, settings.mode = data_type, mode
        settings.padding, settings.stride, settings.dilation = (
            tuple(each[:rank]) for each in (padding, stride, dilation)
        )

    def cudnnSetConvolutionGroupCount(self, descriptor: c_void_p, groups: c_int):
        require(groups > 0, "BAD_PARAM", "there is at least one group")
        self._find(descriptor, Convolution).groups = groups

    def cudnnSetConvolutionMathType(self, descriptor: c_void_p, math_type: c_int):
        require(math_type in range(4), "BAD_PARAM", "the math type is known")
        self._find(descriptor, Convolution).math_type = math_type

    def _problem(self, kind, *descriptors):
        """Copies of the two operands' descriptors, the convolution's and the result's."""
        roles = {"Forward": "xwcy", "BackwardData": "wycx", "BackwardFilter": "xycw"}[kind]
        kinds = {"x": Tensor, "y": Tensor, "w": Filter, "c": Convolution}
        found = {
            r: replace(self._find(d, kinds[r])) for r, d in zip(roles, descriptors, strict=True)
        }
        are_set = all(each.data_type is not None for each in found.values())
        require(are_set, "BAD_PARAM", "every descriptor has been set")
        _check_problem(*map(found.get, "xwyc"))
        return found.values()

    def _workspace_bytes(self, kind, algorithm, math_type):
        is_absent = self.algorithms[kind].get(algorithm, "absent") == "absent"
        if is_absent or math_type not in (*self.math_types, FMA_MATH):
            raise Refusal("NOT_SUPPORTED")
        return 1000 * algorithm

    def _rank(
        self,
        kind,
        handle: c_void_p,
        a: c_void_p,
        b: c_void_p,
        convolution: c_void_p,
        out: c_void_p,
        most: c_int,
        count: INTS,
        results: POINTER(Performance),
    ):
        self._state(handle)
        self._problem(kind, a, b, convolution, out)
        require(most > 0, "BAD_PARAM", "at least one algorithm is asked for")
        ranked = list(itertools.product(self.algorithms[kind].items(), self.math_types))[:most]
        count[0] = len(ranked)
        for n, ((algorithm, sort), math_type) in enumerate(ranked):
            status = self.STATUSES["NOT_SUPPORTED"] if sort == "absent" else 0
            nbytes = 0 if status else self._workspace_bytes(kind, algorithm, math_type)
            results[n] = (algorithm, status, -1, nbytes, sort != "atomic", math_type)

    def _measure(
        self,
        kind,
        handle: c_void_p,
        a: c_void_p,
        b: c_void_p,
        convolution: c_void_p,
        out: c_void_p,
        algorithm: c_int,
        nbytes: POINTER(c_size_t),
    ):
        self._state(handle)
        _, _, settings, _ = self._problem(kind, a, b, convolution, out)
        nbytes[0] = self._workspace_bytes(kind, algorithm, settings.math_type)

    def _run(
        self,
        kind,
        handle: c_void_p,
        alpha: c_void_p,
        a: c_void_p,
        a_address: c_void_p,
        b: c_void_p,
        b_address: c_void_p,
        convolution: c_void_p,
        algorithm: c_int,
        room: c_void_p,
        room_bytes: c_size_t,
        beta: c_void_p,
        out: c_void_p,
        out_address: c_void_p,
    ):
        state, workspace = self._state(handle), Span(room or 0, room_bytes)
        first, second, settings, result = self._problem(kind, a, b, convolution, out)
        first, second, result = first.at(a_address), second.at(b_address), result.at(out_address)
        spans = [first.span, second.span, result.span]
        check_operands([first, second], result, "BAD_PARAM")
        needed = self._workspace_bytes(kind, algorithm, settings.math_type)
        for holds, rule in (
            (room_bytes >= needed, "the workspace is large enough"),
            (not room_bytes or workspace.address % 16 == 0, "the workspace is aligned to 16"),
            (not any(map(workspace.overlaps, spans)), "the workspace overlaps no tensor"),
        ):
            require(holds, "BAD_PARAM", rule)
        scale, kept = read_factors(self.machine, (alpha, beta), result.dtype, "BAD_PARAM")
        self.algorithms_run.add((kind, self.algorithms[kind][algorithm]))
        self.math_types_run.add(settings.math_type)

        @np.errstate(all="ignore")
        def run():
            workspace.spoil()
            operands = (widened(x, tf32=settings.math_type != FMA_MATH) for x in (first, second))
            blend(result, scale, _convolve(kind, *operands, result.shape, settings), kept)

        work = Work("a convolution", run, [*spans, workspace])
        self.machine.queue(state.stream, work, "EXECUTION_FAILED")
