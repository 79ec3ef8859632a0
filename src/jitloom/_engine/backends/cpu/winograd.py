"""Which contractions are 3x3 convolutions worth taking to winograd.h, and its routines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitloom._engine.backends.compiled import Shifted
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import (
    TILE_ROWS,
    CpuLibraryCall,
    Launch,
    LaunchArgument,
    Prepackable,
    by_stride,
    library_source,
    sink,
    strided,
    tile_columns,
)
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.decompose import sum_last_axis
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import bounds_mask, ceildiv, maximum, minimum
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, hint, product
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import reindex
from jitloom._engine.ir.sizes import as_size

MOST_CHANNELS = 1024
MOST_PATCHES = 72
BLOCK_FILTERS = 64
BLOCK_CHANNELS = 64
DEPTH_PATCHES = 64
CACHED_BYTES = 1 << 18
"""What a block's points may take of a core's own cache."""
LEAST_SAVING = 1 << 21
"""In multiply-adds. Less does not repay compiling the routines."""
LEAST_GRADIENT_PATCHES = 18
"""With fewer, a trained network's sparse channels leave too many taps to be summed again."""
MOST_IMBALANCE = {"forward": 256, "gradient": 2048}
"""See winograd.h. With less, much of a trained ResNet's work would be summed plainly."""


def _source(kind: str, function: str, patch: int) -> KernelSource:
    return library_source(
        ("winograd.h", f"winograd_{kind}.h"),
        function,
        FLOAT32,
        PATCH=patch,
        MAX_CHANNELS=MOST_CHANNELS,
        MAX_IMBALANCE=MOST_IMBALANCE[kind],
        BLOCK_FILTERS=BLOCK_FILTERS,
        BLOCK_CHANNELS=BLOCK_CHANNELS,
        K_PATCHES=DEPTH_PATCHES,
    )


class Shape(NamedTuple):
    """The height and the width are those of the convolution's result."""

    samples: Index
    height: Index
    width: Index
    channels: Index
    filters: Index

    def patches(self, patch: int) -> Index:
        return self.samples * ceildiv(self.height, patch) * ceildiv(self.width, patch)

    def best_patch(self) -> int | None:
        """The side of the patches that cost least, in multiply-adds, or None for a plain sum."""
        pairs, lanes = hint(self.channels * self.filters), hint(self.channels + self.filters)

        def cost(patch: int) -> int:
            # A point of a patch costs about 16 for each channel, and one of a filter about 12.
            patches = hint(self.patches(patch))
            return (patch + 2) ** 2 * ((patches + 12) * pairs + 16 * patches * lanes)

        plain = 9 * (hint(self.patches(1)) + 12) * pairs
        patch = min((2, 4), key=cost)
        return patch if cost(patch) < min(0.8 * plain, plain - LEAST_SAVING) else None


class Place(NamedTuple):
    """The offset of an operand's origin, and the rest of its `image_t` or `weights_t`."""

    start: Index
    rest: tuple[Index, ...]

    def arguments(self, buffer: Buffer) -> list[LaunchArgument]:
        return [Shifted(buffer, self.start), *self.rest]


@dataclass(frozen=True)
class TransformFilters(CpuLibraryCall):
    patch: int
    channels: Index
    filters: Index
    weights: Place

    @property
    def tasks(self) -> Index:
        return ceildiv(self.filters, tile_columns(FLOAT32)) * ceildiv(self.channels, BLOCK_CHANNELS)

    @property
    def size(self) -> Index:
        steps = minimum(self.channels, BLOCK_CHANNELS) + 1
        return self.tasks * ((self.patch + 2) ** 2 + 9) * steps * tile_columns(FLOAT32)

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        return Launch(
            _source("forward", "transform_filters", self.patch),
            [result, self.channels, self.filters, *self.weights.arguments(reads[0])],
            tasks=self.tasks,
            work=self.size * 8,
            rearranges=True,
        )


