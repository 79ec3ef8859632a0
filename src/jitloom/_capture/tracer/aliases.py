"""May-alias analysis for phis: after `y = a if c else b`, `y` is one of two tensors.

`Aliases` says which tensors a write to `y` must reach. `Origins` numbers them, so that a replay can
return the very tensor; the number is computed only if a result needs it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias
from weakref import ref

from jitloom._capture.program.numbers import Host, Number
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._engine.tensor.base import TensorBase

PathCondition: TypeAlias = "tuple[tuple[Number, bool], ...] | None"
"""The branch outcomes under which two tensors are identical. None if unknown, as in a loop."""

_Link: TypeAlias = tuple[Callable[[], TensorBase | None], PathCondition]


class _Links(NamedTuple):
    owner: Callable[[], TensorBase | None]
    """A weak reference, which tells whether an `id` still belongs to the same tensor."""
    sources: list[_Link]
    """The tensors that it may be, if it is a phi."""
    phis: list[_Link]
    """The phis that may be it."""


def _living(links: list[_Link]) -> list[tuple[TensorBase, PathCondition]]:
    return [(x, condition) for reference, condition in links if (x := reference()) is not None]


def _both(a: PathCondition, b: PathCondition) -> PathCondition:
    return None if a is None or b is None else a + b


class Aliases:
    def __init__(self) -> None:
        self._links: dict[int, _Links] = {}
        self._unreal: dict[int, TensorBase] = {}
        self._kept: list[TensorBase] = []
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
        if _living(self._of(source).phis):
            self.keep(source)  # only it links the two phis
        for each, more in [(source, ()), *_living(self._of(source).sources)]:
            self._of(merged).sources.append((ref(each), _both(condition, more)))
            self._of(each).phis.append((ref(merged), _both(condition, more)))

    def keep(self, source: TensorBase) -> None:
        """Keep a source alive: a write to it shows in its aliases, though no name holds it."""
        self._kept.append(source)

    def _of(self, tensor: TensorBase) -> _Links:
        if id(tensor) not in self._links or self._links[id(tensor)].owner() is not tensor:
            self._links[id(tensor)] = _Links(ref(tensor), [], [])
        return self._links[id(tensor)]

    def is_watched(self, tensor: TensorBase) -> bool:
        """Whether a mutation of it must be propagated or refused."""
        links = self._of(tensor)
        return bool(links.sources or links.phis) or id(tensor) in self.frozen

    def is_phi(self, tensor: TensorBase) -> bool:
        return bool(_living(self._of(tensor).sources))

    def others(self, tensor: TensorBase) -> list[tuple[TensorBase, PathCondition]]:
        """The tensors that `tensor` may be."""
        found = _living(self._of(tensor).sources)
        for source, condition in [(tensor, ()), *found]:
            phis = _living(self._of(source).phis)
            found += [(each, _both(more, condition)) for each, more in phis if each is not tensor]
        return [(each, condition) for each, condition in found if id(each) not in self._unreal]


UNKNOWN = 0
"""The origin of a tensor from an earlier iteration, whose code the current one has reused."""


class Origins:
    """A tensor's code is its creation time, or negative if it is older than the call."""

    def __init__(self, effects: SideEffects) -> None:
        self._effects = effects
        self._of: dict[int, tuple[Callable[[], TensorBase | None], Host]] = {}
        self._tensors: dict[int, Callable[[], TensorBase | None]] = {}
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
            origin = self._effects.created_at(tensor) or -1 - len(self._tensors)
            self._of[id(tensor)], self._tensors[origin] = (ref(tensor), origin), ref(tensor)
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
        return self._tensors[code]()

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
