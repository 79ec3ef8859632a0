"""Index algebra: range analysis, and the constructors that simplify with its help.

A proof holds for every size and loop position. Division, conditions and substitution need such
proofs, and the bounds of a quotient need division.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from jitloom._engine.ir.expr import (
    FUNCTIONS,
    Atom,
    Axis,
    Expr,
    Function,
    Index,
    Lookup,
    Mask,
    Monomial,
    Symbol,
    as_index,
    atoms_in,
    axes_of,
    coefficients,
    hint,
    polynomial,
    product,
    stride_along,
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


def indices(*extents: Index, prefix: str = "i") -> tuple[Axis, ...]:
    """One axis for each extent: the coordinates of an array of that shape."""
    return _indices(tuple(map(as_index, extents)), prefix)


@lru_cache(maxsize=4096)
def _indices(extents: tuple[Index, ...], prefix: str) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{number}", extent) for number, extent in enumerate(extents))


def coordinates(axes: Iterable[Axis]) -> tuple[Index, ...]:
    """The axes themselves, but 0 for each one that has a single position."""
    return tuple([0 if axis.extent == 1 else axis for axis in axes])


def divide_exactly(size: Index, divisor: Index) -> Index | None:
    """The quotient if polynomial long division leaves nothing over."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    lead_atoms, lead_factor = _leading_term(divisor)
    quotient: Index = 0
    while size != 0:
        atoms, factor = _leading_term(size)
        remaining = list(atoms)
        for atom in lead_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if not lead_factor or factor % lead_factor:
            return None
        step = polynomial({tuple(remaining): factor // lead_factor})
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _leading_term(size: Index) -> tuple[Monomial, int]:
    return max(terms_of(size), key=lambda term: (len(term[0]), [a.key for a in term[0][::-1]]))


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`q` and `r` with `index == q * divisor + r`, where `q` takes whatever divides exactly."""
    quotient: list[Index] = []
    for atoms, scale in coefficients(index).items():
        multiple = divide_exactly(scale, divisor)
        if multiple is not None:
            quotient.append(multiple * product(atoms))
        elif not atoms and isinstance(scale, int) and isinstance(divisor, int):
            quotient.append(scale // divisor)
        elif not atoms:
            parts = (divide_exactly(polynomial(dict([term])), divisor) for term in terms_of(scale))
            quotient.extend(part for part in parts if part is not None)
    whole = total(quotient)
    return whole, index - whole * divisor


def _split_digit(index: Index, divisor: Index) -> tuple[Index, Index, Index, Index] | None:
    """Write `index` as `high * base + low`, with `0 <= low < base` and `base` dividing `divisor`.

    Returns high, low, base and divisor / base.
    """
    for base in sorted(coefficients(index).values(), key=hint, reverse=True):
        rest = divide_exactly(divisor, base) if hint(base) > 1 else None
        if rest is not None:
            high, low = _split_multiples(index, base)
            if is_within(low, base):
                return high, low, base, rest
    return None


def floordiv(index: Index, divisor: Index) -> Index:
    """`index // divisor`, for a positive divisor."""
    return _floordiv(as_index(index), as_index(divisor))


@lru_cache(maxsize=8192)
def _floordiv(index: Index, divisor: Index) -> Index:
    if isinstance(index, int) and isinstance(divisor, int):
        return index // divisor
    whole, rest = _split_multiples(index, divisor)
    if is_within(rest, divisor):
        return whole
    if is_within(rest + divisor, divisor):
        return whole - 1
    if isinstance(rest, Function) and rest.name == "floordiv":
        return whole + _floordiv(rest.args[0], rest.args[1] * divisor)
    if digits := _split_digit(rest, divisor):
        return whole + _floordiv(digits[0], digits[3])
    return whole + Function("floordiv", rest, divisor)


def ceildiv(index: Index, divisor: Index) -> Index:
    return floordiv(as_index(index) + divisor - 1, divisor)


def mod(index: Index, divisor: Index) -> Index:
    """`index % divisor`, for a positive divisor."""
    return _mod(as_index(index), as_index(divisor))


@lru_cache(maxsize=8192)
def _mod(index: Index, divisor: Index) -> Index:
    if isinstance(index, int) and isinstance(divisor, int):
        return index % divisor
    _, rest = _split_multiples(index, divisor)
    if is_within(rest, divisor):
        return rest
    if digits := _split_digit(rest, divisor):
        high, low, base, radix = digits
        return _mod(high, radix) * base + low
    return Function("mod", rest, divisor)


def quotient(a: Index, b: Index) -> Index:
    """C's `a / b`, which rounds toward zero; 0 when `b` is."""
    if not axes_of(b) and is_nonnegative(b - 1) and is_nonnegative(a):
        return floordiv(a, b)
    return _folded("quotient", a, b)


def remainder(a: Index, b: Index) -> Index:
    """C's `a % b`, which has the sign of `a`."""
    if not axes_of(b) and is_nonnegative(b - 1) and is_nonnegative(a):
        return mod(a, b)
    return a - quotient(a, b) * b


def nonnegative(index: Index) -> Index:
    """1 where `index >= 0`, else 0. Every comparison is written with this."""
    index = as_index(index)
    if is_nonnegative(index):
        return 1
    return 0 if is_nonnegative(-index - 1) else Function("nonnegative", index)


def minimum(a: Index, b: Index) -> Index:
    a, b = as_index(a), as_index(b)
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else Function("minimum", a, b)


def maximum(a: Index, b: Index) -> Index:
    a, b = as_index(a), as_index(b)
    if is_nonnegative(a - b):
        return a
    return b if is_nonnegative(b - a) else Function("maximum", a, b)


def _folded(name: str, *args: Index) -> Index:
    if all(isinstance(arg, int) for arg in args):
        return int(FUNCTIONS[name](*args))
    return Function(name, *args)


_CONSTRUCTORS: dict[str, Callable[..., Index]] = {
    build.__name__: build for build in (floordiv, mod, quotient, nonnegative, minimum, maximum)
}


def function(name: str, *args: Index) -> Index:
    return _CONSTRUCTORS[name](*args) if name in _CONSTRUCTORS else _folded(name, *args)


NEVER: Mask = (-1,)


def mask_of(conditions: Iterable[Index]) -> Mask:
    """Drop the conditions that always hold; `NEVER` if one of them cannot."""
    open_ones = {condition for condition in conditions if not is_nonnegative(condition)}
    if any(is_nonnegative(-condition - 1) for condition in open_ones):
        return NEVER
    return tuple(sorted(open_ones, key=str))


def bounds_mask(index: Sequence[Index], extents: Sequence[Index]) -> Mask:
    pairs = zip(index, extents, strict=True)
    return mask_of(condition for i, extent in pairs for condition in (i, extent - 1 - i))


def rewrite(index: Index, leaf: Callable[[Atom], Index]) -> Index:
    """Rebuild `index`, simplified, with `leaf(atom)` for each atom that is no function."""
    if not isinstance(index, Expr):
        return index
    if isinstance(index, Function):
        return function(index.name, *[rewrite(arg, leaf) for arg in index.args])
    if isinstance(index, Atom):
        return leaf(index)
    factors = [rewrite(atom, leaf) for atoms, _ in index.terms for atom in atoms]
    return _with_factors(index, tuple(factors))


@lru_cache(maxsize=1 << 12)
def _with_factors(index: Expr, factors: tuple[Index, ...]) -> Index:
    remaining = iter(factors)
    terms: dict[Monomial, int] = {}
    for atoms, factor in index.terms:
        for monomial, scale in terms_of(product([next(remaining) for _ in atoms])):
            terms[monomial] = terms.get(monomial, 0) + scale * factor
    return polynomial(terms)


def substitute(index: Index, values: Mapping[Axis, Index] | Mapping[Atom, Index]) -> Index:
    def leaf(atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return Lookup(atom.operand, *[rewrite(arg, leaf) for arg in atom.args])
        return values.get(atom, atom)  # type: ignore[call-overload]

    return rewrite(index, leaf)


def recombine(index: Index) -> Index:
    """Turn `a // d * d + a % d` back into `a`, wherever it stands in the sum."""
    if not isinstance(index, Expr) or "mod" not in index.key:
        return index
    grouped = coefficients(index)
    for atoms, scale in grouped.items():
        if len(atoms) == 1 and isinstance(atoms[0], Function) and atoms[0].name == "mod":
            a, d = atoms[0].args
            trial = index + (a - floordiv(a, d) * d - atoms[0]) * scale
            if _count_functions(trial) <= _count_functions(index) - 2:
                return recombine(trial)
    return index


def _count_functions(index: Index) -> int:
    return sum(isinstance(atom, Function) and not atom.is_size for atom in atoms_in(index))


def ravel(index: Sequence[Index], extents: Sequence[Index]) -> Index:
    """The position of `index` in row-major order."""
    return _ravel(tuple(map(as_index, index)), tuple(map(as_index, extents)))


@lru_cache(maxsize=1 << 11)
def _ravel(index: tuple[Index, ...], extents: tuple[Index, ...]) -> Index:
    parts, stride = [], as_index(1)
    for i, extent in zip(reversed(index), reversed(extents), strict=True):
        parts.append(i * stride)
        stride = stride * extent
    return recombine(total(parts))


def unravel(position: Index, extents: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `ravel`, for a position that is in range."""
    return _unravel(as_index(position), tuple(map(as_index, extents)))


@lru_cache(maxsize=1 << 11)
def _unravel(position: Index, extents: tuple[Index, ...]) -> tuple[Index, ...]:
    index, stride = [], as_index(1)
    outermost = next((n for n, extent in enumerate(extents) if extent != 1), 0)
    for number, extent in reversed(list(enumerate(extents))):
        digit = floordiv(position, stride) if extent != 1 else 0
        index.append(mod(digit, extent) if number > outermost else digit)
        stride = stride * extent
    return tuple(reversed(index))


def split_axes(
    axes: Sequence[Axis], exprs: Iterable[Index]
) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """Split axes so that their divisions and remainders in `exprs` become plain coordinates.

    Gives the finer axes over the same points, in the same order, and the old ones in their terms.
    """
    current = list(axes)
    values: dict[Axis, Index] = {}
    pending = [expr for expr in exprs if _divisions(expr)]
    while found := _first_split(current, pending):
        axis, base, count = found
        high, low = Axis(f"{axis.name}h", count), Axis(f"{axis.name}l", base)
        position = current.index(axis)
        current[position : position + 1] = high, low
        step = {axis: high * base + low}
        values = step | {old: substitute(value, step) for old, value in values.items()}
        pending = [new for expr in pending if _divisions(new := substitute(expr, step))]
    return tuple(current), values


def _divisions(expr: Index) -> list[Function]:
    functions = (atom for atom in atoms_in(expr) if isinstance(atom, Function))
    return [each for each in functions if each.name in ("floordiv", "mod") and not each.is_size]


def _first_split(axes: list[Axis], exprs: list[Index]) -> tuple[Axis, Index, Index] | None:
    for dividend, divisor in (atom.args for expr in exprs for atom in _divisions(expr)):
        for axis in axes:
            stride = stride_along(dividend, axis)
            base = divide_exactly(divisor, stride) if stride else None
            count = divide_exactly(axis.extent, base) if base and hint(base) > 1 else None
            if base and count and count != 1:
                return axis, base, count
    return None
