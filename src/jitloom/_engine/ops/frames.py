"""Cutting signals into overlapping frames, and adding such frames up again."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reindex, reindex_reduce
from jitloom._engine.ops.padding import pad


@composite(sizes=("hop",))
def cut(x: Node, *, width: int, hop: int, margin: int, mode: str) -> Node:
    """[..., time] as [..., frame, width], once it is padded by `margin` at both ends."""
    if x.ndim not in (1, 2) or x.shape[-1] + 2 * margin < width:
        raise ShapeError(f"stft cannot cut frames of {width} from signals of {list(x.shape)}.")
    padded = pad(x, None, widths=((margin, margin),), mode=mode)
    *batch, frame, i = space = axes_over(
        *x.shape[:-1], (padded.shape[-1] - width) // hop + 1, width
    )
    return reindex(padded, space, (*batch, frame * hop + i), in_bounds=True)


@composite(sizes=("hop", "start", "length"))
def overlap_add(frames: Node, *, hop: int, start: int, length: int) -> Node:
    """The adjoint of `cut`: `length` samples of the sum of the frames, from `start` on."""
    *batch, frame, i = axes_over(*frames.shape)
    at = (*batch, frame * hop + i - start)
    return reindex_reduce("add", frames, (*frames.shape[:-2], length), at)
