"""Symbolic sizes, their guards, and the cache that specialises on them.

A `SymbolicSize` passes for an int. Arithmetic on it stays symbolic. A comparison is answered from
the sizes first seen, and leaves a guard: the trace is reused only where the answer is the same.
Traces and plans share `SizeCache`, which specialises at first and generalises when a size changes.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.algebra import floordiv, is_nonnegative, mod, substitute
from jitloom._engine.ir.expr import (
    FUNCTIONS,
    Atom,
    Expr,
    Function,
    Index,
    Symbol,
    as_index,
    atoms_in,
    hint,
    polynomial,
    to_infix,
)


@dataclass(frozen=True)
class Guard:
    """`expr` compared with zero."""

    expr: Expr
    relation: str


# Not a ContextVar: Python 3.11 can crash if a signal's handler sets one while another is being set.
_tracing = threading.local()


@contextmanager
def collect_guards() -> Iterator[dict[Guard, None]]:
    guards: dict[Guard, None] = {}
    outer, _tracing.guards = getattr(_tracing, "guards", None), guards
    try:
        yield guards
    finally:
        _tracing.guards = outer


def add_guards(guards: dict[Guard, None]) -> None:
    """Leave them again, for a result that is reused in place of being traced."""
    if guards:
        _tracing.guards.update(guards)


def _at_least_zero(index: Index) -> bool:
    holds = hint(index) >= 0
    claim = index if holds else -index - 1
    if isinstance(claim, Expr) and not is_nonnegative(claim):
        _tracing.guards[Guard(claim, ">=")] = None
    return holds


def _is_zero(index: Index) -> bool:
    holds = hint(index) == 0
    if isinstance(index, Expr) and not (is_nonnegative(index - 1) or is_nonnegative(-index - 1)):
        _tracing.guards[Guard(index, "==" if holds else "!=")] = None
    return holds


def as_size(index: Index) -> int:
    return cast("int", SymbolicSize(index)) if isinstance(index, Expr) else index


def _operator(operation: Callable[[Index, Index], Index]) -> Callable[[Any, Any], Any]:
    def method(self: SymbolicSize, other: Any) -> Any:
        if not isinstance(other, int | SymbolicSize):
            return NotImplemented
        return as_size(operation(self.expr, as_index(other)))

    return method


def _signed_floordiv(a: Index, b: Index) -> Index:
    if _is_zero(b):
        raise ZeroDivisionError("division of a size by zero")
    return floordiv(a, b) if _at_least_zero(b) else floordiv(-a, -b)


def _signed_mod(a: Index, b: Index) -> Index:
    return mod(a, b) if _at_least_zero(b - 1) else a - _signed_floordiv(a, b) * b


class SymbolicSize:
    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _operator(lambda a, b: a + b)
    __mul__ = __rmul__ = _operator(lambda a, b: a * b)
    __sub__ = _operator(lambda a, b: a - b)
    __rsub__ = _operator(lambda a, b: b - a)
    __floordiv__ = _operator(_signed_floordiv)
    __rfloordiv__ = _operator(lambda a, b: _signed_floordiv(b, a))
    __mod__ = _operator(_signed_mod)
    __rmod__ = _operator(lambda a, b: _signed_mod(b, a))

    __eq__ = _operator(lambda a, b: _is_zero(a - b))
    __ne__ = _operator(lambda a, b: not _is_zero(a - b))
    __ge__ = _operator(lambda a, b: _at_least_zero(a - b))
    __gt__ = _operator(lambda a, b: _at_least_zero(a - b - 1))
    __le__ = _operator(lambda a, b: _at_least_zero(b - a))
    __lt__ = _operator(lambda a, b: _at_least_zero(b - a - 1))

    def __neg__(self) -> int:
        return as_size(-self.expr)

    def __abs__(self) -> int:
        return as_size(self.expr if _at_least_zero(self.expr) else -self.expr)

    def __bool__(self) -> bool:
        return not _is_zero(self.expr)

    def __index__(self) -> int:
        """Specialises the trace to this value."""
        value = hint(self.expr)
        _is_zero(self.expr - value)
        return value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return str(hint(self.expr))


def specialize_zero_one(extent: Index) -> Index:
    """Make an extent of 0 or 1 static, so that every symbolic extent is at least 2."""
    if isinstance(extent, Expr) and not _at_least_zero(extent - 2):
        return SymbolicSize(extent).__index__()
    return extent


def python_source(size: Index) -> str:
    """Python text for `size`, which reads its symbols from a vector `s`."""
    return to_infix(size, _python_atom)


def _python_atom(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return f"s[{atom.slot}]"
    assert isinstance(atom, Function)
    args = [python_source(arg) for arg in atom.args]
    if atom.name in ("floordiv", "mod"):
        return f"(({args[0]}) {'%' if atom.name == 'mod' else '//'} ({args[1]}))"
    return f"int({atom.name}({', '.join(args)}))"


def compile_python(source: str) -> Callable[[Sequence[int]], Any]:
    """Sizes are worked out for every new shape, and one flat lambda is the quickest way."""
    function: Callable[[Sequence[int]], Any] = eval(f"lambda s: {source}", dict(FUNCTIONS))
    return function


def compile_sizes(sizes: Sequence[Index]) -> Callable[[Sequence[int]], list[int]]:
    """A function from a side vector to the values of `sizes`."""
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return lambda _: list(fixed)
    distinct = list({size: None for size in sizes if isinstance(size, Expr)})
    if len(sizes) < 4 * len(distinct):
        return compile_python(f"[{', '.join(map(python_source, sizes))}]")
    # A plan's commands are thousands of words, which are constants or a few sizes over and over.
    evaluate, constants = compile_sizes(distinct), list(set(fixed))
    positions = {size: n for n, size in enumerate([*distinct, *constants])}
    pick = itemgetter(*[positions[size] for size in sizes])
    return lambda vector: list(pick(evaluate(vector) + constants))


Traced = TypeVar("Traced")
Result = TypeVar("Result")

MAX_VARIANTS = 32
MAX_RETRACES = 4


class _Variants(Generic[Result]):
    """Everything built for one structure, and what its side vectors have had in common."""

    def __init__(self, vectors: Sequence[Sequence[int]]) -> None:
        columns = list(zip(*vectors, strict=True))
        self.variants: list[tuple[Callable[[Sequence[int]], bool], Result]] = []
        self.fixed = [each[0] if len(set(each)) == 1 else None for each in columns]
        self.leaders = _leaders(columns)
        """For each slot, the first slot that has always agreed with it."""


def _leaders(labels: Iterable[Hashable]) -> list[int]:
    first: dict[Hashable, int] = {}
    return [first.setdefault(label, slot) for slot, label in enumerate(labels)]


def _signs(vector: Sequence[int]) -> tuple[int, ...]:
    return tuple([n if -2 < n < 2 else 2 if n > 0 else -2 for n in vector])


class SizeCache(Generic[Result]):
    """Results by structure and side vector. Slots that have changed are traced as symbols."""

    def __init__(self, capacity: int) -> None:
        self._by_structure: BoundedCache[Hashable, _Variants[Result]] = BoundedCache(capacity)

    def clear(self) -> None:
        self._by_structure.clear()

    def lookup(
        self,
        structure: Hashable,
        vector: Sequence[int],
        trace: Callable[[list[int]], Traced],
        finish: Callable[[Traced], Result],
        upcoming: Callable[[], Iterable[Sequence[int]]] = tuple,
    ) -> tuple[Result, list[int]]:
        """The result for `vector`, and the values of its symbols.

        On a miss, `trace` gets the vector with symbols in it, and `finish` gets what it returned.
        Signs and the values 0 and 1 count as structure, so that every symbol is at least 2.
        Where the `upcoming` vectors differ from the first one, that has symbols already.
        """
        key = structure, _signs(vector)
        sizes = list(map(abs, vector))
        if (entry := self._by_structure.get(key)) is None:
            alike = [list(map(abs, each)) for each in upcoming() if _signs(each) == key[1]]
            entry = _Variants([sizes, *alike])
        for matches, result in entry.variants:
            if matches(sizes):
                return result, sizes

        leaders = _leaders(zip(entry.leaders, sizes, strict=True))
        slots: list[Index] = [
            size if fixed == size else Symbol(leader, size)
            for size, fixed, leader in zip(sizes, entry.fixed, leaders, strict=True)
        ]
        fixed = [slot if isinstance(slot, int) else None for slot in slots]
        traced, slots, guards = traced_with_symbols(trace, vector, slots)
        with collect_guards() as later_guards:
            result = finish(traced)

        entry.fixed, entry.leaders = fixed, leaders
        entry.variants.append((matcher(slots, guards | later_guards), result))
        del entry.variants[:-MAX_VARIANTS]
        self._by_structure.put(key, entry)
        return result, sizes


def traced_with_symbols(
    trace: Callable[[list[int]], Traced], vector: Sequence[int], slots: list[Index]
) -> tuple[Traced, list[Index], dict[Guard, None]]:
    """Trace on `slots`, and again while that shows some of them to follow from others."""
    for attempt in range(MAX_RETRACES):
        with collect_guards() as guards:
            signed = (-slot if n < 0 else slot for slot, n in zip(slots, vector, strict=True))
            traced = trace([as_size(slot) for slot in signed])
        solved = _solve_equalities(guards)
        if not solved or attempt == MAX_RETRACES - 1:
            break
        slots = [substitute(slot, solved) for slot in slots]
    return traced, slots, guards


def matcher(slots: list[Index], guards: Iterable[Guard]) -> Callable[[Sequence[int]], bool]:
    if all(isinstance(slot, int) for slot in slots):
        return lambda sizes: sizes == slots
    # Guards go first and in order: an early one may keep a later one from dividing by zero.
    tests = [f"{python_source(guard.expr)} {guard.relation} 0" for guard in guards]
    tests.append(f"s == [{', '.join(map(python_source, slots))}]")
    test = compile_python(" and ".join(tests))

    def matches(sizes: Sequence[int]) -> bool:
        try:
            return bool(test(sizes))
        except ZeroDivisionError:
            return False

    return matches


def _solve_equalities(guards: Iterable[Guard]) -> dict[Atom, Index]:
    """Express symbols by others, so that sizes which must be equal are also spelled alike."""
    solved: dict[Atom, Index] = {}
    for guard in guards:
        difference = substitute(guard.expr, solved) if guard.relation == "==" else 0
        if isinstance(difference, Expr) and (found := _isolate(difference)):
            solved = {old: substitute(value, found) for old, value in solved.items()} | found
    return solved


def _isolate(zero: Expr) -> dict[Atom, Index] | None:
    """Solve `zero == 0` for the latest symbol that stands in it alone and only once."""
    common = math.gcd(*(factor for _, factor in zero.terms))
    occurrences = list(atoms_in(zero))
    lone = [
        (atoms[0], factor)
        for atoms, factor in zero.terms
        if len(atoms) == 1
        and isinstance(atoms[0], Symbol)
        and abs(factor) == common
        and occurrences.count(atoms[0]) == 1
    ]
    if not lone:
        return None
    symbol, scale = max(lone, key=lambda pair: pair[0].slot)
    others = {atoms: -factor // scale for atoms, factor in zero.terms if atoms != (symbol,)}
    return {symbol: polynomial(others)}
