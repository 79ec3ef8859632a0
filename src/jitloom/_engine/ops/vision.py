"""Ops on images and point clouds: interpolation, grid sampling and distances.

A point cloud has shape [batch, points, coordinates].
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import floordiv, maximum, minimum, mod
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType, promote
from jitloom._engine.ir.elementwise import (
    CEIL,
    EXP,
    FLOOR,
    LOG,
    MAXIMUM,
    MINIMUM,
    RINT,
    SIN,
    as_node,
    constant,
    where,
)
from jitloom._engine.ir.expr import Axis, Index, Lookup, as_index
from jitloom._engine.ir.node import Node, Shape, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.elementwise import as_float, clamp, like, round_half_away
from jitloom._engine.ops.products import linear
from jitloom._engine.ops.reductions import arg_reduce, safe_sqrt
from jitloom._engine.ops.shapes import along, swap_last
from jitloom._engine.ops.sorting import topk

Ratio = tuple[int, int] | None
"""So many input pixels are as wide as so many output pixels."""

_CUBIC_SLOPE, _FILTER_SLOPE = -0.75, -0.5
_COPYING = "nearest", "closest"


def _sum(terms: Iterable[Node]) -> Node:
    return functools.reduce(Node.__add__, terms)


def _near(distance: Node, slope: float = _CUBIC_SLOPE) -> Node:
    """The cubic kernel up to a distance of 1."""
    return (distance * (slope + 2) - (slope + 3)) * distance * distance + 1


def _far(distance: Node, slope: float = _CUBIC_SLOPE) -> Node:
    """The cubic kernel from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _weights(mode: str, fraction: Node) -> dict[int, Node]:
    """By offset from the pixel before the point, which lies `fraction` past it."""
    if mode == "linear":
        return {0: 1 - fraction, 1: fraction}
    return {
        -1: _far(fraction + 1),
        0: _near(fraction),
        1: _near(1 - fraction),
        2: _far(2 - fraction),
    }


def _source(i: Axis, old: int, new: int, align: str) -> tuple[Index, Index]:
    """Where output `i` lies in the input, as an exact fraction."""
    if align == "corners":
        return i * (old - 1), as_index(max(new - 1, 1))
    if new % old == 0:  # in lowest terms the divisor is a small constant
        old, new = 1, new // old
    if align == "starts":
        return i * old, as_index(new)
    return (2 * i + 1) * old - new, as_index(2 * new)


def _resize_axis(x: Node, axis: int, new: int, ratio: Ratio, mode: str, align: str) -> Node:
    old = x.shape[axis]
    if new == old and (ratio is None or mode in ("nearest", "linear")):  # PyTorch copies these too
        return x
    space = axes_over(*x.shape[:axis], new, *x.shape[axis + 1 :])
    numerator, denominator = _source(space[axis], *(ratio or (old, new)), align)
    if mode == "closest":
        numerator, denominator = 2 * numerator + denominator, 2 * denominator
    before = floordiv(numerator, denominator)

    def read(at: Index) -> Node:
        return reindex(x, space, (*space[:axis], at, *space[axis + 1 :]), in_bounds=True)

    if mode in _COPYING:
        return read(before)
    line = space[axis : axis + 1]
    fraction = index(line, mod(numerator, denominator), x.dtype) / index(line, denominator, x.dtype)
    return _sum(
        read(minimum(maximum(before + offset, 0), old - 1)) * along(weight, axis, x.ndim)
        for offset, weight in _weights(mode, fraction).items()
    )


def _pick_axis(x: Node, axis: int, new: int, ratio: Ratio, mode: str, align: str) -> Node:
    """The nearest pixels as PyTorch finds them, in float32, whose rounding may pick a neighbour."""
    old = x.shape[axis]
    if ratio is None and (old % new == 0 or (new % old == 0 and new <= 8 * old)):
        return _resize_axis(x, axis, new, ratio, mode, align)  # the same pixels, by plain strides
    span, count = map(as_node, ratio or (old, new))
    (i,) = line = axes_over(new)
    points = index(line, i, FLOAT32) + (0.5 if mode == "closest" else 0)
    pixels = MINIMUM((points * (span / count)).cast(INT32), as_node(old - 1))
    space = axes_over(*x.shape[:axis], new, *x.shape[axis + 1 :])
    at = *space[:axis], Lookup(0, space[axis]), *space[axis + 1 :]
    return reindex(x, space, at, lookups=[pixels], in_bounds=True)


