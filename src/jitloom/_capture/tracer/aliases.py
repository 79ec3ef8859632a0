"""After `y = a if c else b`, `y` is one of two arrays, and a write to it must reach that one.

Which array a joined one is, as a number that a replay carries only if a result needs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias
from weakref import ref

from jitloom._capture.program.numbers import Host, Number
from jitloom._capture.tracer.side_effects import Journal
from jitloom._engine.tensor.base import TensorBase

Terms: TypeAlias = "tuple[tuple[Number, bool], ...] | None"
"""The outcomes under which two handles are one. None if that is not known, as in a loop."""

_Link: TypeAlias = tuple[Callable[[], TensorBase | None], Terms]


def _both(a: Terms, b: Terms) -> Terms:
    return None if a is None or b is None else a + b


class Aliases:
    def __init__(self) -> None:
        self._sources: dict[int, list[_Link]] = {}
        """By the identity of a handle that a join has made, those that it may be."""
        self._joins: dict[int, list[_Link]] = {}
        """The inverse."""
        self._unreal: dict[int, TensorBase] = {}
        self._kept: list[TensorBase] = []
        self._owners: dict[int, Callable[[], TensorBase | None]] = {}
        """Handles are held weakly, so these tell whether an identity is still the same one's."""
        self.frozen: dict[int, TensorBase] = {}
        """The items of tensor lists. A list holds copies, so these must not be mutated."""
        self.listed: list[TensorBase] = []
        """The tensors of which a returned tensor list would give out a copy."""
        self.up_to_date: set[int] = set()
        """While a mutation is being propagated, the tensors that it has reached."""

    def freeze(self, handle: TensorBase) -> None:
        self.frozen[id(handle)] = handle

    def link(self, joined: TensorBase, source: TensorBase, terms: Terms, *, is_real: bool) -> None:
        """A source that is not real, from a round that was only tried, is never written."""
        if not is_real:
            self._unreal[id(source)] = source
        if any(self._living(self._joins, source)):
            self.keep(source)  # it is all that ties the two joins together
        for each, more in [(source, ()), *self._living(self._sources, source)]:
            self._add(self._sources, joined, each, _both(terms, more))
            self._add(self._joins, each, joined, _both(terms, more))

    def keep(self, source: TensorBase) -> None:
        """For one that shares its elements, where a write shows though no name is left for it."""
        self._kept.append(source)

    def _add(
        self, table: dict[int, list[_Link]], own: TensorBase, other: TensorBase, terms: Terms
    ) -> None:
        if not self.has_links(own):
            self._owners[id(own)] = ref(own)
            self._sources[id(own)], self._joins[id(own)] = [], []
        table[id(own)].append((ref(other), terms))

    def is_joined(self, handle: TensorBase) -> bool:
        return any(self._living(self._sources, handle))

    def has_links(self, handle: TensorBase) -> bool:
        owner = self._owners.get(id(handle))
        return owner is not None and owner() is handle

    def others(self, handle: TensorBase) -> list[tuple[TensorBase, Terms]]:
        """The handles that `handle` may be."""
        found = list(self._living(self._sources, handle))
        for source, terms in [(handle, ()), *found]:
            joins = self._living(self._joins, source)
            found += [(each, _both(more, terms)) for each, more in joins if each is not handle]
        return [(each, terms) for each, terms in found if id(each) not in self._unreal]

    def _living(
        self, table: dict[int, list[_Link]], handle: TensorBase
    ) -> Iterator[tuple[TensorBase, Terms]]:
        for reference, terms in table[id(handle)] if self.has_links(handle) else ():
            if (other := reference()) is not None:
                yield other, terms


UNKNOWN = 0
"""The origin of an array from an earlier round of a loop: this round's has taken its code."""


class Origins:
    """A handle's code is the time of its birth, or negative if it is older than the call."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._of: dict[int, tuple[Callable[[], TensorBase | None], Host]] = {}
        self._handles: dict[int, Callable[[], TensorBase | None]] = {}
        self._kept: list[TensorBase] = []
        self._feeds: dict[Number, list[tuple[Host, int | None]]] = defaultdict(list)
        """What may be moved to each; with the start of the round, if by a loop's back edge."""

    def of_join(self, handle: TensorBase) -> Number | None:
        reference, origin = self._of.get(id(handle), (None, None))
        return origin if reference and reference() is handle and type(origin) is Number else None

    def of(self, handle: TensorBase) -> Host:
        reference, origin = self._of.get(id(handle), (None, UNKNOWN))
        if reference is None or reference() is not handle:
            origin = self._journal.birth(handle) or -1 - len(self._handles)
            self._of[id(handle)], self._handles[origin] = (ref(handle), origin), ref(handle)
        if any(each is not handle for each in self._journal.front_end.related(handle)):
            self._kept.append(handle)  # what it shares its elements with may be given out
        return origin

    def joined(self, handle: TensorBase, origin: Number, sources: list[Host]) -> None:
        self._of[id(handle)] = ref(handle), origin
        self._feeds[origin] += [(each, None) for each in sources]

    def carried(self, origin: Number, source: TensorBase, round_start: int) -> Host:
        """Note that a back edge assigns `source` to the phi of `origin`, and give its code."""
        self._feeds[origin].append((code := self.of(source), round_start))
        return code

    def handle(self, code: int) -> TensorBase | None:
        return self._handles[code]()

    def possible(self, origin: Number) -> tuple[set[int], set[int]]:
        """The codes that it may be, and those for which it may be `UNKNOWN` instead."""
        known: set[int] = set()
        lost: set[int] = set()
        seen: set[tuple[int, float]] = set()
        waiting: list[tuple[Host, float]] = [(origin, float("inf"))]
        while waiting:
            each, latest = waiting.pop()
            if type(each) is not Number:
                (known if each <= latest else lost).add(int(each))
            elif (id(each), latest) not in seen:
                seen.add((id(each), latest))
                waiting += [(x, min(latest, start or latest)) for x, start in self._feeds[each]]
        return known, lost
