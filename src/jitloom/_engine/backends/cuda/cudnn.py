"""Lower a contraction with windows to one of cuDNN's three passes: forward or a gradient."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from jitloom._engine.backends.cuda.driver import Library, NotSupportedError, driver
from jitloom._engine.backends.cuda.steps import CudaLibraryCall, Prepared, allows_tf32, one_and_zero
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.loop_passes.simt_schedule import fits_int32
from jitloom._engine.ir.algebra import bounds_mask, coordinates, floordiv, ravel
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, product
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input
from jitloom._engine.ir.node import ArrayType, Node, Parameter, stored
from jitloom._engine.ir.reindex import axes_over, reindex, reindex_reduce, reshape
from jitloom._engine.ir.sizes import as_size, specialize_zero_one

Pass: TypeAlias = Literal["Forward", "BackwardData", "BackwardFilter"]

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 9}
_TENSOR_OP_MATH, _CONVERTING_MATH, _FMA_MATH = 1, 2, 3
_NCHW, _NHWC = 0, 1
_CROSS_CORRELATION = 1
_DETERMINISTIC = 1
_DIRECT_ALGORITHMS = {"Forward": (0, 1, 2), "BackwardData": (0, 1), "BackwardFilter": (0, 1, 3)}
"""The others go through an FFT or Winograd's transform, which spread NaN and lose digits."""
_ROLES = {
    "Forward": ("x", "w", "y"),
    "BackwardData": ("w", "y", "x"),
    "BackwardFilter": ("x", "y", "w"),
}
"""The two operands and the result."""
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
_PROBLEM, _CHOICES = [c_void_p] * 5, POINTER(AlgorithmChoice)
for _kind in _DIRECT_ALGORITHMS:
    _SIGNATURES |= {
        f"cudnnGetConvolution{_kind}Algorithm_v7": [*_PROBLEM, c_int, _INTS, _CHOICES],
        f"cudnnGetConvolution{_kind}WorkspaceSize": [*_PROBLEM, c_int, POINTER(c_size_t)],
        f"cudnnConvolution{_kind}": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3],
    }


