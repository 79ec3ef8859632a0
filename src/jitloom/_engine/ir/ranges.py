"""Range analysis: what can be proved of an index expression for every size and loop position."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias

from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Expr,
    Function,
    Index,
    Monomial,
    Symbol,
    coefficients,
    hint,
    product,
    terms_of,
    total,
)

Bound: TypeAlias = "Index | None"
"""A size, or None where no bound is known."""


def is_nonnegative(index: Index) -> bool:
    """True only if proved: False also stands for "unknown"."""
    if not isinstance(index, Expr):
        return index >= 0
    least = bounds(index)[0]
    return least is not None and _size_is_nonnegative(least)


def is_within(index: Index, extent: Index) -> bool:
    return is_nonnegative(index) and is_nonnegative(extent - 1 - index)


@lru_cache(maxsize=8192)
def bounds(index: Index) -> tuple[Bound, Bound]:
    """The least and the greatest value over all loop positions, both included."""
    lows, highs = [], []
    for atoms, scale in coefficients(index).items():
        low, high = _monomial_bounds(atoms)
        if not atoms or _size_is_nonnegative(scale):
            pass
        elif _size_is_nonnegative(-scale):
            low, high = high, low
        else:
            return None, None
        lows.append(None if low is None else low * scale)
        highs.append(None if high is None else high * scale)
    return _bound_sum(lows), _bound_sum(highs)


def _bound_sum(parts: list[Bound]) -> Bound:
    known = [part for part in parts if part is not None]
    return total(known) if len(known) == len(parts) else None


def _monomial_bounds(atoms: Monomial) -> tuple[Bound, Bound]:
    if len(atoms) == 1:
        return _atom_bounds(atoms[0])
    lows, highs = [], []
    for low, high in map(_atom_bounds, atoms):
        if low is None or high is None or not _size_is_nonnegative(low):
            return None, None
        lows.append(low)
        highs.append(high)
    return product(lows), product(highs)


def _atom_bounds(atom: Atom) -> tuple[Bound, Bound]:
    if isinstance(atom, Axis):
        return 0, atom.extent - 1
    if not isinstance(atom, Function):
        return None, None
    match atom.name, atom.args:
        case "nonnegative", _:
            return 0, 1
        case "mod", (_, divisor):
            return 0, divisor - 1
        case "floordiv", (dividend, divisor):
            low, high = bounds(dividend)
            return _quotient_bound(low, divisor), _quotient_bound(high, divisor)
        case "minimum" | "maximum", (a, b):
            (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
            if atom.name == "minimum":
                return _least(a_low, b_low), _least(a_high, b_high, either=True)
            return _greatest(a_low, b_low, either=True), _greatest(a_high, b_high)
    return None, None


def _quotient_bound(bound: Bound, divisor: Index) -> Bound:
    from jitloom._engine.ir.algebra import floordiv  # noqa: PLC0415 - division needs ranges too

    return None if bound is None else floordiv(bound, divisor)


def _least(a: Bound, b: Bound, *, either: bool = False) -> Bound:
    """The smaller bound. With `either` both are valid, so one is kept when they do not compare."""
    if a is not None and b is not None:
        if _size_is_nonnegative(b - a):
            return a
        if _size_is_nonnegative(a - b):
            return b
    return (a if b is None else b) if either else None


def _greatest(a: Bound, b: Bound, *, either: bool = False) -> Bound:
    least = _least(None if a is None else -a, None if b is None else -b, either=either)
    return None if least is None else -least


@lru_cache(maxsize=8192)
def _size_is_nonnegative(size: Index) -> bool:
    if not isinstance(size, Expr):
        return size >= 0
    if hint(size) < 0:
        return False
    return _grows_from_nonnegative(size) or _holds_without_rounding(size)


def _grows_from_nonnegative(size: Expr) -> bool:
    """Measure each atom from its least value; then no coefficient may be negative."""
    shifted = []
    for atoms, factor in size.terms:
        leasts = [_least_size(atom) for atom in atoms]
        if None in leasts:
            return False
        shifted.append(product(a + (n or 0) for a, n in zip(atoms, leasts, strict=True)) * factor)
    return all(factor >= 0 for _, factor in terms_of(total(shifted)))


def _least_size(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return 2
    if isinstance(atom, Function) and atom.name in ("mod", "nonnegative"):
        return 0
    if isinstance(atom, Function) and atom.name == "floordiv":
        return 0 if _size_is_nonnegative(atom.args[0]) else None
    return None


def _holds_without_rounding(size: Expr) -> bool:
    """Replace one `a // d` by its worst case, since `a - d < d * (a // d) <= a`."""
    for atoms, factor in size.terms:
        if len(atoms) == 1 and isinstance(atoms[0], Function) and atoms[0].name == "floordiv":
            dividend, divisor = atoms[0].args
            if isinstance(divisor, int):
                worst = dividend - (divisor - 1) if factor > 0 else dividend
                rest = size - atoms[0] * factor
                return _size_is_nonnegative(rest * divisor + worst * factor + divisor - 1)
    return False
