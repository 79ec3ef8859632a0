"""Index expressions: integer polynomials over loop axes, size symbols and a few functions.

A polynomial has one canonical form, so equal sums cancel and compare equal without any search.
Constants are plain ints. `algebra` adds range analysis, division and substitution.
"""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from jitloom._engine.purity import opaque

Index: TypeAlias = "int | Expr"
Monomial: TypeAlias = tuple["Atom", ...]
Mask: TypeAlias = tuple[Index, ...]
"""Conditions that hold where every one of these expressions is at least zero."""


@opaque
class Expr:
    """A sum of products of atoms. Those with one `key`, its canonical text, are one object."""

    __slots__ = ("__weakref__", "axes", "is_size", "key", "terms")

    terms: tuple[tuple[Monomial, int], ...]
    key: str
    axes: frozenset[Axis]
    is_size: bool
    """Whether it is known before any loop starts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return polynomial, (dict(self.terms),)

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Index) -> Index:
        return _sum(self, as_index(other))

    def __mul__(self, other: Index) -> Index:
        return _product(self, as_index(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -as_index(other)

    def __rsub__(self, other: Index) -> Index:
        return -self + other


E = TypeVar("E", bound=Expr)
_interned: WeakValueDictionary[str, Any] = WeakValueDictionary()
_interning = threading.RLock()
os.register_at_fork(after_in_child=_interning._at_fork_reinit)  # type: ignore[attr-defined]


def _intern(new: E) -> E:
    with _interning:  # two threads' twins would not compare equal
        first: E = _interned.setdefault(new.key, new)
    return first


class Atom(Expr):
    """A factor that polynomial arithmetic cannot look into."""

    __slots__ = ("args",)

    args: tuple[Index, ...]

    @classmethod
    def _new(cls, key: str, args: tuple[Index, ...] = (), *, is_size: bool = False) -> Self:
        self = object.__new__(cls)
        self.key = key
        self.args = args
        self.terms = (((self,), 1),)
        self.axes = axes_of(*args)
        self.is_size = is_size
        return self


class Axis(Atom):
    """A loop variable, from 0 up to `extent`."""

    __slots__ = ("extent", "name")

    name: str
    extent: Index

    def __new__(cls, name: str, extent: Index) -> Self:
        key = f"{name}[{extent}]"
        if (self := _interned.get(key)) is None:
            new = cls._new(key)
            new.name, new.extent, new.axes = name, extent, frozenset((new,))
            return _intern(new)
        return self  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.extent)


class Symbol(Atom):
    """A size of at least 2, read from a side vector. `hint` is its value when first seen."""

    __slots__ = ("hint", "slot")

    slot: int
    hint: int

    def __new__(cls, slot: int, hint: int) -> Self:
        new = cls._new(f"s{slot}~{hint}", is_size=True)
        new.slot, new.hint = slot, hint
        return _intern(new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.slot, self.hint)


class Function(Atom):
    """One of `FUNCTIONS`, applied. The constructors in `algebra` simplify first."""

    __slots__ = ("name",)

    name: str

    def __new__(cls, name: str, *args: Index) -> Self:
        new = cls._new(f"{name}{args}", args, is_size=all(map(is_size, args)))
        new.name = name
        return _intern(new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.name, *self.args)


class Lookup(Atom):
    """The element at `args` of an op's index operand number `operand`."""

    __slots__ = ("operand",)

    operand: int

    def __new__(cls, operand: int, *args: Index) -> Self:
        new = cls._new(f"e{operand}{args}", args)
        new.operand = operand
        return _intern(new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.operand, *self.args)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,  # the divisor of these two is positive
    "mod": operator.mod,
    "quotient": _truncated_quotient,  # as in C, and 0 for a divisor of 0
    "nonnegative": lambda a: (a >= 0) * 1,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}

_KEY = operator.attrgetter("key")
_NO_AXES: frozenset[Axis] = frozenset()


def as_index(value: Any) -> Index:
    """Unwrap a `SymbolicSize`; ints and expressions pass through."""
    index: Index = getattr(value, "expr", value)
    return index


def terms_of(index: Index) -> tuple[tuple[Monomial, int], ...]:
    return index.terms if isinstance(index, Expr) else (((), index),)


def axes_of(*indices: Index) -> frozenset[Axis]:
    axes = _NO_AXES
    for index in indices:
        if isinstance(index, Expr):
            axes = axes | index.axes if axes else index.axes
    return axes


def is_size(index: Index) -> bool:
    return not isinstance(index, Expr) or index.is_size


