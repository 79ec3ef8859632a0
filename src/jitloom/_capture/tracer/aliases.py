"""May-alias analysis for phis: after `y = a if c else b`, `y` is one of two tensors.

`Aliases` says which tensors a write to `y` must reach. `Origins` numbers them, so that a replay can
return the very tensor; the number is computed only if a result needs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias
from weakref import ref

from jitloom._capture.program.numbers import Host, Number
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._engine.tensor.base import TensorBase

PathCondition: TypeAlias = "tuple[tuple[Number, bool], ...] | None"
"""The branch outcomes under which two tensors are identical. None if unknown, as in a loop."""

_Link: TypeAlias = tuple[Callable[[], TensorBase | None], PathCondition]


def _both(a: PathCondition, b: PathCondition) -> PathCondition:
    return None if a is None or b is None else a + b


class Aliases:
    def __init__(self) -> None:
        self._sources: dict[int, list[_Link]] = {}
        """By the `id` of a phi, the tensors that it may be."""
        self._phis: dict[int, list[_Link]] = {}
        """By the `id` of a tensor, the phis that may be it."""
        self._unreal: dict[int, TensorBase] = {}
        self._kept: list[TensorBase] = []
        self._owners: dict[int, Callable[[], TensorBase | None]] = {}
        """Weak references, which tell whether an `id` still belongs to the same tensor."""
        self.frozen: dict[int, TensorBase] = {}
        """The items of tensor lists. A list holds copies, so these must not be mutated."""
        self.listed: list[TensorBase] = []
        """The tensors that a returned tensor list would hold only copies of."""
        self.up_to_date: set[int] = set()
        """While a mutation is being propagated, the tensors that it has reached."""

    def freeze(self, tensor: TensorBase) -> None:
        self.frozen[id(tensor)] = tensor

    def link(
        self, merged: TensorBase, source: TensorBase, condition: PathCondition, *, is_real: bool
    ) -> None:
        """A source from a discarded trial iteration is not real, and is never written."""
        if not is_real:
            self._unreal[id(source)] = source
        if any(self._living(self._phis, source)):
            self.keep(source)  # only it links the two phis
        for each, more in [(source, ()), *self._living(self._sources, source)]:
            self._add(self._sources, merged, each, _both(condition, more))
            self._add(self._phis, each, merged, _both(condition, more))

    def keep(self, source: TensorBase) -> None:
        """Keep a source alive: a write to it shows in its aliases, though no name holds it."""
        self._kept.append(source)

    def _add(
        self,
        table: dict[int, list[_Link]],
        own: TensorBase,
        other: TensorBase,
        condition: PathCondition,
    ) -> None:
        if not self.has_links(own):
            self._owners[id(own)] = ref(own)
            self._sources[id(own)], self._phis[id(own)] = [], []
        table[id(own)].append((ref(other), condition))

    def is_watched(self, tensor: TensorBase) -> bool:
        """Whether a mutation of it must be propagated or refused."""
        return self.has_links(tensor) or id(tensor) in self.frozen

    def is_phi(self, tensor: TensorBase) -> bool:
        return any(self._living(self._sources, tensor))

    def has_links(self, tensor: TensorBase) -> bool:
        owner = self._owners.get(id(tensor))
        return owner is not None and owner() is tensor

    def others(self, tensor: TensorBase) -> list[tuple[TensorBase, PathCondition]]:
        """The tensors that `tensor` may be."""
        found = list(self._living(self._sources, tensor))
        for source, condition in [(tensor, ()), *found]:
            phis = self._living(self._phis, source)
            found += [(each, _both(more, condition)) for each, more in phis if each is not tensor]
        return [(each, condition) for each, condition in found if id(each) not in self._unreal]

    def _living(
        self, table: dict[int, list[_Link]], tensor: TensorBase
    ) -> Iterator[tuple[TensorBase, PathCondition]]:
        for reference, condition in table[id(tensor)] if self.has_links(tensor) else ():
            if (other := reference()) is not None:
                yield other, condition


UNKNOWN = 0
"""The origin of a tensor from an earlier iteration, whose code the current one has reused."""


class Origins:
    """A tensor's code is its creation time, or negative if it is older than the call."""

    def __init__(self, effects: SideEffects) -> None:
        self._effects = effects
        self._of: dict[int, tuple[Callable[[], TensorBase | None], Host]] = {}
        self._handles: dict[int, Callable[[], TensorBase | None]] = {}
        self._kept: list[TensorBase] = []
        self._feeds: dict[Number, list[tuple[Host, int | None]]] = defaultdict(list)
        """The incoming codes of each phi, with the iteration's start if they come by a back edge.
        """

    def of_phi(self, tensor: TensorBase) -> Number | None:
        reference, origin = self._of.get(id(tensor), (None, None))
        return origin if reference and reference() is tensor and type(origin) is Number else None

    def of(self, tensor: TensorBase) -> Host:
        reference, origin = self._of.get(id(tensor), (None, UNKNOWN))
        if reference is None or reference() is not tensor:
            origin = self._effects.created_at(tensor) or -1 - len(self._handles)
            self._of[id(tensor)], self._handles[origin] = (ref(tensor), origin), ref(tensor)
        if any(each is not tensor for each in self._effects.front_end.aliases_of(tensor)):
            self._kept.append(tensor)  # what it shares its elements with may be returned
        return origin

    def add_phi(self, tensor: TensorBase, origin: Number, sources: list[Host]) -> None:
        self._of[id(tensor)] = ref(tensor), origin
        self._feeds[origin] += [(each, None) for each in sources]

    def carried(self, origin: Number, source: TensorBase, iteration_start: int) -> Host:
        """Note that a back edge assigns `source` to the phi of `origin`, and give its code."""
        self._feeds[origin].append((code := self.of(source), iteration_start))
        return code

    def tensor(self, code: int) -> TensorBase | None:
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