@dataclass(frozen=True)
class Winograd(Prepackable):
    """[samples, height, width, filters], from the image and the weights."""

    patch: int
    shape: Shape
    image: Place
    weights: Place

    @property
    def repeats(self) -> int:
        return -(-hint(self.shape.patches(self.patch)) // self._block())

    def packer(self, dtype: DType) -> tuple[CpuLibraryCall, Index] | None:
        spread = TransformFilters(self.patch, self.shape.channels, self.shape.filters, self.weights)
        return spread, spread.size

    @property
    def epilogue_space(self) -> tuple[Index, ...]:
        return 1, self.shape.patches(1), self.shape.filters

    @property
    def operations(self) -> Index:
        return product(self.shape) * 18

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        (image, weights), spread = reads[:2], reads[2] if reads[2:] else 0
        block, across = self._block(), ceildiv(self.shape.filters, BLOCK_FILTERS)
        return Launch(
            _source("forward", "winograd_conv", self.patch),
            [
                *(spread, *sink(result, epilogue), block, *self.shape),
                *self.image.arguments(image),
                *self.weights.arguments(weights),
                *(epilogue.arguments if epilogue else ()),
            ],
            tasks=ceildiv(self.shape.patches(self.patch), block) * across,
            work=product(self.shape) * 3,
        )

    def _block(self) -> int:
        """Few patches keep their points in cache, and many make the filters worth fetching."""
        shape, points = self.shape, (self.patch + 2) ** 2
        most = CACHED_BYTES // (4 * points * hint(shape.channels))
        most = min(most, MOST_PATCHES) if most >= 3 * TILE_ROWS else MOST_PATCHES
        patches = shape.patches(self.patch)
        if not isinstance(patches, int):
            return most // TILE_ROWS * TILE_ROWS
        strips, across = -(-patches // TILE_ROWS), -(-hint(shape.filters) // BLOCK_FILTERS)
        blocks = -(-strips // (most // TILE_ROWS))
        while blocks * across % thread_count() and blocks < min(strips // 2, 8 * thread_count()):
            blocks += 1
        return -(-strips // blocks) * TILE_ROWS


@dataclass(frozen=True)
class WinogradGradient(CpuLibraryCall):
    """[parts, filters, channels, 3, 3], from the image and the gradient of the result."""

    patch: int
    shape: Shape
    image: Place
    grad: Place

    @property
    def blocks(self) -> Index:
        shape = self.shape
        return ceildiv(shape.channels, BLOCK_CHANNELS) * ceildiv(shape.filters, BLOCK_FILTERS)

    @property
    def parts(self) -> Index:
        patches = self.shape.patches(self.patch)
        wanted = max(min(16 // hint(self.blocks), hint(patches) // DEPTH_PATCHES), 1)
        return wanted if isinstance(patches, int) else minimum(patches, wanted)

    @property
    def operations(self) -> Index:
        return product(self.shape) * 18

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        images = *self.image.arguments(reads[0]), *self.grad.arguments(reads[1])
        return Launch(
            _source("gradient", "winograd_weight_grad", self.patch),
            [result, self.parts, *self.shape, *images],
            tasks=self.parts * self.blocks,
            work=product(self.shape) * 3,
        )


class _Slide(NamedTuple):
    """Axis `number` of the image is read at `position + tap + offset`."""

    number: int
    position: Axis
    tap: Axis
    offset: Index


def by_winograd(contraction: Contraction, layouts: Layouts) -> Node | None:
    """The result, if this is a 3x3 convolution or its weights' gradient and the method pays."""
    left, right = contraction.lhs, contraction.rhs
    if not SETTINGS.allow_winograd or contraction.dtype is not FLOAT32 or right.mask:
        return None
    slides = _slides(contraction)
    if slides is None or extent_hint(contraction.batch) > 1:
        return None
    positions, taps = [s.position for s in slides], [s.tap for s in slides]
    is_forward = taps[0] in contraction.k
    samples, channels = (
        [axis for axis in axes if axis not in positions + taps and axis.extent != 1]
        for axes in (contraction.m, contraction.k)[:: 1 if is_forward else -1]
    )
    groups = samples, positions[:1], positions[1:], channels, contraction.n
    shape = Shape(*(product(axis.extent for axis in axes) for axes in groups))
    patch = shape.best_patch()
    if patch is None or any(as_size(n) > MOST_CHANNELS for n in (shape.channels, shape.filters)):
        return None
    if not is_forward and hint(shape.patches(patch)) < LEAST_GRADIENT_PATCHES:
        return None

    node, strides, start = _channels_last(left, channels, layouts)
    samples, channels = by_stride(samples, strides), by_stride(channels, strides)
    inside = [
        (
            maximum(-s.offset, 0),
            minimum(left.node.extents[s.number] - s.offset, s.position.extent + 2),
        )
        for s in slides
    ]
    image = _image(start, strides, samples, positions, channels, inside)

    filters = list(contraction.n)
    other, strides, start = _channels_last(right, [] if is_forward else filters, layouts)
    filters = by_stride(filters, strides)
    if is_forward:
        by_filter, by_channel = strided(filters, strides), strided(channels, strides)
        if image is None or len(by_filter) != 1 or len(by_channel) != 1:
            return None
        weights = Place(start, (by_filter[0][1], by_channel[0][1], *(strides[t] for t in taps)))
        routine, axes = Winograd(patch, shape, image, weights), samples + positions + filters
        result = Node(routine, (node, other), ArrayType([a.extent for a in axes], FLOAT32))
        return reindex(result, contraction.result_axes, axes, in_bounds=True)

    grad = _image(start, strides, samples, positions, filters, [(0, a.extent) for a in positions])
    if image is None or grad is None:
        return None
    gradient = WinogradGradient(patch, shape, image, grad)
    part = [Axis("part", gradient.parts)] if gradient.parts != 1 else []
    axes = part + filters + channels + taps
    result = Node(gradient, (node, other), ArrayType([a.extent for a in axes], FLOAT32))
    result = reindex(result, (*contraction.result_axes, *part), axes, in_bounds=True)
    return sum_last_axis(result) if part else result


def _slides(contraction: Contraction) -> list[_Slide] | None:
    """Two windows of three taps at stride 1, if the left factor has those and no other padding."""
    left, rows = contraction.lhs, set(contraction.m)
    slides = []
    for number, index in enumerate(left.index):
        strides, offset = affine(index) or ({}, 0)
        if list(strides.values()) != [1, 1] or len(rows.intersection(strides)) != 1:
            continue
        tap, position = sorted(strides, key=lambda axis: (axis.extent != 3, axis in rows))
        elsewhere = axes_of(*left.index[:number], *left.index[number + 1 :])
        if tap.extent == 3 and elsewhere.isdisjoint(strides):
            slides.append(_Slide(number, position, tap, offset))
    if len(slides) != 2 or (slides[0].tap in rows) != (slides[1].tap in rows):
        return None
    numbers = [slide.number for slide in slides]
    edges = bounds_mask([left.index[n] for n in numbers], [left.node.extents[n] for n in numbers])
    return slides if set(left.mask) <= set(edges) else None


def _channels_last(
    factor: Factor, channels: Sequence[Axis], layouts: Layouts
) -> tuple[Node, dict[Axis, Index], Index]:
    """The factor's node in memory, and the strides and the start of its index there."""
    node = factor.stored_with_last(channels, layouts.order(factor.node)).node
    return node, *layouts.strides(node, factor.index)


def _image(
    start: Index,
    strides: dict[Axis, Index],
    samples: Sequence[Axis],
    positions: Sequence[Axis],
    channels: Sequence[Axis],
    inside: Sequence[tuple[Index, Index]],
) -> Place | None:
    by_sample, by_channel = strided(samples, strides) or ((1, 0),), strided(channels, strides)
    if len(by_sample) != 1 or [stride for _, stride in by_channel] != [1]:
        return None
    axes = [n for a, ends in zip(positions, inside, strict=True) for n in (strides[a], *ends)]
    return Place(start, (by_sample[0][1], *axes))
