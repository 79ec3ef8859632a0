"""The ops of object detectors: IoU, NMS, pooling over regions of interest, deformable convolution.

A region is a row `[image, left, top, right, bottom]`, which `scale` takes to the input's pixels.
It is cut into `shape` bins. How many pixels a bin reads depends on the data, so each op takes a
bound on that, which the composite before it gives.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import floordiv, mod
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, INT32
from jitloom._engine.ir.elementwise import (
    CEIL,
    COS,
    FLOOR,
    MAXIMUM,
    MINIMUM,
    SIN,
    check_index,
    full_like,
    where,
)
from jitloom._engine.ir.expr import Axis, Index, Lookup
from jitloom._engine.ir.node import Node, Shape, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import check_float, check_parameter
from jitloom._engine.ops.convolution import Sliding
from jitloom._engine.ops.elementwise import as_float, like, round_half_away
from jitloom._engine.ops.reductions import arg_reduce
from jitloom._engine.ops.shapes import along
from jitloom._engine.ops.vision import laid_out_for_lookups

Point = tuple[Node, Node]
Taps = list[tuple[Node, Node]]
"""The two pixels around each coordinate along one axis, with their weights. -1 reads as zero."""

_NMS_BLOCK = 32
"""The best boxes left are settled among themselves, and then suppress the others together."""


def nms(boxes: NDArray[Any], scores: NDArray[Any], limit: float) -> NDArray[Any]:
    """Best first, the boxes whose intersection over union with each better one kept is in `limit`.

    A box is `[left, top, right, bottom]`.
    """
    waiting, kept = np.lexsort((-scores, ~np.isnan(scores))), []
    # A row for each coordinate and one for the areas; the columns are those of `waiting`.
    table = np.vstack([boxes.T, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)])[:, waiting]
    with np.errstate(all="ignore"):
        while waiting.size:
            block, table = table[:, :_NMS_BLOCK], table[:, _NMS_BLOCK:]
            bits = np.packbits(_overlap(block, block, limit), axis=1, bitorder="little")
            chosen, suppressed = [], 0
            for number, row in enumerate(bits):
                if not suppressed >> number & 1:
                    chosen.append(number)
                    suppressed |= int.from_bytes(row, "little")
            kept += waiting[chosen].tolist()
            stays = ~_overlap(block[:, chosen], table, limit).any(axis=0)
            waiting, table = waiting[_NMS_BLOCK:][stays], table.compress(stays, axis=1)
    return np.array(kept, np.int64)


def _overlap(first: NDArray[Any], second: NDArray[Any], limit: float) -> NDArray[np.bool_]:
    """For each pair of columns of `nms`'s table, whether the two boxes exceed `limit`."""
    first, second = first[:, :, None], second[:, None]
    sides = np.minimum(first[2:4], second[2:4])
    sides -= np.maximum(first[:2], second[:2])
    shared = np.multiply(*sides.clip(0, np.inf, out=sides))
    ratios: NDArray[Any] = shared / (first[4] + second[4] - shared)
    return ratios > np.float64(limit)


def _clamped(x: Node, limit: Node) -> Node:
    return MINIMUM(MAXIMUM(x, -limit), limit)


def _clamped_integral(start: Point, end: Point, limits: Point) -> Node:
    """The integral of x dy along an edge, once each of its points is clamped to ±`limits`."""
    (x0, y0), (x1, y1), (wide, tall) = start, end, limits
    heights = [_clamped(y, tall) for y in (y0, y1)]
    ends = [x0 + (x1 - x0) * (y - y0) / (y1 - y0) for y in heights]
    low, high = MINIMUM(*ends), MAXIMUM(*ends)
    first, last = _clamped(low, wide), _clamped(high, wide)
    left = MINIMUM(high, -wide) - MINIMUM(low, -wide)
    right = MAXIMUM(high, wide) - MAXIMUM(low, wide)
    total = (right - left) * wide + (last - first) * (first + last) / 2
    mean = where(low < high, total / (left + (last - first) + right), first)
    return where(heights[0].eq(heights[1]), 0, (heights[1] - heights[0]) * mean)


