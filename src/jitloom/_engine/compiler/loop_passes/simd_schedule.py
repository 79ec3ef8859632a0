"""Which values a row keeps from one sweep for a later one, rather than compute them again.

Where a sliding window lies wholly inside its array, its taps need no mask.
"""

from __future__ import annotations

from typing import NamedTuple

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.terms import Apply, Load, Predicate, Term, indirect_terms, is_inner
from jitloom._engine.ir.algebra import NEVER, mask_of, substitute
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, hint, stride_along

LEAST_COST = 6
"""In additions. Less is done about as soon as it is stored and loaded."""
MOST_CARRIED = 4


def carried_terms(nest: Nest) -> dict[Term, int]:
    """Each, with the number of the sweep that computes it first."""
    first_sweep: dict[Term, int] = {}
    carried: dict[Term, int] = {}

    def cost(term: Term, seen: set[Term]) -> int:
        """What computing `term` takes at each element."""
        if term in seen or term in carried or not any(map(is_inner, term.axes)):
            return 0
        seen.add(term)
        own = term.op.cost if isinstance(term, Apply) else 0
        return own + sum(cost(each, seen) for each in term.inputs)

    def visit(term: Term, sweep: int, seen: set[Term]) -> None:
        if term in seen or term in carried or not any(map(is_inner, term.axes)):
            return
        seen.add(term)
        is_repeated = first_sweep.setdefault(term, sweep) < sweep
        if is_repeated and len(carried) < MOST_CARRIED and cost(term, set()) >= LEAST_COST:
            carried[term] = first_sweep[term]
            return
        for each in term.inputs:
            visit(each, sweep, seen)

    for number, sweep in enumerate(nest.sweeps if len(nest.sweeps) > 1 else ()):
        seen: set[Term] = set()
        for root in sweep.roots:
            visit(root, number, seen)
    return carried


MIN_PEEL_POINTS = 1 << 18
"""Fewer do not repay compiling the loops twice."""


class Interior(NamedTuple):
    where: Mask
    """Of the outer axes, and alike in every lane."""
    implied: frozenset[Index]
    """The conditions that then hold at every tap."""


def interior_of(nest: Nest) -> Interior | None:
    if nest.part or len(nest.sweeps) != 1 or hint(nest.points) < MIN_PEEL_POINTS:
        return None
    conditions = {c for term in nest.terms if isinstance(term, Load | Predicate) for c in term.mask}
    hardest = {each: least for each in conditions if (least := _least(each, nest)) is not None}
    where = mask_of(hardest.values())
    return Interior(where, frozenset(hardest)) if where not in ((), NEVER) else None


def _least(condition: Index, nest: Nest) -> Index | None:
    """Its value at the tap that is nearest to failing, if that tap is always the same."""
    axes = axes_of(condition)
    if nest.vector in axes or not any(map(is_inner, axes)) or any(indirect_terms([condition])):
        return None
    taps: dict[Axis, Index] = {}
    for tap in filter(is_inner, axes):
        stride = stride_along(condition, tap)
        if not isinstance(stride, int):
            return None
        taps[tap] = 0 if stride > 0 else tap.extent - 1
    return substitute(condition, taps)