def _filter_weights(old: int, new: int, ratio: Ratio, mode: str, align: str, dtype: DType) -> Node:
    """[new, old], as Pillow antialiases: when shrinking, the kernel widens to cover every pixel."""
    span, count = (old - 1, max(new - 1, 1)) if align == "corners" else ratio or (old, new)
    span = 0 if align == "corners" and new == 1 else span
    i, j = pairs = axes_over(new, old)
    offset = index(pairs, (2 * j + 1) * count - (2 * i + 1) * span, dtype)
    distance = abs(offset) / (2 * max(span, count))
    if mode == "linear":
        weights = where(distance < 1, 1 - distance, 0)
    elif mode == "lanczos":  # sinc(d) * sinc(d / 3)
        angle = distance * math.pi
        lobes = SIN(angle) * SIN(angle / 3) * 3 / (angle * angle)
        weights = where(distance < 3, where(distance > 0, lobes, 1), 0)
    else:
        beyond = where(distance < 2, _far(distance, _FILTER_SLOPE), 0)
        weights = where(distance < 1, _near(distance, _FILTER_SLOPE), beyond)
    return weights / reduce("add", weights, [1], keepdims=True)


def _filter_axis(x: Node, axis: int, new: int, ratio: Ratio, mode: str, align: str) -> Node:
    if new == x.shape[axis]:
        return x
    weights = _filter_weights(x.shape[axis], new, ratio, mode, align, x.dtype)
    return swap_last(linear(swap_last(x, axis), weights, None), axis)


def _fixed_point(weights: Node) -> Node:
    """Rounded to the binary places at which the greatest still fits an int16."""
    peak = reduce("maximum", weights, [0, 1])
    scale = 2.0 ** MINIMUM(CEIL(LOG(32767.5 / peak) / math.log(2)) - 1, 22)
    return round_half_away(weights * scale) / scale


def _bytes_axis(
    x: Node, axis: int, new: int, ratio: Ratio, mode: str, align: str, *, antialias: bool
) -> Node:
    """As Pillow and PyTorch resize uint8: in fixed point, which float64 holds exactly."""
    old = x.shape[axis]
    if new == old:
        return x
    x = swap_last(x, axis).cast(FLOAT64)
    if antialias:
        y = linear(x, _fixed_point(_filter_weights(old, new, ratio, mode, align, FLOAT64)), None)
    else:  # the matrix is a band, whose taps past an edge have been added to the edge's
        i, j = square = axes_over(old, old)
        matrix = _resize_axis(index(square, i - j).eq(0).cast(FLOAT64), 0, new, ratio, mode, align)
        *rest, i, tap = space = axes_over(*x.shape[:-1], new, 2 if mode == "linear" else 4)
        at = floordiv(*_source(i, *(ratio or (old, new)), align)) + tap - int(mode == "cubic")
        taps = reindex(stored(reindex(_fixed_point(matrix), (i, tap), (i, at))), space, (i, tap))
        y = reduce("add", reindex(x, space, (*rest, at)) * taps, [x.ndim])
    return swap_last(_clipped(FLOOR(y + 0.5), 0, 255).cast(UINT8), axis)


@composite(sizes=("shape",))
def resize(
    x: Node,
    *,
    shape: Shape,
    mode: str,
    align: str,
    ratios: tuple[Ratio, ...] | None = None,
    antialias: bool = False,
    like_pytorch: bool = False,
) -> Node:
    """The last axes resized to `shape`, by "nearest", "closest", "linear" or "cubic" interpolation.

    With `antialias` there is also "lanczos".

    `align` says which points of the two grids coincide: the "corners" pixels' centres, the outer
    "edges", or the "starts". "nearest" takes the pixel at or before the point. `ratios` give the
    grids' spacing where that is not the ratio of the extents. `like_pytorch` takes its roundings:
    nearest pixels are found in float32, and uint8 stays uint8.
    """
    first = x.ndim - len(shape)
    if first < 0 or any(extent < 1 for extent in (*shape, *x.shape[first:])):
        raise ShapeError(f"resize cannot turn shape {list(x.shape)} into size {list(shape)}.")
    one_axis: Callable[..., Node]
    if mode in _COPYING:
        y, one_axis = x, _pick_axis if like_pytorch else _resize_axis
    elif like_pytorch and x.dtype is UINT8:
        y, one_axis = x, functools.partial(_bytes_axis, antialias=antialias)
    else:
        y, one_axis = as_float(x), _filter_axis if antialias else _resize_axis
    for axis, extent in reversed(list(enumerate(shape, first))):
        y = one_axis(y, axis, extent, ratios[axis - first] if ratios else None, mode, align)
    return like(y, x)


