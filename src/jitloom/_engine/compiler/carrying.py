"""Which values a row keeps from one sweep for a later one, rather than compute them again."""

from __future__ import annotations

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.terms import Apply, Term, is_inner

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
