"""Counting values in bins."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, INT32
from jitloom._engine.ir.elementwise import MINIMUM, where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reduce, reindex_reduce
from jitloom._engine.ops.reductions import as_float
from jitloom._engine.ops.searching import counter_for


def limits(low: float, high: float) -> tuple[float | None, float | None]:
    """The operands of `histogram`. Equal limits stand for the data's own."""
    low, high = float(low), float(high)
    if not -math.inf < low <= high < math.inf:
        raise ShapeError(f"histc needs finite limits with min <= max, but got {low} and {high}.")
    return (None, None) if low == high else (low, high)


@composite(sizes=("bins",))
def histogram(x: Node, low: Node | None, high: Node | None, *, bins: int) -> Node:
    """Counts in equal bins, of which the last includes `high`. Without limits, the data's own."""
    if bins < 1:
        raise ShapeError(f"histc needs at least one bin, but got {bins}.")
    values = as_float(x)
    if low is None or high is None:
        is_finite = abs(values) < math.inf
        low = reduce("minimum", where(is_finite, values, math.inf), range(x.ndim))
        high = reduce("maximum", where(is_finite, values, -math.inf), range(x.ndim))
        margin = low.eq(high).cast(values.dtype)
        low, high = low - margin, high + margin
    is_inside = (values >= low) & (values <= high)
    position = where(is_inside, MINIMUM((values - low) * bins / (high - low), bins - 1), 0)
    at, ones = [Lookup(0, *axes_over(*x.shape))], is_inside.cast(counter_for(x.size))
    counts = reindex_reduce("add", ones, [bins], at, lookups=[position.cast(INT32)])
    return counts.cast(x.dtype if x.dtype.is_float else FLOAT32)