def _clipped(x: Node, low: int, high: int) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _padded_coordinate(x: Node, extent: int, padding: str, align_corners: bool) -> Node:
    """A coordinate in pixels, brought inside the image if `padding` says so."""
    if padding == "reflection" and extent > 1:
        margin, span = (0.0, extent - 1) if align_corners else (0.5, extent)
        phase = (x + margin) % (2 * span)
        x = where(phase <= span, phase, 2 * span - phase) - margin
    return x if padding == "zeros" else _clipped(x, 0, extent - 1)


def _taps(
    unit: Node, extent: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Node, Node | None]]:
    """The pixels that one coordinate in [-1, 1] reads along an axis, with their weights."""
    x = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
    if mode != "cubic":
        x = _padded_coordinate(x, extent, padding, align_corners)

    def pixel(at: Node) -> Node:
        at = _padded_coordinate(at, extent, padding, align_corners) if mode == "cubic" else at
        return where((at > -1) & (at < extent), at, -1).cast(INT32)  # -1 reads as zero

    if mode == "nearest":
        return [(pixel(RINT(x)), None)]
    before = detach(FLOOR(x))
    return [(pixel(before + n), weight) for n, weight in _weights(mode, x - before).items()]


def laid_out_for_lookups(x: Node, count: int) -> Node:
    """[batch, channels, *space], from which `count` pixels will be looked up.

    Many channels go last, where one vector load replaces a gather, if that repays the copy.
    """
    repays = x.shape[1] >= 16 and count >= 2 * x.shape[0] * math.prod(x.shape[2:])
    return stored(x, (0, *range(2, x.ndim), 1)) if repays else x


@composite
def grid_sample(x: Node, grid: Node, *, mode: str, padding: str, align_corners: bool) -> Node:
    """`x`, [batch, channels, *space], at the points of `grid`, [batch, *points, coordinates].

    Coordinates run from -1 to 1 and name the last axis first.
    """
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ShapeError(
            f"grid_sample cannot sample shape {list(x.shape)} with a grid of {list(grid.shape)}.",
            hint="They are [batch, channels, height, width] and [batch, rows, columns, 2].",
        )
    check_float("grid_sample", grid)
    dtype, points = promote(x.dtype, grid.dtype), axes_over(*grid.shape[:-1])
    x, grid = x.cast(dtype.working), grid.cast(dtype.working)
    taps = [
        _taps(reindex(grid, points, (*points, rank - 1 - n)), extent, mode, padding, align_corners)
        for n, extent in enumerate(x.shape[2:])
    ]
    x = laid_out_for_lookups(x, math.prod((*grid.shape[:-1], *map(len, taps))))
    n, channel, *point = space = axes_over(*x.shape[:2], *grid.shape[1:-1])
    at = (n, channel, *(Lookup(axis, n, *point) for axis in range(rank)))

    def term(corner: tuple[tuple[Node, Node | None], ...]) -> Node:
        values = reindex(x, space, at, lookups=[pixel for pixel, _ in corner])
        weights = [weight for _, weight in corner if weight is not None]
        if not weights:
            return values
        weight = functools.reduce(Node.__mul__, weights)
        return values * reindex(weight, space, (n, *point), in_bounds=True)

    return _sum(map(term, itertools.product(*taps))).cast(dtype)


@composite(sizes=("shape",))
def affine_grid(theta: Node, *, shape: Shape, align_corners: bool) -> Node:
    """The grid that applies [batch, rank, rank + 1] matrices to an image of `shape`."""
    rank = len(shape) - 2
    if rank < 1 or theta.shape != (shape[0], rank, rank + 1) or any(n < 1 for n in shape[2:]):
        raise ShapeError(
            f"affine_grid cannot use a theta of {list(theta.shape)} for size {list(shape)}.",
            hint="They are [batch, 2, 3] and (batch, channels, height, width).",
        )
    check_float("affine_grid", theta)
    matrix = as_float(theta)
    n, *point, row = space = axes_over(shape[0], *shape[2:], rank)
    grid = reindex(matrix, space, (n, row, rank), in_bounds=True)
    for column, (i, extent) in enumerate(zip(point[::-1], shape[:1:-1], strict=True)):
        span = max(extent - 1, 1) if align_corners else extent
        unit = index(space, 2 * i + 1 - extent, matrix.dtype) / span
        grid = grid + reindex(matrix, space, (n, row, column), in_bounds=True) * unit
    return like(grid, theta)