def polynomial(terms: dict[Monomial, int]) -> Index:
    spelled = sorted(
        ("*".join(map(_KEY, atoms)), atoms, factor) for atoms, factor in terms.items() if factor
    )
    if not spelled:
        return 0
    if len(spelled) == 1:
        _, atoms, factor = spelled[0]
        if not atoms:
            return factor
        if len(atoms) == 1 and factor == 1:
            return atoms[0]
    key = "".join([f"{factor:+}{text}" for text, _, factor in spelled])
    expr: Expr | None = _interned.get(key)
    if expr is not None:
        return expr
    expr = Expr()
    expr.terms, expr.key = tuple([(atoms, factor) for _, atoms, factor in spelled]), key
    factors = [atom for _, atoms, _ in spelled for atom in atoms]
    expr.axes = axes_of(*factors)
    expr.is_size = all(atom.is_size for atom in factors)
    return _intern(expr)


@lru_cache(maxsize=1 << 12)
def _sum(a: Expr, b: Index) -> Index:
    return total((a, b))


@lru_cache(maxsize=1 << 12)
def _product(a: Expr, b: Index) -> Index:
    terms: dict[Monomial, int] = {}
    for left, x in a.terms:
        for right, y in terms_of(b):
            atoms = tuple(sorted(left + right, key=_KEY)) if left and right else left or right
            terms[atoms] = terms.get(atoms, 0) + x * y
    return polynomial(terms)


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for index in indices:
        for atoms, factor in terms_of(index):
            terms[atoms] = terms.get(atoms, 0) + factor
    return polynomial(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def extents_of(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple([axis.extent for axis in axes])


def volume(axes: Iterable[Axis]) -> Index:
    result: Index = 1
    for axis in axes:
        result = result * axis.extent
    return result


@lru_cache(maxsize=1 << 11)
def coefficients(index: Index) -> Mapping[Monomial, Index]:
    """Group the terms by their varying factors. The key `()` holds the part that is a size."""
    grouped: dict[Monomial, Index] = {}
    for atoms, factor in terms_of(index):
        varying = tuple([atom for atom in atoms if not atom.is_size])
        scale: Index = factor
        if len(varying) < len(atoms):
            scale = polynomial({tuple(atom for atom in atoms if atom.is_size): factor})
        grouped[varying] = grouped[varying] + scale if varying in grouped else scale
    return grouped


def affine(index: Index) -> tuple[dict[Axis, Index], Index] | None:
    """The stride of each axis and the constant part, if that is all there is to `index`."""
    strides: dict[Axis, Index] = {}
    grouped = dict(coefficients(index))
    constant = grouped.pop((), 0)
    for atoms, scale in grouped.items():
        if len(atoms) > 1 or not isinstance(atoms[0], Axis):
            return None
        strides[atoms[0]] = scale
    return strides, constant


@lru_cache(maxsize=1 << 11)
def stride_along(index: Index, axis: Axis) -> Index | None:
    """What one step along `axis` adds to `index`; None if that varies."""
    if axis not in axes_of(index):
        return 0
    grouped = dict(coefficients(index))
    stride = grouped.pop((axis,), None)
    return None if any(axis in atom.axes for atoms in grouped for atom in atoms) else stride


def atoms_in(index: Index) -> Iterator[Atom]:
    """Every atom of `index`, those inside other atoms included."""
    for atoms, _ in terms_of(index):
        for atom in atoms:
            yield atom
            for arg in atom.args:
                yield from atoms_in(arg)


def evaluate(index: Index, leaf: Callable[[Atom], Any]) -> Any:
    """Compute `index` on ints or NumPy arrays; `leaf` gives each atom that is no function."""
    result: Any = 0
    for atoms, factor in terms_of(index):
        term: Any = factor
        for atom in atoms:
            if isinstance(atom, Function):
                term = term * FUNCTIONS[atom.name](*[evaluate(arg, leaf) for arg in atom.args])
            else:
                term = term * leaf(atom)
        result = result + term
    return result


def _hint_of(atom: Atom) -> int:
    return atom.hint if isinstance(atom, Symbol) else 0


def hint(index: Index) -> int:
    """The value at the sizes first seen and the origin of the loops. For heuristics only."""
    return _hint(index) if isinstance(index, Expr) else index


@lru_cache(maxsize=1 << 11)
def _hint(expr: Expr) -> int:
    return int(evaluate(expr, _hint_of))


@lru_cache(maxsize=1 << 11)
def step_hint(index: Index, axis: Axis) -> int:
    """How far the first step along `axis` moves `index`, at the sizes first seen."""
    if axis not in axes_of(index):
        return 0
    return abs(int(evaluate(index, lambda a: 1 if a == axis else _hint_of(a))) - hint(index))


def to_infix(index: Index, atom_text: Callable[[Atom], str]) -> str:
    """Infix text that Python and C both read. Sums come without outer parentheses."""
    text = ""
    for atoms, factor in sorted(terms_of(index), key=lambda term: not term[0]):
        factors = [atom_text(atom) for atom in atoms]
        if abs(factor) != 1 or not atoms:
            factors.append(str(abs(factor)))
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + " * ".join(factors)
    return text
