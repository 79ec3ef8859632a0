"""Register blocking: reduce several rows side by side, to hide latency and share their loads."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.terms import Apply, Substitution, Term, is_inner
from jitloom._engine.ir.algebra import ceildiv, divide_exactly, minimum
from jitloom._engine.ir.elementwise import MUL
from jitloom._engine.ir.expr import Axis, Index, hint

MAX_ACCUMULATORS = 8
MAX_TILE = 12
"""A plain product has no temporaries, so its sums can have more of the registers."""
MAX_TERMS = 112
"""In a blocked nest. It bounds both the pressure on registers and the time to compile."""
SHORT_BODY = 12
LEAST_POINTS = 1 << 14


class Blocked(NamedTuple):
    nest: Nest
    lanes: int
    step: int
    """Along an outer vector axis."""
    is_tile: bool = False
    """Whether its sums are the outer product of a few vectors and a few numbers."""


def blocked(nest: Nest, lanes: int) -> Blocked:
    if nest.vector and _is_outer_product(nest):
        count = _divisor(nest.vector.extent, lanes, 3)
        rows = min(MAX_TILE // count, MAX_ACCUMULATORS, 2 * _room(nest) // count)
        return Blocked(_with_rows(_widened(nest, count, lanes), rows), lanes, count * lanes, True)
    count = _vector_count(nest, lanes)
    nest = _widened(nest, count, lanes)
    return Blocked(block_rows(nest, MAX_ACCUMULATORS // count), lanes, count * lanes)


def block_rows(nest: Nest, most: int) -> Nest:
    """Take up to `most` rows at once, along an axis whose rows load the same vectors."""
    return _with_rows(nest, min(_room(nest), most))


def _is_outer_product(nest: Nest) -> bool:
    body, rows = _per_element(nest), _axis_with_reuse(nest)
    if rows is None or _room(nest) < 2 or len(body) != 3 or nest.vector not in nest.outer:
        return False
    *factors, product = body
    walks = {(nest.vector in factor.axes, rows in factor.axes) for factor in factors}
    is_product = isinstance(product, Apply) and product.op is MUL
    return is_product and walks == {(True, False), (False, True)}


def _vector_count(nest: Nest, lanes: int) -> int:
    """How many vectors of an outer vector axis to take at once."""
    vector = nest.vector
    if not nest.inner or vector is None or is_inner(vector):
        return 1
    if _axis_with_reuse(nest):
        most = min(_room(nest), 2)
    else:  # only a short body waits on its own sums
        most = min(_room(nest), 4, SHORT_BODY // max(len(_per_element(nest)), 1))
    return _divisor(vector.extent, lanes, most)


def _widened(nest: Nest, count: int, lanes: int) -> Nest:
    vector = nest.vector
    return _repeated(nest, vector, [vector + n * lanes for n in range(count)]) if vector else nest


def _with_rows(nest: Nest, most: int) -> Nest:
    shared = _axis_with_reuse(nest)
    if shared is None:
        return nest
    extent = hint(shared.extent)
    count = _divisor(extent, 1, most)
    if 2 * count <= most < extent:
        count = most
    if count == 1:
        return nest
    # Where the count does not divide the rows, the last block repeats some of the one before.
    block = Axis(shared.name, ceildiv(extent, count))
    first = minimum(block * count, extent - count)
    nest = _repeated(nest, shared, [first + n for n in range(count)])
    return replace(nest, outer=tuple(block if axis == shared else axis for axis in nest.outer))


def _per_element(nest: Nest) -> list[Term]:
    return [term for term in nest.terms if any(map(is_inner, term.axes))]


def _room(nest: Nest) -> int:
    """How many times over the nest may be written. Constants are shared."""
    if hint(nest.points) < LEAST_POINTS:
        return 1
    return MAX_TERMS // max(sum(bool(term.axes) for term in nest.terms), 1)


def _axis_with_reuse(nest: Nest) -> Axis | None:
    """The innermost outer axis along which a vector that the inner loops load stays the same."""
    if nest.start or any(store.is_per_element for store in nest.stores):
        return None
    loads = [x for x in nest.loads if nest.vector in x.axes and any(map(is_inner, x.axes))]
    fixed = [
        a for a in nest.outer if a not in (nest.part, nest.vector) and isinstance(a.extent, int)
    ]
    return next((a for a in reversed(fixed) if any(a not in load.axes for load in loads)), None)


def _divisor(extent: Index, unit: int, most: int) -> int:
    return next((n for n in range(most, 1, -1) if divide_exactly(extent, n * unit)), 1)


def _repeated(nest: Nest, axis: Axis, values: list[Index]) -> Nest:
    if len(values) == 1:
        return nest
    copies = [Substitution({axis: value}) for value in values]
    return replace(nest, stores=tuple(s.substituted(by) for by in copies for s in nest.stores))