@composite
def rotated_iou(first: Node, second: Node) -> Node:
    """Of each pair of boxes `[centre x, centre y, width, height, degrees anticlockwise]`.

    One's outline, clamped to the other box, encloses their intersection, whose area then follows
    from Green's theorem. No crossings are sought, so edges may coincide.
    """
    if any(boxes.ndim != 2 or boxes.shape[1] != 5 for boxes in (first, second)):
        raise ShapeError(
            "Rotated boxes are rows [cx, cy, w, h, degrees], but got shapes "
            f"{list(first.shape)} and {list(second.shape)}."
        )
    pairs = axes_over(first.shape[0], second.shape[0])
    (x0, y0, w0, h0, angle0), (x1, y1, w1, h1, angle1) = (
        [_spread(as_float(boxes), pairs, (row, n)) for n in range(5)]
        for boxes, row in zip((first, second), pairs, strict=True)
    )
    # From here on the first box is upright, around the origin.
    cos, sin = (wave(angle0 * (math.pi / 180)) for wave in (COS, SIN))
    x, y = (x1 - x0) * cos - (y1 - y0) * sin, (x1 - x0) * sin + (y1 - y0) * cos
    cos, sin = (wave((angle1 - angle0) * (math.pi / 180)) for wave in (COS, SIN))
    corners = [
        (x + u * w1 * cos + v * h1 * sin, y - u * w1 * sin + v * h1 * cos)
        for u, v in ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))
    ]
    edges = itertools.pairwise([*corners, corners[0]])
    shared: Any = sum(_clamped_integral(*edge, (w0 / 2, h0 / 2)) for edge in edges)
    # Boxes that an axis separates get exactly zero, where the sum leaves a rounding error.
    gaps = (
        abs(2 * x) - w0 - abs(w1 * cos) - abs(h1 * sin),
        abs(2 * y) - h0 - abs(w1 * sin) - abs(h1 * cos),
        abs(2 * (x * cos - y * sin)) - w1 - abs(w0 * cos) - abs(h0 * sin),
        abs(2 * (x * sin + y * cos)) - h1 - abs(w0 * sin) - abs(h0 * cos),
    )
    smaller = MINIMUM(w0 * h0, w1 * h1)
    is_empty = (functools.reduce(MAXIMUM, gaps) >= 0) | (smaller <= 0)
    shared = MINIMUM(MAXIMUM(shared, 0), smaller)
    return where(is_empty, 0, shared / (w0 * h0 + w1 * h1 - shared)).cast(FLOAT32)


def _column(regions: Node, number: int) -> Node:
    """With shape [regions, 1, 1], to meet a bin's number and a position in the bin."""
    if regions.ndim != 2 or regions.shape[1] != 5:
        raise ShapeError(
            f"Regions are rows [image, x1, y1, x2, y2], but got shape {list(regions.shape)}."
        )
    space = axes_over(regions.shape[0], 1, 1)
    return reindex(as_float(detach(regions)), space, (space[0], number), in_bounds=True)


def _image_numbers(who: str, x: Node, regions: Node, shape: Shape) -> Node:
    if x.ndim != 4 or min(shape) < 1:
        raise ShapeError(f"{who} cannot pool shape {list(x.shape)} to size {list(shape)}.")
    check_float(who, x)
    numbers = reshape(_column(regions, 0), regions.shape[:1]).cast(INT32)
    return check_index(numbers, (numbers >= 0) & (numbers < x.shape[0]), x.shape[0], "image")


def _channels_per_bin(who: str, x: Node, shape: Shape) -> int:
    if x.shape[1] % (bins := math.prod(shape)):
        raise ShapeError(f"{who} cannot share {x.shape[1]} channels among {bins} bins.")
    return x.shape[1] // bins


