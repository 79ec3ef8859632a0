"""Scalar terms: what a kernel computes at one point of its loops.

Terms are interned by `make`, so a common subexpression is one object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from jitloom._engine.ir.algebra import NEVER, mask_of, recombine, rewrite
from jitloom._engine.ir.dtypes import BOOL, DType, Scalar
from jitloom._engine.ir.elementwise import CAST, WHERE, Elementwise
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, Mask, atoms_in, axes_of
from jitloom._engine.ir.node import Constant, topological


@dataclass(eq=False)
class Buffer:
    """Contiguous memory that one kernel writes."""

    dtype: DType
    size: Index
    is_barrier: bool = False
    """Its readers may not be fused with its writer."""
    is_aligned: bool = True
    """A round's slice of a larger array is aligned only as its elements are."""

    def __repr__(self) -> str:
        return f"{self.dtype}[{self.size}]"

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize


def is_inner(axis: Axis) -> bool:
    """Inner axes are the ones that a kernel's reductions run over."""
    return axis.name[0] == "r"


@dataclass(eq=False)
class Term:
    dtype: DType
    args: tuple[Term, ...]
    axes: frozenset[Axis] = field(init=False, repr=False)
    """The loop axes that its value depends on."""
    inputs: tuple[Term, ...] = field(init=False, repr=False)
    """Its arguments, and the terms that its index expressions read."""

    def __post_init__(self) -> None:
        self.axes = axes_of(*self.indices).union(*[arg.axes for arg in self.args])
        self.inputs = (*self.args, *indirect_terms(self.indices))

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()


@dataclass(eq=False)
class Literal(Term):
    constant: Constant


@dataclass(eq=False)
class Position(Term):
    """An index expression as a value."""

    expr: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.expr,)


@dataclass(eq=False)
class Predicate(Term):
    """Whether the mask holds."""

    mask: Mask

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.mask


@dataclass(eq=False)
class Load(Term):
    """Zero, and no access, where the mask fails."""

    buffer: Buffer
    offset: Index
    mask: Mask

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)


@dataclass(eq=False)
class Apply(Term):
    op: Elementwise


@dataclass(eq=False)
class Check(Term):
    """Of the arguments value, failed and size: the value, and a fault wherever it failed."""

    what: str
    origin: int


@dataclass(eq=False)
class Accumulator(Term):
    """Its argument, reduced over the kernel's inner loops."""

    op: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = frozenset(axis for axis in self.axes if not is_inner(axis))


class Indirect(Atom):
    """Indirect indexing: an integer term, inside an index expression. `make` interns it too."""

    __slots__ = ("term",)
    _serials = count()

    term: Term

    def __new__(cls, term: Term) -> Self:
        new = cls._new(f"data{next(cls._serials):012}")
        new.term, new.axes = term, term.axes
        return new


def indirect_terms(indices: Iterable[Index]) -> Iterator[Term]:
    for index in indices:
        if not isinstance(index, int) and "data" in index.key:
            yield from (atom.term for atom in atoms_in(index) if isinstance(atom, Indirect))


T = TypeVar("T", bound=Term | Indirect)
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def make(kind: type[T], *fields: Any) -> T:
    key = (kind, *fields)
    term: T | None = _interned.get(key)
    if term is None:
        term = _interned[key] = kind(*fields)
    return term


def literal(value: Scalar, dtype: DType) -> Term:
    return make(Literal, dtype, (), Constant(dtype.convert(value)))


def load(buffer: Buffer, offset: Index, mask: Mask = ()) -> Term:
    if mask == NEVER:
        return literal(0, buffer.dtype)
    return make(Load, buffer.dtype, (), buffer, offset, mask)


def predicate(mask: Mask) -> Term:
    return literal(not mask, BOOL) if mask in ((), NEVER) else make(Predicate, BOOL, (), mask)


def position(expr: Index, dtype: DType) -> Term:
    if isinstance(expr, int):
        return literal(expr, dtype)
    (atoms, _), *rest = expr.terms
    tests = [a.args[0] for a in atoms if isinstance(a, Function) and a.name == "nonnegative"]
    if dtype is BOOL and not rest and len(tests) == len(atoms):
        return predicate(mask_of(tests))
    return make(Position, dtype, (), expr)


def cast(value: Term, dtype: DType) -> Term:
    """Widening a 16-bit float and narrowing it again changes nothing."""
    if isinstance(value, Apply) and value.op is CAST and value.dtype is dtype.working:
        value = value.args[0] if value.args[0].dtype is dtype else value
    return value if value.dtype is dtype else make(Apply, dtype, (value,), CAST)


def masked(value: Term, mask: Mask) -> Term:
    """`value` where `mask` holds, else zero."""
    if not mask or (isinstance(value, Load) and set(mask) <= set(value.mask)):
        return value
    return make(Apply, value.dtype, (predicate(mask), value, literal(0, value.dtype)), WHERE)


def terms_under(roots: Iterable[Term]) -> list[Term]:
    """Each after its inputs."""
    return topological(roots, attrgetter("inputs"))


class Substitution:
    """Replaces axes by expressions, loads by the values that `forward` knows, and `given` terms."""

    def __init__(
        self,
        values: Mapping[Axis, Index],
        forward: Callable[[Buffer], Term | None] = lambda _: None,
        given: Mapping[Term, Term] | None = None,
    ) -> None:
        self._values = values
        self._forward = forward
        self._terms = dict(given or {})
        self._indices: dict[Index, Index] = {}

    def _leaf(self, atom: Atom) -> Index:
        if isinstance(atom, Indirect):
            return make(Indirect, self.term(atom.term))
        return self._values.get(atom, atom) if isinstance(atom, Axis) else atom

    def index(self, index: Index) -> Index:
        if index not in self._indices:
            self._indices[index] = recombine(rewrite(index, self._leaf))
        return self._indices[index]

    def mask(self, mask: Mask) -> Mask:
        return mask_of(map(self.index, mask)) if mask else ()

    def term(self, term: Term) -> Term:
        if term not in self._terms:
            self._terms[term] = self._rebuild(term)
        return self._terms[term]

    def _rebuild(self, term: Term) -> Term:
        args = tuple([self.term(arg) for arg in term.args])
        match term:
            case Apply():
                return make(Apply, term.dtype, args, term.op)
            case Load():
                value = self._forward(term.buffer)
                if value is not None:
                    return masked(value, self.mask(term.mask))
                return load(term.buffer, self.index(term.offset), self.mask(term.mask))
            case Position():
                return position(self.index(term.expr), term.dtype)
            case Predicate():
                return predicate(self.mask(term.mask))
            case Check():
                return make(Check, term.dtype, args, term.what, term.origin)
            case Accumulator():
                return make(Accumulator, term.dtype, args, term.op)
        return term
