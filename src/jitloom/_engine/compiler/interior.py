"""Where a sliding window lies wholly inside its array, its taps need no mask."""

from __future__ import annotations

from typing import NamedTuple

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.terms import Holds, Load, data_in, is_inner
from jitloom._engine.ir.algebra import NEVER, mask_of, substitute
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, hint, stride_along

LEAST_POINTS = 1 << 18
"""Fewer do not repay compiling the loops twice."""


class Interior(NamedTuple):
    where: Mask
    """Of the outer axes, and alike in every lane."""
    implied: frozenset[Index]
    """The conditions that then hold at every tap."""


def interior_of(nest: Nest) -> Interior | None:
    if nest.part or len(nest.sweeps) != 1 or hint(nest.points) < LEAST_POINTS:
        return None
    conditions = {c for term in nest.terms if isinstance(term, Load | Holds) for c in term.mask}
    hardest = {each: least for each in conditions if (least := _least(each, nest)) is not None}
    where = mask_of(hardest.values())
    return Interior(where, frozenset(hardest)) if where not in ((), NEVER) else None


def _least(condition: Index, nest: Nest) -> Index | None:
    """Its value at the tap that is nearest to failing, if that tap is always the same."""
    axes = axes_of(condition)
    if nest.vector in axes or not any(map(is_inner, axes)) or any(data_in([condition])):
        return None
    taps: dict[Axis, Index] = {}
    for tap in filter(is_inner, axes):
        stride = stride_along(condition, tap)
        if not isinstance(stride, int):
            return None
        taps[tap] = 0 if stride > 0 else tap.extent - 1
    return substitute(condition, taps)
