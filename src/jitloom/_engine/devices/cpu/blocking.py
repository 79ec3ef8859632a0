"""Register blocking: reduce several rows side by side, to hide latency and share their loads."""

from __future__ import annotations

from dataclasses import replace

from jitloom._engine.compiler.nest import Nest
from jitloom._engine.compiler.terms import Substitution, is_inner
from jitloom._engine.ir.algebra import divide_exactly
from jitloom._engine.ir.expr import Axis, Index

MAX_ACCUMULATORS = 8
MAX_TERMS = 96
"""In the blocked nest. It bounds both the pressure on registers and the time to compile."""


def register_blocked(nest: Nest, lanes: int) -> tuple[Nest, int]:
    """The nest with its stores repeated, and how far one round then moves an outer vector axis."""
    vector = nest.vector
    if not nest.inner or vector is None:
        return nest, lanes
    room = min(MAX_TERMS // len(nest.terms), MAX_ACCUMULATORS)
    shared = _axis_with_reuse(nest)
    vectors = (
        1 if is_inner(vector) else _divisor(vector.extent, lanes, min(room, 2 if shared else 4))
    )
    nest = _repeated(nest, vector, [vector + n * lanes for n in range(vectors)])
    if shared and (rows := _divisor(shared.extent, 1, room // vectors)) > 1:
        assert isinstance(shared.extent, int)
        block = Axis(shared.name, shared.extent // rows)
        nest = _repeated(nest, shared, [block * rows + n for n in range(rows)])
        nest = replace(nest, outer=tuple(block if a == shared else a for a in nest.outer))
    return nest, vectors * lanes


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
