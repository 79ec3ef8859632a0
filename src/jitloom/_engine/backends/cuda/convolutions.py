"""See a contraction with windows as one of cuDNN's three passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitloom._engine.backends.cuda.cudnn import Convolution, Pass
from jitloom._engine.backends.cuda.steps import fits_int32
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.contraction import Contraction, Factor, extent_hint
from jitloom._engine.ir.algebra import bounds_mask, coordinates, floordiv, ravel
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, product
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reindex, reshape
from jitloom._engine.ir.sizes import as_size, settle_extent

UNIT = Axis("unit", 1)
Dimensions = list[Sequence[Axis]]
"""For each axis of one of cuDNN's tensors, the contraction's axes that make it up."""


class _Frame(NamedTuple):
    """An axis of the image as cuDNN will see it, its start in the real one, and its padding."""

    axis: Axis
    start: Index
    padding: Index


class _Slide(NamedTuple):
    """The image is read, or written, at `position * stride + tap * dilation + offset`."""

    position: Axis
    tap: Axis
    stride: int
    dilation: int
    offset: Index
    extent: Index
    """The image's."""

    def framed(self, name: str) -> _Frame:
        """cuDNN pads both ends alike and derives the number of positions.

        Where that does not give ours, it sees exactly the stretch that the windows cover.
        """
        span = (self.tap.extent - 1) * self.dilation + 1
        room = self.extent - self.offset * 2 - span
        positions = floordiv(room, self.stride) + 1
        is_padding = as_size(self.offset) <= 0 <= as_size(room)
        if is_padding and as_size(positions) == as_size(self.position.extent):
            return _Frame(Axis(name, self.extent), 0, -self.offset)
        covered = settle_extent((self.position.extent - 1) * self.stride + span)
        return _Frame(Axis(name, covered), self.offset, 0)


def as_convolution(contraction: Contraction) -> Node | None:
    """cuDNN gives its result in its operands' type, so 16 bits serve only where that is wanted.

    Rounding before a bias, as PyTorch does on a GPU, keeps the convolution on tensor cores.
    """
    left, right = contraction.left, contraction.right
    if left.node.dtype not in (contraction.rounded_to, contraction.biased_to):
        left, right = left.cast(contraction.dtype), right.cast(contraction.dtype)
    if contraction.windows:
        return _scattering(contraction, left, right)
    return _gathering(contraction, left, right)


def _slides(contraction: Contraction, image: Factor) -> dict[int, _Slide] | None:
    """By axis of the image, each window that it is read through, with a row as its position."""
    found: dict[int, _Slide] = {}
    for number, (index, extent) in enumerate(zip(image.index, image.node.extents, strict=True)):
        strides, offset = affine(index) or ({}, 0)
        position = next((axis for axis in strides if axis in contraction.rows), UNIT)
        tap = next((axis for axis in strides if axis in contraction.depth), UNIT)
        is_padded = not set(bounds_mask([index], [extent])).isdisjoint(image.mask)
        if not is_padded and UNIT in (position, tap):
            continue
        stride, dilation = strides.get(position, 1), strides.get(tap, 1)
        elsewhere = axes_of(*image.index[:number], *image.index[number + 1 :])
        if set(strides) - {position, tap} or not elsewhere.isdisjoint(strides):
            return None
        if not (
            isinstance(stride, int) and isinstance(dilation, int) and min(stride, dilation) > 0
        ):
            return None
        found[number] = _Slide(position, tap, stride, dilation, offset, extent)
    return found if 1 <= len(found) <= 3 else None


