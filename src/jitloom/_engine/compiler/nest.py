"""The loop IR that every device's code is written from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.loop_passes.lowering import ExternCall
from jitloom._engine.compiler.terms import (
    Accumulator,
    Buffer,
    Check,
    Load,
    Substitution,
    Term,
    is_inner,
)
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, product


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Term
    mask: Mask = ()
    combine: str | None = None
    """In a scatter, how the value meets the one that is there."""

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)

    @cached_property
    def inputs(self) -> tuple[Term, ...]:
        return (self.value, *terms.indirect_terms(self.indices))

    @property
    def is_per_element(self) -> bool:
        """Whether it belongs inside the inner loops."""
        return self.combine is not None or any(map(is_inner, axes_of(self.offset)))

    def substituted(self, by: Substitution) -> Store:
        offset, value, mask = by.index(self.offset), by.term(self.value), by.mask(self.mask)
        return Store(self.buffer, offset, value, mask, self.combine)


@dataclass(frozen=True)
class Sweep:
    """One run through the inner loops."""

    totals: tuple[Accumulator, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Term]:
        """What it needs at each element."""
        return [t.args[0] for t in self.totals] + [x for s in self.stores for x in s.inputs]


@dataclass(frozen=True)
class Nest:
    """Points of `outer` are independent. At each, the `inner` loops run once for every sweep."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    part: Axis | None = None
    """An outer axis that says which share of the first inner loop to run."""
    vector: Axis | None = None
    """The last outer or the last inner axis: the one whose neighbours lie together."""
    start: Buffer | None = None
    """The buffer that a scatter updates."""

    @cached_property
    def terms(self) -> list[Term]:
        return terms.walk(term for store in self.stores for term in store.inputs)

    @cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @cached_property
    def checks(self) -> list[Check]:
        return [term for term in self.terms if isinstance(term, Check)]

    @cached_property
    def indices(self) -> list[Index]:
        holders: list[Store | Term] = [*self.stores, *self.terms]
        return list(dict.fromkeys(index for each in holders for index in each.indices))

    @property
    def accesses(self) -> list[Store | Load]:
        return [*self.stores, *self.loads]

    @property
    def points(self) -> Index:
        return product(axis.extent for axis in self.outer + self.inner if axis != self.part)

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """Each total goes in the first sweep after those that it depends on."""
        ready: dict[Term, int] = {}
        for term in self.terms:
            ready[term] = max((ready[x] for x in term.inputs), default=0) + isinstance(
                term, Accumulator
            )
        totals = {term: ready[term] - 1 for term in self.terms if isinstance(term, Accumulator)}
        stores = {s: max(ready[x] for x in s.inputs) for s in self.stores if s.is_per_element}
        return [
            Sweep(
                tuple(total for total in totals if totals[total] == number),
                tuple(store for store in stores if stores[store] == number),
            )
            for number in range(max((*totals.values(), *stores.values()), default=-1) + 1)
        ]

    def reindexed(
        self, outer: tuple[Axis, ...], inner: tuple[Axis, ...], values: Mapping[Axis, Index]
    ) -> Nest:
        """The same work over other loops, given the old axes in terms of the new."""
        by = Substitution(values)
        stores = tuple([store.substituted(by) for store in self.stores]) if values else self.stores
        return replace(self, outer=outer, inner=inner, stores=stores)


@dataclass(frozen=True)
class Kernel:
    """One launch: a nest, a routine, or a routine with a nest as its epilogue."""

    nest: Nest | None
    extern: ExternCall | None
    origins: frozenset[int]

    @property
    def reads(self) -> list[Buffer]:
        own = self.extern.buffer if self.extern else None
        buffers = list(self.extern.reads) if self.extern else []
        if self.nest:
            buffers += [load.buffer for load in self.nest.loads if load.buffer is not own]
            buffers += [self.nest.start] if self.nest.start else []
        return buffers

    @property
    def writes(self) -> list[Buffer]:
        if self.nest:
            return [store.buffer for store in self.nest.stores]
        assert self.extern is not None
        return [self.extern.buffer]