@composite
def to_unit_range(images: Node, low: Node | None, high: Node | None, *, each: bool) -> Node:
    """Without bounds, they are the extremes of `each` image, or of the whole batch."""
    images, axes = as_float(images), range(each, images.ndim)
    low = reduce("minimum", images, axes, keepdims=True) if low is None else low
    high = reduce("maximum", images, axes, keepdims=True) if high is None else high
    return (clamp(images, low, high) - low) / MAXIMUM(high - low, 1e-30)


@composite
def make_grid(images: Node, fill: Node, *, columns: int, padding: int) -> Node:
    """`[n, c, h, w]` images as one `[c, height, width]`, with `padding` around each."""
    count, channels, height, width = images.shape
    rows, tall, wide = (count + columns - 1) // columns, height + padding, width + padding
    c, y, x = space = axes_over(channels, rows * tall + padding, columns * wide + padding)
    number = floordiv(y, tall) * columns + floordiv(x, wide)
    at = (number, c, mod(y, tall) - padding, mod(x, wide) - padding)
    return reindex(images, space, at, fill=fill)


_SHARPNESSES = (*(4.0**power for power in range(7, -2, -1)), 0.0)
_TINY = 1e-9


def _squared_distances(who: str, a: Node, b: Node) -> Node:
    """From differences, since expanding the square would cancel away the nearest ones."""
    if a.ndim != 3 or b.ndim != 3 or a.shape[::2] != b.shape[::2]:
        raise ShapeError(
            f"{who} needs two clouds of shape [batch, points, coordinates], but got "
            f"{list(a.shape)} and {list(b.shape)}."
        )
    n, i, j, c = space = axes_over(*a.shape[:2], *b.shape[1:])
    first = reindex(as_float(a), space, (n, i, c), in_bounds=True)
    gaps = first - reindex(as_float(b), space, (n, j, c), in_bounds=True)
    return reduce("add", gaps * gaps, [3])


@composite(sizes=("count",))
def knn(points: Node, known: Node, *, count: int) -> tuple[Node, Node]:
    """The squared distances of each point's `count` nearest `known` ones, and their positions."""
    distances = _squared_distances("knn", points, known)
    if not 0 <= count <= known.shape[1]:
        raise ShapeError(f"knn cannot find {count} among {known.shape[1]} points.")
    least, positions = topk(distances, count=count, axis=2, largest=False, dtype=INT32)
    return like(least, points), positions


@composite
def chamfer_distances(points: Node, others: Node) -> Node:
    """How far each point is from the nearest of `others`."""
    distances = detach(_squared_distances("chamfer_loss", points, others))
    _, positions = arg_reduce(distances, op="minimum", axes=(2,), keepdims=False, dtype=INT32)
    n, i, c = space = axes_over(*points.shape)
    partners = reindex(as_float(others), space, (n, Lookup(0, n, i), c), lookups=[positions])
    gaps = as_float(points) - partners
    return like(safe_sqrt(reduce("add", gaps * gaps, [2])), points)


@composite
def earth_movers_cost(a: Node, b: Node) -> Node:
    """The squared distances that `a` travels to cover `b`, by Fan, Su and Guibas's (2017) matching.

    Each round offers what is left of each point to its neighbours, ever farther afield. The
    matching counts as fixed in the gradient.
    """
    distances = _squared_distances("earth_mover_distance", a, b)
    fixed, (count, others) = detach(distances), distances.shape[1:]
    one = constant(1, distances.dtype)
    supply, demand = one * max(others // max(count, 1), 1), one * max(count // max(others, 1), 1)
    flow = one * 0
    for sharpness in _SHARPNESSES:
        appeal = EXP(fixed * -sharpness) * demand
        offers = appeal * (supply / (reduce("add", appeal, [2], keepdims=True) + _TINY))
        offered = reduce("add", offers, [1], keepdims=True)
        taken = offers * MINIMUM(demand / (offered + _TINY), 1)
        demand = MAXIMUM(demand - offered, 0)
        supply = MAXIMUM(supply - reduce("add", taken, [2], keepdims=True), 0)
        flow = flow + taken
    return like(reduce("add", flow * distances, [1, 2]), a)
