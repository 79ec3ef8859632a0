"""After `y = a if c else b`, `y` is one of two arrays, and a write to it must reach that one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias
from weakref import ref

from jitloom._capture.program.numbers import Number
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
