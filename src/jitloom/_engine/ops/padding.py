"""Extending or cropping the last axes of an array."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.algebra import maximum, minimum, mod
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.expr import Axis, Index, as_index
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reindex

MODES = ("constant", "replicate", "reflect", "circular")


def _source(mode: str, i: Axis, extent: int, before: int, after: int) -> Index:
    """The element that position `i` of a padded axis shows."""
    at, last = i - before, as_index(extent - 1)
    if mode == "constant" or (before <= 0 and after <= 0):
        return at
    if mode == "replicate":
        return minimum(maximum(at, 0), last)
    if mode == "reflect":
        return minimum(maximum(at, -at), 2 * last - at)
    start = max(-before, 0)  # what is cropped away does not come round
    return mod(at - start, extent - start - max(-after, 0)) + start


def _can_pad(mode: str, extent: int, before: int, after: int) -> bool:
    kept = extent + min(before, 0) + min(after, 0)
    if mode == "constant" or (before <= 0 and after <= 0):
        return kept >= 0
    return kept > 0 and (mode != "reflect" or (before < extent and after < extent))


def widths_of(sides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """What `pad` takes, from the users' (left, right, top, bottom, ...), which runs backward."""
    if len(sides) % 2:
        raise ShapeError(f"pad needs two widths for each axis, but got {list(sides)}.")
    return tuple(zip(sides[-2::-2], sides[::-2], strict=True))


@composite(sizes=("widths",))
def pad(x: Node, value: Node | None, *, widths: tuple[tuple[int, int], ...], mode: str) -> Node:
    """`widths` has (before, after) for each of the last axes, in their order; negatives crop."""
    sides = ((0, 0),) * (x.ndim - len(widths)) + widths
    if len(sides) > x.ndim or not all(
        _can_pad(mode, extent, *side) for extent, side in zip(x.shape, sides, strict=True)
    ):
        raise ShapeError(
            f"pad in mode {mode!r} cannot pad shape {list(x.shape)} by {list(widths)}.",
            hint="A reflection must be narrower than its axis." if mode == "reflect" else "",
        )
    space = axes_over(*(extent + a + b for extent, (a, b) in zip(x.shape, sides, strict=True)))
    at = [_source(mode, i, n, *side) for i, n, side in zip(space, x.shape, sides, strict=True)]
    return reindex(x, space, at, fill=value, in_bounds=mode != "constant")
