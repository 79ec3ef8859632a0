"""Sliding windows over any number of spatial axes: convolution, unfold, fold and pixel shuffle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.expr import Axis, Index
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import as_tf32_factor, axes_over, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import PerAxis, check_parameter, check_shape, per_axis
from jitloom._engine.ops.elementwise import in_working_precision
from jitloom._engine.ops.products import add_bias
from jitloom._engine.ops.shapes import along
from jitloom._engine.ops.traits import SAME, low_precision, saves
from jitloom._engine.purity import opaque, pure


@opaque
class Sliding(NamedTuple):
    """One entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def check(self, who: str, kernel: Sequence[int]) -> None:
        if (
            min(*self.stride, *self.dilation) < 1
            or min(self.padding) < 0
            or any(taps < 1 for taps in kernel)
        ):
            raise ShapeError(
                f"{who} needs a positive kernel, stride and dilation and no negative padding, "
                f"but got kernel {list(kernel)} and {self}."
            )

    def steps(
        self, who: str, shape: Sequence[int], kernel: Sequence[int], *, ceil_mode: bool = False
    ) -> list[int]:
        """How many places the window takes along each axis."""
        self.check(who, kernel)
        counts = []
        for extent, taps, stride, padding, dilation in zip(
            shape[-len(kernel) :], kernel, *self, strict=True
        ):
            room = extent + 2 * padding - dilation * (taps - 1) - 1
            if room + (stride - 1 if ceil_mode else 0) < 0:
                raise ShapeError(
                    f"{who} cannot fit a kernel of {list(kernel)} with {self} "
                    f"into an input of shape {list(shape)}."
                )
            count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (count - 1) * stride >= extent + padding:
                count -= 1  # the last window must start inside the input
            counts.append(count)
        return counts

    def at(self, positions: Sequence[Axis], taps: Sequence[Axis]) -> list[Index]:
        return [
            position * stride + tap * dilation - padding
            for position, tap, stride, padding, dilation in zip(positions, taps, *self, strict=True)
        ]


@pure
def sliding(who: str, rank: int, stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> Sliding:
    return Sliding(
        per_axis(who, "stride", stride, rank),
        per_axis(who, "padding", padding, rank),
        per_axis(who, "dilation", dilation, rank),
    )


def _check_weight(
    who: str, x: Node, weight: Node, rank: int, groups: int, transposed: bool
) -> None:
    if (
        not x.ndim == weight.ndim == rank + 2
        or groups < 1
        or x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups)
        or weight.shape[0] % groups != 0
    ):
        layout = "channels, filters" if transposed else "filters, channels"
        raise ShapeError(
            f"{who} with groups={groups} cannot apply a weight of shape {list(weight.shape)} "
            f"to an input of shape {list(x.shape)}.",
            hint=f"They are [{layout} / groups, *kernel] and [batch, channels, *space].",
        )


def _products(a: Node, b: Node, tf32: bool) -> Node:
    return as_tf32_factor(a) * as_tf32_factor(b) if tf32 else a * b


