"""Which contractions are 3x3 convolutions worth taking to winograd.h, and its library calls."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import (
    TILE_M,
    CpuLibraryCall,
    Launch,
    LaunchArgument,
    Pack,
    Prepackable,
    Unpack,
    by_stride,
    is_dense,
    library_source,
    microkernel,
    output_arguments,
    strided,
    tile_n,
)
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.codegen.writer import Shifted
from jitloom._engine.compiler.graph_passes.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import bounds_mask, ceildiv, maximum, minimum
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, extents_of, hint, product, volume
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import reduce_last, reindex
from jitloom._engine.ir.sizes import as_size

MAX_CHANNELS = 1024
MAX_PATCHES = 72
MAX_TRANSFORMS = 3
BLOCK_FILTERS = 64
BLOCK_CHANNELS = 64
K_PATCHES = 64
POINTS_PITCH = BLOCK_CHANNELS + 16
"""From one patch to the next in a weight's gradient. The padding spreads them over cache sets."""
CACHED_BYTES = 1 << 18
"""What a block's points may take of a core's own cache."""
MIN_SAVING = 1 << 21
"""In multiply-adds. Less does not repay compiling the kernels."""
MIN_GRADIENT_PATCHES = 18
"""With fewer, a trained network's sparse channels leave too many taps to be summed again."""
MAX_IMBALANCE = {"forward": 256, "gradient": 2048}
"""See winograd.h. With less, much of a trained ResNet's work would be summed directly."""