def _counting(axis: int, count: int, x: Node) -> Node:
    """0, 1, ... along one of three axes, in the dtype of `x`."""
    (i,) = line = axes_over(count)
    return along(index(line, i, x.dtype), axis, 3)


def _clipped(x: Node, high: int) -> Node:
    return where(x > 0, where(x < high, x, high), 0)


def _greatest(counts: Node) -> Node:
    return reduce("maximum", where(counts > 1, counts, 1), range(counts.ndim)).cast(INT32)


def _aligned_bins(
    regions: Node, scale: Node, axis: int, bins: int, aligned: bool
) -> tuple[Node, Node]:
    """Where each region starts along the rows (0) or the columns (1), and the size of its bins."""
    start, end = (_column(regions, n - axis) * scale - (0.5 if aligned else 0) for n in (2, 4))
    return start, (end - start if aligned else MAXIMUM(end - start, 1)) / bins


@composite
def roi_align_samples(
    regions: Node, scale: Node, *, shape: Shape, aligned: bool
) -> tuple[Node, ...]:
    """Along each axis, the most samples that a bin takes at one for each pixel."""
    sizes = [_aligned_bins(regions, scale, *each, aligned)[1] for each in enumerate(shape)]
    return tuple(_greatest(CEIL(size)) for size in sizes)


@composite(sizes=("samples",))
def roi_align(
    x: Node,
    regions: Node,
    scale: Node,
    *,
    shape: Shape,
    samples: Shape,
    adaptive: bool,
    aligned: bool,
    position_sensitive: bool,
) -> Node:
    """The mean of a grid of bilinear `samples` in each bin, or of one for each pixel if `adaptive`.

    If `aligned`, pixels are centred on halves. If `position_sensitive`, each bin has its channels.
    """
    images = _image_numbers("roi_align", x, regions, shape)
    channels = _channels_per_bin("ps_roi_align", x, shape) if position_sensitive else x.shape[1]

    def taps(axis: int) -> Taps:
        extent = x.shape[2 + axis]
        start, size = _aligned_bins(regions, scale, axis, shape[axis], aligned)
        count = CEIL(size) if adaptive else full_like(size, 0) + samples[axis]
        sample = _counting(2, samples[axis], size)
        at = start + _counting(1, shape[axis], size) * size + (sample + 0.5) * size / count
        counts = (sample < count) & (at >= -1) & (at <= extent)
        at = _clipped(at, extent - 1)
        low = FLOOR(at)
        pairs = (low, 1 - (at - low)), (_clipped(low + 1, extent - 1), at - low)
        return [
            (where(counts, pixel, -1).cast(INT32), stored(where(counts, weight / count, 0)))
            for pixel, weight in pairs
        ]

    k, c, i, j, s, t = space = axes_over(regions.shape[0], channels, *shape, *samples)
    channel = (c * shape[0] + i) * shape[1] + j if position_sensitive else c
    count = 0 if position_sensitive else 4 * math.prod((regions.shape[0], *shape, *samples))
    pixels = laid_out_for_lookups(as_float(x), count)
    total: Any = 0
    for (row, down), (column, across) in itertools.product(taps(0), taps(1)):
        at = Lookup(0, k), channel, Lookup(1, k, i, s), Lookup(2, k, j, t)
        values = reindex(pixels, space, at, lookups=[images, row, column])
        weight = _spread(down, space, (k, i, s)) * _spread(across, space, (k, j, t))
        total = values * weight + total
    return like(reduce("add", total, [4, 5]), x)


def _spread(x: Node, space: Sequence[Axis], at: Sequence[Index]) -> Node:
    return reindex(x, space, at, in_bounds=True)