@saves(SAME)
@low_precision()
@composite
def convolution(
    x: Node, weight: Node, bias: Node | None, *, sliding: Sliding, groups: int, tf32: bool = False
) -> Node:
    """x is [batch, channels, *space] and weight is [filters, channels / groups, *kernel].

    With `tf32`, its precision on a GPU has PyTorch's own switch, which starts on.
    """
    rank = len(sliding.stride)
    who = f"conv{rank}d"
    _check_weight(who, x, weight, rank, groups, transposed=False)
    filters, channels, *kernel = weight.shape
    check_parameter(who, "bias", bias, [filters])
    steps = sliding.steps(who, x.shape, kernel)
    x, weight, dtype = in_working_precision(x, weight)

    space = axes_over(x.shape[0], groups, filters // groups, channels, *steps, *kernel)
    (n, g, f, c), positions, taps = space[:4], space[4 : 4 + rank], space[4 + rank :]
    filter_ = g * (filters // groups) + f
    windows = reindex(x, space, (n, g * channels + c, *sliding.at(positions, taps)))
    weights = reindex(weight, space, (filter_, c, *taps), in_bounds=True)
    shape = (x.shape[0], filters, *steps)
    products = _products(windows, weights, tf32)
    y = reindex_reduce("add", products, shape, (n, filter_, *positions), in_bounds=True)
    return add_bias(y, None if bias is None else along(bias, 1, y.ndim), dtype)


@saves(SAME)
@low_precision()
@composite
def transposed_convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    *,
    sliding: Sliding,
    groups: int,
    output_padding: tuple[int, ...],
    tf32: bool = False,
) -> Node:
    """The adjoint of `convolution`. Here weight is [channels, filters / groups, *kernel]."""
    rank = len(sliding.stride)
    who = f"conv_transpose{rank}d"
    _check_weight(who, x, weight, rank, groups, transposed=True)
    channels, filters, kernel = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    check_parameter(who, "bias", bias, [filters * groups])
    extents = _transposed_extents(who, x, kernel, sliding, output_padding)
    x, weight, dtype = in_working_precision(x, weight)

    space = axes_over(x.shape[0], groups, channels, filters, *x.shape[2:], *kernel)
    (n, g, c, f), positions, taps = space[:4], space[4 : 4 + rank], space[4 + rank :]
    channel = g * channels + c
    inputs = reindex(x, space, (n, channel, *positions), in_bounds=True)
    weights = reindex(weight, space, (channel, f, *taps), in_bounds=True)
    at = (n, g * filters + f, *sliding.at(positions, taps))
    products = _products(inputs, weights, tf32)
    y = reindex_reduce("add", products, (x.shape[0], filters * groups, *extents), at)
    return add_bias(y, None if bias is None else along(bias, 1, y.ndim), dtype)


def _transposed_extents(
    who: str, x: Node, kernel: Shape, sliding: Sliding, output_padding: tuple[int, ...]
) -> list[int]:
    sliding.check(who, kernel)
    extents = []
    for extent, taps, extra, stride, padding, dilation in zip(
        x.shape[2:], kernel, output_padding, *sliding, strict=True
    ):
        if not 0 <= extra < max(stride, dilation):
            raise ShapeError(
                f"{who} needs an output_padding below the stride or the dilation, "
                f"but got {list(output_padding)} and {sliding}."
            )
        extents.append((extent - 1) * stride + (taps - 1) * dilation + 1 + extra - 2 * padding)
        if extent < 1 or extents[-1] < 1:
            raise ShapeError(f"{who} with {sliding} leaves nothing of shape {list(x.shape)}.")
    return extents


@composite
def unfold(x: Node, *, kernel: Shape, sliding: Sliding) -> Node:
    """[batch, channels, *space] to [batch, channels * taps, windows]."""
    rank = len(kernel)
    if x.ndim != rank + 2:
        raise ShapeError(
            f"unfold expects [batch, channels] and {rank} more axes, "
            f"but the input has shape {list(x.shape)}."
        )
    steps = sliding.steps("unfold", x.shape, kernel)
    space = axes_over(*x.shape[:2], *kernel, *steps)
    patches = reindex(x, space, (*space[:2], *sliding.at(space[-rank:], space[2:-rank])))
    return reshape(patches, (x.shape[0], x.shape[1] * math.prod(kernel), math.prod(steps)))


@composite(sizes=("shape",))
def fold(x: Node, *, shape: Shape, kernel: Shape, sliding: Sliding) -> Node:
    """The adjoint of `unfold` for an image of `shape`: overlaps add up."""
    check_shape("fold", shape)
    rank, taps, steps = len(kernel), math.prod(kernel), sliding.steps("fold", shape, kernel)
    if x.ndim != 3 or x.shape[1] % taps != 0 or x.shape[2] != math.prod(steps):
        raise ShapeError(
            f"fold expects [batch, channels * {taps}, {math.prod(steps)}] for this kernel and "
            f"output size, but the input has shape {list(x.shape)}."
        )
    patches = reshape(x, (x.shape[0], x.shape[1] // taps, *kernel, *steps))
    space = axes_over(*patches.shape)
    at = (*space[:2], *sliding.at(space[-rank:], space[2:-rank]))
    return reindex_reduce("add", patches, (*patches.shape[:2], *shape), at)


@composite
def pixel_shuffle(x: Node, *, factor: int) -> Node:
    """[..., channels * factor ** 2, h, w] to [..., channels, h * factor, w * factor]."""
    if factor < 1 or x.ndim < 3 or x.shape[-3] % factor**2 != 0:
        raise ShapeError(
            f"PixelShuffle({factor}) needs a positive factor whose square divides the channels, "
            f"but the input has shape {list(x.shape)}."
        )
    *batch, channels, height, width = x.shape
    channels //= factor**2
    *n, c, i, di, j, dj = space = axes_over(*batch, channels, height, factor, width, factor)
    spread = reindex(x, space, (*n, (c * factor + di) * factor + dj, i, j), in_bounds=True)
    return reshape(spread, (*batch, channels, height * factor, width * factor))


@composite
def pixel_unshuffle(x: Node, *, factor: int) -> Node:
    """The inverse of `pixel_shuffle`."""
    if factor < 1 or x.ndim < 3 or x.shape[-2] % factor != 0 or x.shape[-1] % factor != 0:
        raise ShapeError(
            f"PixelUnshuffle({factor}) needs a positive factor that divides height and width, "
            f"but the input has shape {list(x.shape)}."
        )
    *batch, channels = x.shape[:-2]
    size = x.shape[-2] // factor, x.shape[-1] // factor
    *n, c, di, dj, i, j = space = axes_over(*batch, channels, factor, factor, *size)
    spread = reindex(x, space, (*n, c, i * factor + di, j * factor + dj), in_bounds=True)
    return reshape(spread, (*batch, channels * factor**2, *size))