def _source(kind: str, function: str, patch: int) -> KernelSource:
    return library_source(
        ("winograd.h", f"winograd_{kind}.h"),
        function,
        FLOAT32,
        PATCH=patch,
        MAX_CHANNELS=MAX_CHANNELS,
        MAX_IMBALANCE=MAX_IMBALANCE[kind],
        BLOCK_FILTERS=BLOCK_FILTERS,
        BLOCK_CHANNELS=BLOCK_CHANNELS,
        K_PATCHES=K_PATCHES,
        POINTS_PITCH=POINTS_PITCH,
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

    def best_patch(self, is_packed: bool) -> int | None:
        """The side of the patches that cost least, in multiply-adds, or None for a direct sum."""
        pairs, lanes = hint(self.channels * self.filters), hint(self.channels + self.filters)

        def cost(patch: int) -> int:
            # A point of a patch costs about 16 for each channel, and one of a filter about 12,
            # of which half is packing.
            patches = hint(self.patches(patch))
            return (patch + 2) ** 2 * (
                (patches + (6 if is_packed else 12)) * pairs + 16 * patches * lanes
            )

        direct = 9 * (hint(self.patches(1)) + 12) * pairs
        patch = min((2, 4), key=cost)
        return patch if cost(patch) < min(0.8 * direct, direct - MIN_SAVING) else None


class Operand(NamedTuple):
    """The offset of an operand's origin, and the rest of its `image_t` or `weights_t`."""

    start: Index
    rest: tuple[Index, ...]

    def arguments(self, buffer: Buffer) -> list[LaunchArgument]:
        return [Shifted(buffer, self.start), *self.rest]


@dataclass(frozen=True)
class TransformFilters(Pack):
    patch: int
    channels: Index
    filters: Index
    weights: Operand
    has_points: bool
    """If not, it has only the taps, which take no more room than the weights."""

    @property
    def tasks(self) -> Index:
        return ceildiv(self.filters, tile_n(FLOAT32)) * ceildiv(self.channels, BLOCK_CHANNELS)

    @property
    def size(self) -> Index:
        steps = minimum(self.channels, BLOCK_CHANNELS) + 1
        return self.tasks * (self.has_points * (self.patch + 2) ** 2 + 9) * steps * tile_n(FLOAT32)

    def inverse(self, size: Index) -> Unpack | None:
        axes = zip((self.filters, self.channels, 3, 3), self.weights.rest, strict=True)
        return _unpack_filters if not self.has_points and is_dense(axes, size) else None

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        return Launch(
            _source("forward", "transform_filters", self.patch),
            [
                result,
                int(self.has_points),
                self.channels,
                self.filters,
                *self.weights.arguments(reads[0]),
            ],
            tasks=self.tasks,
            work=self.size * 8,
        )


def _unpack_filters(arguments: Sequence[int], packed: Any, plain: Any) -> None:
    (_, channels, filters, start, *strides), tile = arguments, tile_n(FLOAT32)
    steps = [4 * stride for stride in strides]
    weights = np.ndarray((filters, channels, 3, 3), np.uint32, plain, 4 * start, steps)
    corners = itertools.product(range(0, filters, tile), range(0, channels, BLOCK_CHANNELS))
    for number, (first, c0) in enumerate(corners):
        part = weights[first : first + tile, c0 : c0 + BLOCK_CHANNELS]
        offset = 4 * tile * (number * 9 * (min(channels, BLOCK_CHANNELS) + 1) + 2)  # past its norms
        taps = np.ndarray((3, 3, part.shape[1], tile), np.uint32, packed, offset)
        part[...] = taps.transpose(3, 2, 0, 1)[: len(part)]


@dataclass(frozen=True)
class Winograd(Prepackable):
    """[samples, height, width, filters], from the image and the weights."""

    patch: int
    shape: Shape
    image: Operand
    weights: Operand
    skips_padding: bool

    @property
    def repeats(self) -> int:
        return -(-hint(self.shape.patches(self.patch)) // self._block())

    def prepack_call(self) -> Pack | None:
        shape, has_points = self.shape, self._has_points
        patch = self.patch if has_points else 2  # the taps are the same for both
        return TransformFilters(patch, shape.channels, shape.filters, self.weights, has_points)

    @property
    def _has_points(self) -> bool:
        """Whether the filters' points serve so many blocks that they are worth storing."""
        return self.repeats > MAX_TRANSFORMS

    @property
    def epilogue_space(self) -> tuple[Index, ...]:
        return 1, self.shape.patches(1), self.shape.filters

    @property
    def operations(self) -> Index:
        return product(self.shape) * 18

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        (image, weights), transformed = reads[:2], reads[2] if reads[2:] else 0
        block, across = self._block(), ceildiv(self.shape.filters, BLOCK_FILTERS)
        count = ceildiv(self.shape.patches(self.patch), block) * across
        # The parts of one task transform their patches only once.
        parts = max(min(hint(across), hint(count) // thread_count()), 1)
        while parts > 1 and -(-hint(count) // parts) % thread_count() and hint(count) < 8 * parts:
            parts -= 1
        return Launch(
            _source("forward", "winograd_conv", self.patch),
            [
                microkernel(FLOAT32),
                *(transformed, *output_arguments(result, epilogue), block),
                *(int(self.skips_padding), int(self._has_points), parts, *self.shape),
                *self.image.arguments(image),
                *self.weights.arguments(weights),
                *(epilogue.arguments if epilogue else ()),
            ],
            tasks=ceildiv(count, parts),
            work=product(self.shape) * 3,
        )

    def _block(self) -> int:
        """Few patches keep their points in cache, and many make the filters worth fetching."""
        shape, points = self.shape, (self.patch + 2) ** 2
        limit = CACHED_BYTES // (4 * points * hint(shape.channels))
        limit = min(limit, MAX_PATCHES) if limit >= 3 * TILE_M else MAX_PATCHES
        patches = shape.patches(self.patch)
        if not isinstance(patches, int):
            return limit // TILE_M * TILE_M
        strips, across = -(-patches // TILE_M), -(-hint(shape.filters) // BLOCK_FILTERS)
        blocks = -(-strips // (limit // TILE_M))
        while blocks * across % thread_count() and blocks < min(strips // 2, 8 * thread_count()):
            blocks += 1
        return -(-strips // blocks) * TILE_M


@dataclass(frozen=True)
class WinogradGradient(CpuLibraryCall):
    """[splits, filters, channels, 3, 3], from the image and the gradient of the result."""

    patch: int
    shape: Shape
    image: Operand
    grad: Operand

    @property
    def blocks(self) -> Index:
        shape = self.shape
        return ceildiv(shape.channels, BLOCK_CHANNELS) * ceildiv(shape.filters, BLOCK_FILTERS)

    @property
    def splits(self) -> Index:
        patches = self.shape.patches(self.patch)
        wanted = max(min(16 // hint(self.blocks), hint(patches) // K_PATCHES), 1)
        return wanted if isinstance(patches, int) else minimum(patches, wanted)

    @property
    def operations(self) -> Index:
        return product(self.shape) * 18

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        images = *self.image.arguments(reads[0]), *self.grad.arguments(reads[1])
        return Launch(
            _source("gradient", "winograd_weight_grad", self.patch),
            [microkernel(FLOAT32, POINTS_PITCH, 4), result, self.splits, *self.shape, *images],
            tasks=self.splits * self.blocks,
            work=product(self.shape) * 3,
        )


class _Window(NamedTuple):
    """Axis `number` of the image is read at `position + tap + offset`."""

    number: int
    position: Axis
    tap: Axis
    offset: Index


def as_winograd(contraction: Contraction, layouts: Layouts) -> Node | None:
    """The result, if this is a 3x3 convolution or its weights' gradient and the method pays."""
    lhs, rhs = contraction.lhs, contraction.rhs
    if not SETTINGS.allow_winograd or contraction.dtype is not FLOAT32 or rhs.mask:
        return None
    windows = _windows(contraction)
    if windows is None or extent_hint(contraction.batch) > 1:
        return None
    positions, taps = [w.position for w in windows], [w.tap for w in windows]
    is_forward = taps[0] in contraction.k
    samples, channels = (
        [axis for axis in axes if axis not in positions + taps and axis.extent != 1]
        for axes in (contraction.m, contraction.k)[:: 1 if is_forward else -1]
    )
    groups = samples, positions[:1], positions[1:], channels, contraction.n
    shape = Shape(*(volume(axes) for axes in groups))
    patch = shape.best_patch(is_forward and rhs.is_weight)
    if patch is None or any(as_size(n) > MAX_CHANNELS for n in (shape.channels, shape.filters)):
        return None
    if not is_forward and hint(shape.patches(patch)) < MIN_GRADIENT_PATCHES:
        return None

    node, strides, start = _channels_last(lhs, channels, layouts)
    samples, channels = by_stride(samples, strides), by_stride(channels, strides)
    inside = [
        (
            maximum(-w.offset, 0),
            minimum(lhs.node.extents[w.number] - w.offset, w.position.extent + 2),
        )
        for w in windows
    ]
    image = _image(start, strides, samples, positions, channels, inside)

    filters = list(contraction.n)
    other, strides, start = _channels_last(rhs, [] if is_forward else filters, layouts)
    filters = by_stride(filters, strides)
    if is_forward:
        by_filter, by_channel = strided(filters, strides), strided(channels, strides)
        if image is None or len(by_filter) != 1 or len(by_channel) != 1:
            return None
        weights = Operand(start, (by_filter[0][1], by_channel[0][1], *(strides[t] for t in taps)))
        call = Winograd(patch, shape, image, weights, lhs.skips_padding)
        axes = samples + positions + filters
        result = Node(call, (node, other), ArrayType(extents_of(axes), FLOAT32))
        return reindex(result, contraction.result_axes, axes, in_bounds=True)

    grad = _image(start, strides, samples, positions, filters, [(0, a.extent) for a in positions])
    if image is None or grad is None:
        return None
    gradient = WinogradGradient(patch, shape, image, grad)
    split = [Axis("part", gradient.splits)] if gradient.splits != 1 else []
    axes = split + filters + channels + taps
    result = Node(gradient, (node, other), ArrayType(extents_of(axes), FLOAT32))
    result = reindex(result, (*contraction.result_axes, *split), axes, in_bounds=True)
    return reduce_last("add", result) if split else result


def _windows(contraction: Contraction) -> list[_Window] | None:
    """Two windows of three taps at stride 1, if the lhs has those and no other padding."""
    lhs, m = contraction.lhs, set(contraction.m)
    windows = []
    for number, index in enumerate(lhs.index):
        strides, offset = affine(index) or ({}, 0)
        if list(strides.values()) != [1, 1] or len(m.intersection(strides)) != 1:
            continue
        tap, position = sorted(strides, key=lambda axis: (axis.extent != 3, axis in m))
        elsewhere = axes_of(*lhs.index[:number], *lhs.index[number + 1 :])
        if tap.extent == 3 and elsewhere.isdisjoint(strides):
            windows.append(_Window(number, position, tap, offset))
    if len(windows) != 2 or (windows[0].tap in m) != (windows[1].tap in m):
        return None
    numbers = [window.number for window in windows]
    edges = bounds_mask([lhs.index[n] for n in numbers], [lhs.node.extents[n] for n in numbers])
    return windows if set(lhs.mask) <= set(edges) else None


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
) -> Operand | None:
    by_sample, by_channel = strided(samples, strides) or ((1, 0),), strided(channels, strides)
    if len(by_sample) != 1 or [stride for _, stride in by_channel] != [1]:
        return None
    axes = [n for a, ends in zip(positions, inside, strict=True) for n in (strides[a], *ends)]
    return Operand(start, (by_sample[0][1], *axes))
