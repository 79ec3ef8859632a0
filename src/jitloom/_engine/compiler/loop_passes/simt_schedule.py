"""How a nest's points are dealt out to a GPU's threads."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.target import ReductionShape
from jitloom._engine.compiler.terms import is_inner
from jitloom._engine.ir.algebra import divide_exactly
from jitloom._engine.ir.expr import hint, product, stride_along

WARP = 32
BLOCK = 256
MAX_BLOCK = 1024
FULL_GPU = 1 << 18
"""About as many threads as a large GPU holds at once."""


@dataclass(frozen=True)
class Geometry:
    """A row is a point of the outer loops, or `width` of them if the vector axis is outer."""

    width: int
    """How many neighbours along the vector axis a thread takes at a time."""
    team: int = 1
    """The threads that share a row's inner loops."""
    rows: int = BLOCK
    """The rows in a block."""
    team_is_adjacent: bool = False

    @property
    def threads(self) -> int:
        return self.team * self.rows


def reduction_splits(reduction: ReductionShape) -> int:
    """Cut a reduction whose rows are too few to fill the GPU."""
    rows, length, along_memory, _ = reduction
    if along_memory:
        if not isinstance(length, int) and hint(rows) < 8:
            return 256
        parts = min(hint(length) >> 13, 1024 // hint(rows))
        return parts if parts >= 4 else 1
    parts = min(hint(length) // 128, (FULL_GPU // 4) // hint(rows), 512)
    return parts if parts >= 4 else 1


def _power_of_two(least: float) -> int:
    return 1 << max(int(-(-least // 1)) - 1, 0).bit_length()


def choose_geometry(nest: Nest) -> Geometry:
    width = _width(nest)
    if not nest.inner:
        return Geometry(width if hint(nest.points) >= 4 * BLOCK * width else 1)
    rows = hint(product(axis.extent for axis in nest.outer))
    extent = product(axis.extent for axis in nest.inner)
    length = hint(extent) // (hint(nest.part.extent) if nest.part else 1)
    if not isinstance(extent, int) and nest.part:
        length = max(length, 4 * BLOCK * width)  # it has changed before, and may well grow

    if nest.vector is None or is_inner(nest.vector):
        steps = 4 if rows * length >= FULL_GPU * 4 * width else 1
        team = min(_power_of_two(length / width / steps), MAX_BLOCK)
        team = max(team, WARP) if not isinstance(extent, int) else team
        return Geometry(width, team, BLOCK // team if team <= WARP else 1, team_is_adjacent=True)

    if rows * WARP < FULL_GPU // 2:
        width = 1
    team = min(_power_of_two(FULL_GPU * width / rows), _power_of_two(length / 4), WARP)
    team = 1 if length <= 16 and isinstance(extent, int) else team
    return Geometry(width, team, BLOCK // team)


def _width(nest: Nest) -> int:
    """Sixteen bytes of the large arrays, if the vector axis can be cut into such pieces."""
    vector = nest.vector
    if vector is None or nest.start:
        return 1
    along = [a.buffer for a in nest.accesses if stride_along(a.offset, vector) == 1]
    if not along:
        return 1
    largest = max(hint(buffer.size) for buffer in along)
    itemsize = max(b.dtype.itemsize for b in along if 4 * hint(b.size) >= largest)
    widest = min(16 // itemsize, 8)
    if not nest.inner and len(nest.outer) == 1:
        return widest  # the last thread takes what is left over
    return next(n for n in (8, 4, 2, 1) if n <= widest and divide_exactly(vector.extent, n))
