"""Convolution over any number of spatial axes."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, reindex, reindex_reduce
from jitloom._engine.ops.autocast import low_precision
from jitloom._engine.ops.checks import check_parameter, in_working_precision
from jitloom._engine.ops.products import biased
from jitloom._engine.ops.shapes import along
from jitloom._engine.ops.windows import Sliding


@low_precision()
@composite
def convolution(x: Node, weight: Node, bias: Node | None, *, sliding: Sliding, groups: int) -> Node:
    """x is [batch, channels, *space] and weight is [filters, channels / groups, *kernel]."""
    rank = len(sliding.stride)
    who = f"conv{rank}d"
    if (
        not x.ndim == weight.ndim == rank + 2
        or groups < 1
        or x.shape[1] != weight.shape[1] * groups
        or weight.shape[0] % groups != 0
    ):
        raise ShapeError(
            f"{who} with groups={groups} cannot apply a weight of shape {list(weight.shape)} "
            f"to an input of shape {list(x.shape)}.",
            hint="They are [filters, channels / groups, *kernel] and [batch, channels, *space].",
        )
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
    y = reindex_reduce("add", windows * weights, shape, (n, filter_, *positions), in_bounds=True)
    return biased(y, None if bias is None else along(bias, 1, y.ndim), dtype)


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
) -> Node:
    """The adjoint of `convolution`. Here weight is [channels, filters / groups, *kernel]."""
    rank = len(sliding.stride)
    who = f"conv_transpose{rank}d"
    if (
        not x.ndim == weight.ndim == rank + 2
        or groups < 1
        or x.shape[1] != weight.shape[0]
        or weight.shape[0] % groups != 0
    ):
        raise ShapeError(
            f"{who} with groups={groups} cannot apply a weight of shape {list(weight.shape)} "
            f"to an input of shape {list(x.shape)}.",
            hint="They are [channels, filters / groups, *kernel] and [batch, channels, *space].",
        )
    channels, filters, kernel = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    check_parameter(who, "bias", bias, [filters * groups])
    extents = _spread_extents(who, x, kernel, sliding, output_padding)
    x, weight, dtype = in_working_precision(x, weight)

    space = axes_over(x.shape[0], groups, channels, filters, *x.shape[2:], *kernel)
    (n, g, c, f), positions, taps = space[:4], space[4 : 4 + rank], space[4 + rank :]
    channel = g * channels + c
    inputs = reindex(x, space, (n, channel, *positions), in_bounds=True)
    weights = reindex(weight, space, (channel, f, *taps), in_bounds=True)
    at = (n, g * filters + f, *sliding.at(positions, taps))
    y = reindex_reduce("add", inputs * weights, (x.shape[0], filters * groups, *extents), at)
    return biased(y, None if bias is None else along(bias, 1, y.ndim), dtype)


def _spread_extents(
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