def _gathering(contraction: Contraction, image: Factor, other: Factor) -> Node | None:
    """The forward pass sums over the taps, and the weight gradient over the positions."""
    found = _slides(contraction, image)
    if found is None:
        return None
    slides = list(found.values())
    positions, taps = [s.position for s in slides], [s.tap for s in slides]
    samples = [axis for axis in contraction.rows if axis not in positions]
    channels = [axis for axis in contraction.depth if axis not in taps]
    is_forward = extent_hint(positions) >= extent_hint(taps)
    if not is_forward:
        samples, channels = channels, samples
        slides = [
            _Slide(s.tap, s.position, s.dilation, s.stride, s.offset, s.extent) for s in slides
        ]

    index = list(image.index)
    frames = [slide.framed(f"x{n}") for n, slide in enumerate(slides)]
    for number, frame in zip(found, frames, strict=True):
        index[number] = coordinates([frame.axis])[0] + frame.start
    edges = bounds_mask([index[number] for number in found], [slide.extent for slide in slides])
    image = Factor(image.node, tuple(index), edges)
    x, w, y = _dimensions(contraction.batch, samples, channels, contraction.columns, slides, frames)
    kind: Pass = "Forward" if is_forward else "BackwardFilter"
    operands = (image, x), (other, w if is_forward else y)
    result = _call(kind, operands, (x, w, y), slides, frames)
    return None if result is None else _unpacked(result, y if is_forward else w, contraction, {})


def _scattering(contraction: Contraction, grad: Factor, weight: Factor) -> Node | None:
    if len(contraction.windows) > 3:
        return None
    slides = [
        _Slide(w.position, w.tap, w.stride, w.dilation, w.offset, w.axis.extent)
        for w in contraction.windows
    ]
    frames = [slide.framed(f"x{n}") for n, slide in enumerate(slides)]
    shifted: dict[Axis, Index] = {
        axis: window.axis - start
        for window, (axis, start, _) in zip(contraction.windows, frames, strict=True)
    }
    samples = [a for a in contraction.rows if all(a != w.axis for w in contraction.windows)]
    x, w, y = _dimensions(
        contraction.batch, samples, contraction.columns, contraction.depth, slides, frames
    )
    result = _call("BackwardData", ((weight, w), (grad, y)), (x, w, y), slides, frames)
    return None if result is None else _unpacked(result, x, contraction, shifted)


def _dimensions(
    groups: Sequence[Axis],
    samples: Sequence[Axis],
    channels: Sequence[Axis],
    filters: Sequence[Axis],
    slides: Sequence[_Slide],
    frames: Sequence[_Frame],
) -> tuple[Dimensions, Dimensions, Dimensions]:
    """cuDNN wants at least two spatial axes."""
    filler: Dimensions = [[]] * (len(slides) == 1)
    return (
        [samples, [*groups, *channels], *filler, *([frame.axis] for frame in frames)],
        [[*groups, *filters], channels, *filler, *([slide.tap] for slide in slides)],
        [samples, [*groups, *filters], *filler, *([slide.position] for slide in slides)],
    )


def _extents(dimensions: Dimensions) -> tuple[Index, ...]:
    return tuple(product(axis.extent for axis in axes) for axes in dimensions)


def _call(
    kind: Pass,
    operands: Sequence[tuple[Factor, Dimensions]],
    tensors: tuple[Dimensions, Dimensions, Dimensions],
    slides: Sequence[_Slide],
    frames: Sequence[_Frame],
) -> Node | None:
    """The result, with its axes in cuDNN's logical order."""
    x, w, y = map(_extents, tensors)
    if not fits_int32(*map(product, (x, w, y))):
        return None
    dtype, filler = operands[0][0].node.dtype, len(slides) == 1
    tensor_cores = dtype is not dtype.working or (dtype is FLOAT32 and SETTINGS.cudnn_allow_tf32)
    routine = Convolution(
        kind,
        x,
        w,
        y,
        padding=(0,) * filler + tuple(frame.padding for frame in frames),
        stride=(1,) * filler + tuple(slide.stride for slide in slides),
        dilation=(1,) * filler + tuple(slide.dilation for slide in slides),
        dtype=dtype,
        tensor_cores=tensor_cores,
        deterministic=SETTINGS.deterministic or SETTINGS.cudnn_deterministic,
    )
    order = routine.order

    def packed(factor: Factor, dimensions: Dimensions) -> Node:
        axes = [axis for group in dimensions for axis in group if axis.extent != 1]
        return stored(reshape(factor.over(axes).node, _extents(dimensions)), order)

    extents = {"Forward": y, "BackwardData": x, "BackwardFilter": w}[kind]
    args = tuple(packed(*operand) for operand in operands)
    result = Node(routine, args, ArrayType([extents[n] for n in order], dtype))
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