class Cudnn(Library):
    out_of_memory, not_supported = (4003, 4004), range(3000, 4000)

    def __init__(self) -> None:
        super().__init__("cudnn", "nvidia-cudnn-cu13", _SIGNATURES, "cudnnGetErrorString")
        gpu, self.handle = driver(), c_void_p()
        self.cudnnCreate(ctypes.pointer(self.handle))
        self.cudnnSetStream(self.handle, int(gpu.stream))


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
class Convolution(CudaLibraryCall):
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
    workspace_ratio: float | None = None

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

    def shapes(self, sizes: Sequence[int]) -> tuple[dict[str, tuple[int, ...]], Sequence[int]]:
        """Those of x, w and y by name, and the padding."""
        rank = len(self.x)
        shapes = {name: tuple(sizes[n * rank : (n + 1) * rank]) for n, name in enumerate("xwy")}
        return shapes, sizes[3 * rank :]

    def decomposed(self, sizes: Sequence[int]) -> Graph:
        """The same work in primitives, for the sizes at which cuDNN has no algorithm."""
        (shapes, padding), (*operands, result) = self.shapes(sizes), _ROLES[self.kind]
        (batch, filters, *steps), (_, channels, *kernel) = shapes["y"], shapes["w"]
        groups = shapes["x"][1] // channels
        space = axes_over(batch, groups, filters // groups, channels, *steps, *kernel)
        (n, g, f, c), positions, taps = space[:4], space[4 : -len(steps)], space[-len(steps) :]
        sliding = zip(positions, self.stride, taps, self.dilation, padding, strict=True)
        at = {
            "x": (n, g * channels + c, *(p * s + t * d - pad for p, s, t, d, pad in sliding)),
            "w": (g * f.extent + f, c, *taps),
            "y": (n, g * f.extent + f, *positions),
        }
        builder, inputs, factors = GraphBuilder(), [], []
        for position, name in enumerate(operands):
            node = builder.add(Parameter(position), (), ArrayType(shapes[name], self.dtype), -1)
            inputs.append(Input(node, tuple(axis for axis in self.order if node.shape[axis] != 1)))
            factors.append(reindex(node.cast(self.dtype.working), space, at[name]))
        total = reindex_reduce("add", factors[0] * factors[1], shapes[result], at[result])
        output = builder.adopt(stored(total.cast(self.dtype), self.order), 0)
        return builder.finish(tuple(inputs), (output,))


@lru_cache(maxsize=2048)
def _prepare(convolution: Convolution, sizes: tuple[int, ...]) -> Prepared:
    library, kind = cudnn(), convolution.kind
    problem = _describe(convolution, sizes)
    algorithm, nbytes = _choose(convolution, problem)
    first, second, descriptor, result = problem
    run, handle = getattr(library, f"cudnnConvolution{kind}"), library.handle
    one, zero = one_and_zero(convolution.dtype)
    method = descriptor, algorithm

    def call(a: int, b: int, out: int, workspace: int) -> None:
        run(handle, one, first, a, second, b, *method, workspace, nbytes, zero, result, out)

    return Prepared(call, nbytes)


def _describe(convolution: Convolution, sizes: tuple[int, ...]) -> list[_Descriptor]:
    """The two operands, the convolution and the result."""
    library, rank, data_type = cudnn(), len(convolution.x), _DATA_TYPES[convolution.dtype]
    shapes, padding = convolution.shapes(sizes)

    def tensor(shape: tuple[int, ...]) -> _Descriptor:
        strides, stride = [0] * rank, 1
        for axis in reversed(convolution.order):
            strides[axis], stride = stride, stride * shape[axis]
        descriptor = _Descriptor("Tensor")
        library.cudnnSetTensorNdDescriptor(
            descriptor, data_type, rank, _ints(shape), _ints(strides)
        )
        return descriptor

    w, descriptor = _Descriptor("Filter"), _Descriptor("Convolution")
    layout = _NHWC if convolution.tensor_cores else _NCHW
    library.cudnnSetFilterNdDescriptor(w, data_type, layout, rank, _ints(shapes["w"]))
    library.cudnnSetConvolutionNdDescriptor(
        descriptor,
        rank - 2,
        _ints(padding),
        _ints(convolution.stride),
        _ints(convolution.dilation),
        _CROSS_CORRELATION,
        _DATA_TYPES[convolution.dtype.working],
    )
    library.cudnnSetConvolutionGroupCount(descriptor, shapes["x"][1] // shapes["w"][1])
    math_type = _TENSOR_OP_MATH if convolution.tensor_cores else _FMA_MATH
    library.cudnnSetConvolutionMathType(descriptor, math_type)
    tensors = {"x": tensor(shapes["x"]), "w": w, "y": tensor(shapes["y"])}
    first, second, result = (tensors[name] for name in _ROLES[convolution.kind])
    return [first, second, descriptor, result]


def _choose(convolution: Convolution, problem: list[_Descriptor]) -> tuple[int, int]:
    """The heuristics' best direct algorithm, a deterministic one if any is, and its workspace.

    The problem gets that algorithm's math type, since only the pair names a kernel.
    """
    library, kind, count, found = cudnn(), convolution.kind, c_int(), (AlgorithmChoice * 16)()
    ask = getattr(library, f"cudnnGetConvolution{kind}Algorithm_v7")
    measure = getattr(library, f"cudnnGetConvolution{kind}WorkspaceSize")
    ask(library.handle, *problem, len(found), ctypes.pointer(count), found)
    usable = [
        c
        for c in found[: count.value]
        if not c.status and c.algorithm in _DIRECT_ALGORITHMS[kind]
        if c.determinism == _DETERMINISTIC or not convolution.deterministic
        if c.math_type != _CONVERTING_MATH or convolution.dtype is not FLOAT32  # to float16
    ]
    ratio = convolution.workspace_ratio
    limit = MAX_WORKSPACE_BYTES if ratio is None else ratio * driver().cuMemGetInfo()[1]
    usable.sort(key=lambda c: (max(c.memory - limit, 0), c.determinism != _DETERMINISTIC))
    for choice in usable:
        if convolution.tensor_cores:  # every math type but the present one allows TF32
            library.cudnnSetConvolutionMathType(problem[2], choice.math_type)
        with suppress(NotSupportedError):
            nbytes = c_size_t()
            measure(library.handle, *problem, choice.algorithm, ctypes.pointer(nbytes))
            return choice.algorithm, nbytes.value
    raise NotSupportedError(f"cuDNN has no algorithm for this convolution's {kind} pass.")


UNIT = Axis("unit", 1)
Dimensions = list[Sequence[Axis]]
"""For each axis of one of cuDNN's tensors, the contraction's axes that make it up."""


class _SpatialAxis(NamedTuple):
    """A spatial axis as cuDNN sees it, its start in the real image, and its padding."""

    axis: Axis
    start: Index
    padding: Index


class _Window(NamedTuple):
    """The image is read, or written, at `position * stride + tap * dilation + offset`."""

    position: Axis
    tap: Axis
    stride: int
    dilation: int
    offset: Index
    extent: Index
    """The image's."""

    def transposed(self) -> _Window:
        return _Window(self.tap, self.position, self.dilation, self.stride, *self[4:])

    def spatial_axis(self, name: str) -> _SpatialAxis:
        """cuDNN pads both ends alike and derives the number of positions.

        Where that does not give ours, it sees exactly the range that the windows cover.
        """
        span = (self.tap.extent - 1) * self.dilation + 1
        room = self.extent - self.offset * 2 - span
        positions = floordiv(room, self.stride) + 1
        is_padding = as_size(self.offset) <= 0 <= as_size(room)
        if is_padding and as_size(positions) == as_size(self.position.extent):
            return _SpatialAxis(Axis(name, self.extent), 0, -self.offset)
        covered = specialize_zero_one((self.position.extent - 1) * self.stride + span)
        return _SpatialAxis(Axis(name, covered), self.offset, 0)


def as_convolution(contraction: Contraction) -> Node | None:
    """cuDNN gives its result in its operands' type, so 16 bits serve only where that is wanted.

    Rounding before a bias, as PyTorch does on a GPU, keeps the convolution on tensor cores.
    """
    left, right = contraction.lhs, contraction.rhs
    if left.node.dtype not in (contraction.rounded_to, contraction.biased_to):
        left, right = left.cast(contraction.dtype), right.cast(contraction.dtype)
    if contraction.windows:
        return _data_gradient(contraction, left, right)
    return _forward_or_weight_gradient(contraction, left, right)


def _windows_of(contraction: Contraction, image: Factor) -> dict[int, _Window] | None:
    """By axis of the image, the sliding window that reads it, with an M axis as its position."""
    found: dict[int, _Window] = {}
    for number, (index, extent) in enumerate(zip(image.index, image.node.extents, strict=True)):
        strides, offset = affine(index) or ({}, 0)
        position = next((axis for axis in strides if axis in contraction.m), UNIT)
        tap = next((axis for axis in strides if axis in contraction.k), UNIT)
        is_padded = not set(bounds_mask([index], [extent])).isdisjoint(image.mask)
        if not is_padded and UNIT in (position, tap):
            continue
        stride, dilation = strides.get(position, 1), strides.get(tap, 1)
        elsewhere = axes_of(*image.index[:number], *image.index[number + 1 :])
        if set(strides) - {position, tap} or not elsewhere.isdisjoint(strides):
            return None
        if not (isinstance(stride, int) and isinstance(dilation, int)) or min(stride, dilation) < 1:
            return None
        found[number] = _Window(position, tap, stride, dilation, offset, extent)
    return found if 1 <= len(found) <= 3 else None


def _forward_or_weight_gradient(
    contraction: Contraction, image: Factor, other: Factor
) -> Node | None:
    """The forward pass sums over the taps, and the weight gradient over the positions."""
    found = _windows_of(contraction, image)
    if found is None:
        return None
    windows = list(found.values())
    positions, taps = [s.position for s in windows], [s.tap for s in windows]
    samples = [axis for axis in contraction.m if axis not in positions]
    channels = [axis for axis in contraction.k if axis not in taps]
    is_forward = extent_hint(positions) >= extent_hint(taps)
    if not is_forward:
        samples, channels = channels, samples
        windows = [window.transposed() for window in windows]

    index = list(image.index)
    spatial = [window.spatial_axis(f"x{n}") for n, window in enumerate(windows)]
    for number, each in zip(found, spatial, strict=True):
        index[number] = coordinates([each.axis])[0] + each.start
    edges = bounds_mask([index[number] for number in found], [window.extent for window in windows])
    image = Factor(image.node, tuple(index), edges)
    x, w, y = _dimensions(contraction.batch, samples, channels, contraction.n, windows, spatial)
    kind: Pass = "Forward" if is_forward else "BackwardFilter"
    operands = (image, x), (other, w if is_forward else y)
    result = _convolution_node(contraction, kind, operands, (x, w, y), windows, spatial)
    return None if result is None else _unpacked(result, y if is_forward else w, contraction, {})


def _data_gradient(contraction: Contraction, grad: Factor, weight: Factor) -> Node | None:
    if len(contraction.windows) > 3:
        return None
    windows = [
        _Window(w.position, w.tap, w.stride, w.dilation, w.offset, w.axis.extent)
        for w in contraction.windows
    ]
    spatial = [window.spatial_axis(f"x{n}") for n, window in enumerate(windows)]
    shifted: dict[Axis, Index] = {
        axis: window.axis - start
        for window, (axis, start, _) in zip(contraction.windows, spatial, strict=True)
    }
    samples = [a for a in contraction.m if all(a != w.axis for w in contraction.windows)]
    groups = contraction.batch, samples, contraction.n, contraction.k
    x, w, y = _dimensions(*groups, windows, spatial)
    operands = (weight, w), (grad, y)
    result = _convolution_node(contraction, "BackwardData", operands, (x, w, y), windows, spatial)
    return None if result is None else _unpacked(result, x, contraction, shifted)


def _dimensions(
    groups: Sequence[Axis],
    samples: Sequence[Axis],
    channels: Sequence[Axis],
    filters: Sequence[Axis],
    windows: Sequence[_Window],
    spatial: Sequence[_SpatialAxis],
) -> tuple[Dimensions, Dimensions, Dimensions]:
    """cuDNN wants at least two spatial axes."""
    filler: Dimensions = [[]] * (len(windows) == 1)
    return (
        [samples, [*groups, *channels], *filler, *([each.axis] for each in spatial)],
        [[*groups, *filters], channels, *filler, *([window.tap] for window in windows)],
        [samples, [*groups, *filters], *filler, *([window.position] for window in windows)],
    )


def _extents(dimensions: Dimensions) -> tuple[Index, ...]:
    return tuple(product(axis.extent for axis in axes) for axes in dimensions)


def _convolution_node(
    contraction: Contraction,
    kind: Pass,
    operands: Sequence[tuple[Factor, Dimensions]],
    tensors: tuple[Dimensions, Dimensions, Dimensions],
    windows: Sequence[_Window],
    spatial: Sequence[_SpatialAxis],
) -> Node | None:
    """The result, with its axes in cuDNN's logical order."""
    x, w, y = map(_extents, tensors)
    if not fits_int32(*map(product, (x, w, y))):
        return None
    dtype, filler = operands[0][0].node.dtype, len(windows) == 1
    tensor_cores = dtype is not dtype.working or (dtype is FLOAT32 and allows_tf32(contraction))
    convolution = Convolution(
        kind,
        x,
        w,
        y,
        padding=(0,) * filler + tuple(each.padding for each in spatial),
        stride=(1,) * filler + tuple(window.stride for window in windows),
        dilation=(1,) * filler + tuple(window.dilation for window in windows),
        dtype=dtype,
        tensor_cores=tensor_cores,
        deterministic=SETTINGS.deterministic or SETTINGS.cudnn_deterministic,
        workspace_ratio=SETTINGS.cudnn_workspace_ratio,
    )
    order = convolution.order

    def packed(factor: Factor, dimensions: Dimensions) -> Node:
        axes = [axis for group in dimensions for axis in group if axis.extent != 1]
        return stored(reshape(factor.over(axes).node, _extents(dimensions)), order)

    extents = getattr(convolution, _ROLES[kind][-1])
    args = tuple(packed(*operand) for operand in operands)
    result = Node(convolution, args, ArrayType([extents[n] for n in order], dtype))
    logical = [Axis(f"d{n}", extent) for n, extent in enumerate(extents)]
    return reindex(result, logical, [logical[n] for n in order], in_bounds=True)


def _unpacked(
    result: Node, dimensions: Dimensions, contraction: Contraction, shifted: dict[Axis, Index]
) -> Node:
    at = [
        ravel(
            [shifted.get(a, i) for a, i in zip(axes, coordinates(axes), strict=True)],
            [axis.extent for axis in axes],
        )
        for axes in dimensions
    ]
    return reindex(result, contraction.result_axes, at).cast(contraction.dtype)
