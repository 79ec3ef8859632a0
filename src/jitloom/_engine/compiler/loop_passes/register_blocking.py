"""Register blocking (unroll and jam): reduce several rows side by side.

That hides the latency of the accumulators, and lets the rows share their loads.
"""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.target import SimdTarget, Target
from jitloom._engine.compiler.terms import Apply, Substitution, Term, is_inner
from jitloom._engine.ir.algebra import ceildiv, divide_exactly, minimum
from jitloom._engine.ir.elementwise import MUL
from jitloom._engine.ir.expr import Axis, Index, hint


def block_for_vectors(nest: Nest, lanes: int, target: SimdTarget) -> tuple[Nest, int, int, bool]:
    """The nest, its rows and vectors at a time, and whether those make an outer-product tile."""
    vector, room = nest.vector, _room(nest, target)
    if vector and room >= 2 and _is_outer_product(nest):
        count = _divisor(vector.extent, lanes, 3)
        rows = min(target.max_tile_accumulators, 2 * room, target.max_accumulators * count) // count
        return *_with_rows(_with_vectors(nest, count, lanes), rows), count, True
    count = 1
    if vector and not is_inner(vector):
        # Without loads to share, only a short body waits on its own accumulators.
        hiding_latency = min(4, target.short_body_terms // max(len(_per_element(nest)), 1))
        limit = 2 if _axis_with_reuse(nest) else hiding_latency
        limit = target.max_accumulators if nest.base and limit == 4 else limit
        count = _divisor(vector.extent, lanes, min(room, limit))
    nest = _with_vectors(nest, count, lanes)
    return *block_rows(nest, target.max_accumulators // count, target), count, False


def block_rows(nest: Nest, limit: int, target: Target) -> tuple[Nest, int]:
    """Take up to `limit` rows at once, along an axis whose rows load the same vectors."""
    return _with_rows(nest, min(_room(nest, target), limit))


def _is_outer_product(nest: Nest) -> bool:
    body, rows = _per_element(nest), _axis_with_reuse(nest)
    if rows is None or len(body) != 3 or nest.vector not in nest.outer:
        return False
    *factors, product = body
    uses = {(nest.vector in factor.axes, rows in factor.axes) for factor in factors}
    is_product = isinstance(product, Apply) and product.op is MUL
    return is_product and uses == {(True, False), (False, True)}


def _with_vectors(nest: Nest, count: int, lanes: int) -> Nest:
    vector = nest.vector
    return _repeated(nest, vector, [vector + n * lanes for n in range(count)]) if vector else nest


def _with_rows(nest: Nest, limit: int) -> tuple[Nest, int]:
    shared = _axis_with_reuse(nest)
    if shared is None:
        return nest, 1
    extent = hint(shared.extent)
    count = _divisor(extent, 1, limit)
    if 2 * count <= limit < extent:
        count = limit
    if count == 1:
        return nest, 1
    # Where the count does not divide the rows, the last block repeats some of the one before.
    block = Axis(shared.name, ceildiv(extent, count))
    first = minimum(block * count, extent - count)
    nest = _repeated(nest, shared, [first + n for n in range(count)])
    return replace(nest, outer=tuple(block if a == shared else a for a in nest.outer)), count


def _per_element(nest: Nest) -> list[Term]:
    return [term for term in nest.terms if any(map(is_inner, term.axes))]


def _room(nest: Nest, target: Target) -> int:
    """How many copies of the body there is room for. Constants are shared."""
    if hint(nest.points) < target.min_blocked_points:
        return 1
    return target.max_blocked_terms // max(sum(bool(term.axes) for term in nest.terms), 1)


def _axis_with_reuse(nest: Nest) -> Axis | None:
    """The innermost outer axis along which a vector that the inner loops load stays the same."""
    if nest.base or any(store.is_per_element for store in nest.stores):
        return None
    loads = [x for x in nest.loads if nest.vector in x.axes and any(map(is_inner, x.axes))]
    fixed = [a for a in nest.rows if a != nest.vector and isinstance(a.extent, int)]
    return next((a for a in reversed(fixed) if any(a not in load.axes for load in loads)), None)


def _divisor(extent: Index, unit: int, limit: int) -> int:
    return next((n for n in range(limit, 1, -1) if divide_exactly(extent, n * unit)), 1)


def _repeated(nest: Nest, axis: Axis, values: list[Index]) -> Nest:
    if len(values) == 1:
        return nest
    copies = [Substitution({axis: value}) for value in values]
    return replace(nest, stores=tuple(s.substituted(by) for by in copies for s in nest.stores))
