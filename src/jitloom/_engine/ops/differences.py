"""What neighbouring samples tell of the function between them."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.reductions import rounded_once
from jitloom._engine.ops.shapes import along


def _neighbours(x: Node, axis: int) -> tuple[Node, Node]:
    """All but the last along `axis`, and all but the first."""
    gaps = max(x.shape[axis] - 1, 0)
    return narrow(x, axis, 0, gaps), narrow(x, axis, x.shape[axis] - gaps, gaps)


@composite
def difference(x: Node, *, axis: int) -> Node:
    earlier, later = _neighbours(x, axis_of("diff", x, axis))
    return later ^ earlier if x.dtype is BOOL else later - earlier


@composite
@rounded_once
def trapezoid(y: Node, x: Node, *, axis: int) -> Node:
    """The area under heights `y` at the places `x`. A single `x` is the gap between them."""
    from_end = axis_of("trapezoid", y, axis) - y.ndim
    widths = x
    if x.ndim:
        places = along(x, 0, -from_end) if x.ndim == 1 else x
        if places.ndim < -from_end or places.shape[from_end] != y.shape[from_end]:
            raise ShapeError(
                f"trapezoid needs a place for each height on axis {axis} of {list(y.shape)}, but "
                f"got shape {list(x.shape)}."
            )
        widths = difference(places, axis=from_end)
    left, right = _neighbours(y, y.ndim + from_end)
    areas = (left + right) * widths
    return reduce("add", areas, [areas.ndim + from_end]) / 2