def _whole_bins(
    regions: Node, scale: Node, axis: int, bins: int, extent: int, inclusive: bool
) -> tuple[Node, Node]:
    """The first pixel of each bin and how many it has, as [regions, bins, 1].

    Unless `inclusive`, a region stops short of its last pixel, and of the image's.
    """
    start, end = (round_half_away(_column(regions, n - axis) * scale) for n in (2, 4))
    size = MAXIMUM(end - start + int(inclusive), 1) / bins
    extent = extent if inclusive else extent - 1
    number = _counting(1, bins, size)
    first = _clipped(FLOOR(number * size) + start, extent)
    return first, _clipped(CEIL((number + 1) * size) + start, extent) - first


def _pixels(first: Node, count: Node, window: int) -> Node:
    """Those of each bin, as [regions, bins, window], filled up with -1."""
    step = _counting(2, window, first)
    return where(step < count, first + step, -1).cast(INT32)


@composite(sizes=("extents",))
def roi_pool_window(
    regions: Node, scale: Node, *, shape: Shape, extents: Shape, inclusive: bool
) -> tuple[Node, ...]:
    """Along each axis, the most pixels that a bin has."""
    bins = [_whole_bins(regions, scale, n, shape[n], extents[n], inclusive) for n in (0, 1)]
    return tuple(_greatest(count) for _, count in bins)


@composite(sizes=("window",))
def roi_pool(
    x: Node, regions: Node, scale: Node, *, shape: Shape, window: Shape
) -> tuple[Node, Node]:
    """The greatest pixel of each bin and its flat position; 0 and -1 for an empty bin."""
    images = _image_numbers("roi_pool", x, regions, shape)
    bins = [_whole_bins(regions, scale, n, shape[n], x.shape[2 + n], True) for n in (0, 1)]
    rows, columns = (_pixels(*bins[n], window[n]) for n in (0, 1))
    x = laid_out_for_lookups(x, math.prod((regions.shape[0], *shape, *window)))
    k, c, i, j, s, t = space = axes_over(regions.shape[0], x.shape[1], *shape, *window)
    at = Lookup(0, k), c, Lookup(1, k, i, s), Lookup(2, k, j, t)
    values = reindex(detach(x), space, at, fill=-math.inf, lookups=[images, rows, columns])
    values = where(values.eq(values), values, -math.inf)  # a NaN never wins
    _, winner = arg_reduce(values, op="maximum", axes=(4, 5), keepdims=False, dtype=INT32)

    space, place = space[:4], Lookup(0, k, c, i, j)
    row = reindex(rows, space, (k, i, floordiv(place, window[1])), lookups=[winner])
    column = reindex(columns, space, (k, j, mod(place, window[1])), lookups=[winner])
    at = Lookup(0, k), c, Lookup(1, *space), Lookup(2, *space)
    greatest = reindex(x, space, at, lookups=[images, row, column])
    return greatest, where((row < 0) | (column < 0), -1, row * x.shape[3] + column)


@composite(sizes=("window",))
def ps_roi_pool(x: Node, regions: Node, scale: Node, *, shape: Shape, window: Shape) -> Node:
    """The mean of each bin's pixels, in channels of its own; 0 for an empty bin."""
    images = _image_numbers("ps_roi_pool", x, regions, shape)
    channels = _channels_per_bin("ps_roi_pool", x, shape)
    bins = [_whole_bins(regions, scale, n, shape[n], x.shape[2 + n], False) for n in (0, 1)]
    rows, columns = (_pixels(*bins[n], window[n]) for n in (0, 1))
    k, c, i, j, s, t = space = axes_over(regions.shape[0], channels, *shape, *window)
    at = Lookup(0, k), (c * shape[0] + i) * shape[1] + j, Lookup(1, k, i, s), Lookup(2, k, j, t)
    values = reindex(as_float(x), space, at, lookups=[images, rows, columns])
    area = _spread(bins[0][1], space[:4], (k, i, 0)) * _spread(bins[1][1], space[:4], (k, j, 0))
    return like(reduce("add", values, [4, 5]) / MAXIMUM(area, 1), x)


