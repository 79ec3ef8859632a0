"""The cache behind both traces and plans: specialise on first sight, generalise on change."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.algebra import substitute
from jitloom._engine.ir.expr import Atom, Expr, Index, Symbol, atoms_in, polynomial
from jitloom._engine.ir.sizes import (
    Guard,
    as_size,
    collect_guards,
    compile_python,
    python_source,
)

Traced = TypeVar("Traced")
Result = TypeVar("Result")

MAX_VARIANTS = 32
MAX_RETRACES = 4


class _Family(Generic[Result]):
    """Everything built for one structure, and what its side vectors have had in common."""

    def __init__(self, first: Sequence[int]) -> None:
        self.variants: list[tuple[Callable[[Sequence[int]], bool], Result]] = []
        self.fixed: list[int | None] = list(first)
        self.leaders = _leaders(first)
        """For each slot, the first slot that has always agreed with it."""

    def slots_for(self, sizes: Sequence[int]) -> tuple[list[int], list[Index]]:
        leaders = _leaders(zip(self.leaders, sizes, strict=True))
        slots: list[Index] = [
            size if fixed == size else Symbol(leader, size)
            for size, fixed, leader in zip(sizes, self.fixed, leaders, strict=True)
        ]
        return leaders, slots


def _leaders(labels: Iterable[Hashable]) -> list[int]:
    first: dict[Hashable, int] = {}
    return [first.setdefault(label, slot) for slot, label in enumerate(labels)]


class SizeCache(Generic[Result]):
    """Results by structure and side vector. Slots that have changed are traced as symbols."""

    def __init__(self, capacity: int) -> None:
        self._families: BoundedCache[Hashable, _Family[Result]] = BoundedCache(capacity)

    def clear(self) -> None:
        self._families.clear()

    def lookup(
        self,
        structure: Hashable,
        vector: Sequence[int],
        trace: Callable[[list[int]], Traced],
        finish: Callable[[Traced], Result],
    ) -> tuple[Result, list[int]]:
        """The result for `vector`, and the values of its symbols.

        On a miss, `trace` gets the vector with symbols in it, and `finish` gets what it returned.
        Signs and the values 0 and 1 count as structure, so that every symbol is at least 2.
        """
        key = structure, tuple([n if -2 < n < 2 else 2 if n > 0 else -2 for n in vector])
        sizes = list(map(abs, vector))
        family = self._families.get(key) or _Family(sizes)
        for matches, result in family.variants:
            if matches(sizes):
                return result, sizes

        leaders, slots = family.slots_for(sizes)
        fixed = [slot if isinstance(slot, int) else None for slot in slots]
        traced, slots, guards = traced_with_symbols(trace, vector, slots)
        with collect_guards() as later_guards:
            result = finish(traced)

        family.fixed, family.leaders = fixed, leaders
        family.variants.append((matcher(slots, guards | later_guards), result))
        del family.variants[:-MAX_VARIANTS]
        self._families.put(key, family)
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
