"""Moving patches of an image to and from its channels."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import check_rank, check_shape
from jitloom._engine.ops.windows import Sliding


@composite
def unfold(x: Node, *, kernel: Shape, sliding: Sliding) -> Node:
    """[batch, channels, *space] to [batch, channels * taps, windows]."""
    rank = len(kernel)
    check_rank("unfold", x, rank + 2, f"[batch, channels] and {rank} more axes")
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