def _offset_groups(x: Node, weight: Node, offsets: Node, sliding: Sliding) -> int:
    """Checks the shapes."""
    if (x.ndim, weight.ndim, offsets.ndim) != (4, 4, 4):
        raise ShapeError("deform_conv2d needs 4 axes in its input, its weight and its offset.")
    filters, channels, height, width = weight.shape
    if x.shape[1] % channels or filters % (x.shape[1] // channels):
        raise ShapeError(
            f"deform_conv2d cannot apply a weight of {list(weight.shape)} to {list(x.shape)}."
        )
    groups = max(offsets.shape[1] // (2 * height * width), 1)
    steps = sliding.steps("deform_conv2d", x.shape, (height, width))
    shape = x.shape[0], groups * height * width * 2, *steps
    check_parameter("deform_conv2d", "tensor of offsets", offsets, shape)
    if x.shape[1] % groups:
        raise ShapeError(f"deform_conv2d cannot share {x.shape[1]} channels among {groups} groups.")
    return groups


@composite
def deformable_convolution(
    x: Node, weight: Node, offsets: Node, mask: Node | None, bias: Node | None, *, sliding: Sliding
) -> Node:
    """A 2-d convolution each of whose taps is moved by `offsets` and scaled by `mask`.

    Their channels run over groups of input channels, then taps, and for `offsets` then (y, x).
    """
    offset_groups = _offset_groups(x, weight, offsets, sliding)
    (batch, inputs), (filters, channels, *kernel) = x.shape[:2], weight.shape
    steps = offsets.shape[2:]
    check_parameter("deform_conv2d", "mask", mask, (batch, offsets.shape[1] // 2, *steps))
    check_parameter("deform_conv2d", "bias", bias, [filters])
    check_float("deform_conv2d", x)

    n, g, ky, kx, *point = points = axes_over(batch, offset_groups, *kernel, *steps)
    tap = (g * kernel[0] + ky) * kernel[1] + kx

    def taps(axis: int) -> Taps:
        moved = _spread(as_float(offsets), points, (n, 2 * tap + axis, *point))
        at = moved + index(points, sliding.at(point, (ky, kx))[axis], moved.dtype)
        low = detach(FLOOR(at))
        return [
            (where((pixel >= 0) & (pixel < x.shape[2 + axis]), pixel, -1).cast(INT32), weight)
            for pixel, weight in ((low, 1 - (at - low)), (low + 1, at - low))
        ]

    gain = 1 if mask is None else _spread(as_float(mask), points, (n, tap, *point))
    corners = [
        (row, column, stored(down * across * gain))
        for (row, down), (column, across) in itertools.product(taps(0), taps(1))
    ]
    shared = inputs // offset_groups
    n, g, c, *rest = space = axes_over(batch, offset_groups, shared, *kernel, *steps)
    total: Any = 0
    for row, column, share in corners:
        at = n, g * shared + c, Lookup(0, n, g, *rest), Lookup(1, n, g, *rest)
        values = reindex(as_float(x), space, at, lookups=[row, column])
        total = values * _spread(share, space, (n, g, *rest)) + total
    columns = reshape(total, (batch, inputs, *kernel, *steps))

    groups = inputs // channels
    space = axes_over(batch, groups, filters // groups, channels, *kernel, *steps)
    n, g, f, c, ky, kx, *point = space
    filter_ = g * (filters // groups) + f
    windows = _spread(columns, space, (n, g * channels + c, ky, kx, *point))
    products = windows * _spread(as_float(weight), space, (filter_, c, ky, kx))
    y = reindex_reduce(
        "add", products, (batch, filters, *steps), (n, filter_, *point), in_bounds=True
    )
    return like(y if bias is None else y + along(as_float(bias), 1, 4), x)
