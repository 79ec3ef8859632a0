"""Convolution over any number of spatial axes."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reindex, reindex_reduce
from jitloom._engine.maths.checks import check_parameter, in_working_precision
from jitloom._engine.maths.shapes import along
from jitloom._engine.maths.windows import Sliding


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
    steps = sliding.steps(who, x, kernel)
    x, weight, dtype = in_working_precision(x, weight)

    space = axes_over(x.shape[0], groups, filters // groups, channels, *steps, *kernel)
    (n, g, f, c), positions, taps = space[:4], space[4 : 4 + rank], space[4 + rank :]
    filter_ = g * (filters // groups) + f
    windows = reindex(x, space, (n, g * channels + c, *sliding.at(positions, taps)))
    weights = reindex(weight, space, (filter_, c, *taps), in_bounds=True)
    shape = (x.shape[0], filters, *steps)
    y = reindex_reduce("add", windows * weights, shape, (n, filter_, *positions), in_bounds=True)
    return (y if bias is None else y + along(bias, 1, y.ndim)).cast(dtype)
