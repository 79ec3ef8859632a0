"""How the lanes of a vector differ in an index, and so which instructions can load them.

A loop along the vector axis starts each vector at a multiple of the number of lanes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from jitloom._engine.compiler.nest import Nest, is_strided
from jitloom._engine.compiler.terms import Load
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, coefficients, stride_along

MAX_DRIFT = 1 << 20
"""Up to here, the lanes' differences are safely computed in 32 bits."""


class Drift(NamedTuple):
    """Bounds on how much greater an index is in any lane than in the first."""

    low: int
    high: int


@lru_cache(maxsize=1 << 10)
def drift(index: Index, vector: Axis, lanes: int) -> Drift | None:
    low = high = 0
    for atoms, scale in coefficients(index).items():
        if any(vector in atom.axes for atom in atoms):
            own = _atom_drift(atoms[0], vector, lanes) if len(atoms) == 1 else None
            if own is None or not isinstance(scale, int):
                return None
            ends = own.low * scale, own.high * scale
            low, high = low + min(ends), high + max(ends)
    return Drift(low, high) if high - low < MAX_DRIFT else None


def _atom_drift(atom: Atom, vector: Axis, lanes: int) -> Drift | None:
    if atom == vector:
        return Drift(0, lanes - 1)
    if not isinstance(atom, Function) or len(atom.args) != 2:
        return None
    a, b = (drift(arg, vector, lanes) for arg in atom.args)
    if a is None or b is None:
        return None
    if atom.name in ("minimum", "maximum"):
        return Drift(min(a.low, b.low), max(a.high, b.high))
    dividend, divisor = atom.args
    if atom.name not in ("floordiv", "mod") or not isinstance(divisor, int) or divisor > MAX_DRIFT:
        return None
    phases = first_remainders(dividend, divisor, vector, lanes)
    low, high = (phases[0] + a.low) // divisor, (phases[-1] + a.high) // divisor
    if atom.name == "floordiv":
        return Drift(low, high)
    return a if low == high else Drift(-phases[-1], divisor - 1 - phases[0])


def first_remainders(dividend: Index, divisor: int, vector: Axis, lanes: int) -> range:
    """The values that `dividend % divisor` can have in the first lane."""
    grouped, period = dict(coefficients(dividend)), divisor
    constant = grouped.pop((), 0)
    for atoms, scale in grouped.items():
        step = scale * lanes if atoms == (vector,) else scale
        period = math.gcd(period, step if isinstance(step, int) else 1)
    if not isinstance(constant, int):
        return range(divisor)
    return range(constant % period, divisor, period)


def is_alike_in_all_lanes(condition: Index, vector: Axis, lanes: int) -> bool:
    """Whether `condition >= 0` changes only between vectors, as at the seams of aligned pieces."""
    return drift(floordiv(condition, lanes), vector, lanes) == (0, 0)


def window_vectors(offset: Index, vector: Axis, lanes: int) -> int | None:
    """How many adjacent vectors hold every lane of a load, if permuting them beats a gather."""
    found = drift(offset, vector, lanes)
    count = found and (found.high - found.low) // lanes + 1
    return count if count and count <= lanes // 4 else None


def transposable(nest: Nest, vector: Axis, lanes: int) -> list[Load]:
    """The gathers that are contiguous along the loop around the vector's, in an element-wise nest.

    A square of their elements is loaded as vectors, and transposed in registers.
    """
    if nest.inner or nest.base or len(nest.outer) < 2:
        return []
    row = nest.outer[-2]
    if isinstance(row.extent, int) and 2 * row.extent < lanes:
        return []
    return [
        load
        for load in nest.loads
        if is_strided(load, vector) and stride_along(load.offset, row) == 1
        if stride_along(load.offset, vector) is not None and not (load.mask or load.inputs)
        if not window_vectors(load.offset, vector, lanes)
    ]
