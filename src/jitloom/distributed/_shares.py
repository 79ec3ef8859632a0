"""A batch that is divided among the ranks: each one's share, and which share a loss comes from.

A program may draw batches long before it trains on them, so a share is found through the arrays
that a result is computed from. The batch that a loop is at stands in where those are lost.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.records import ancestry


class Share(NamedTuple):
    samples: list[Any]
    weight: float
    """Makes the mean over the ranks of their weighted means the mean over the whole batch."""


def share_of(batch: Sequence[Any]) -> Share:
    """This rank's run of `batch`. If there is too little, a stand-in that counts for nothing."""
    if not (WORLD.is_active and batch):
        return Share(list(batch), 1.0)
    least, extra = divmod(len(batch), WORLD.size)
    start, count = WORLD.rank * least + min(WORLD.rank, extra), least + (WORLD.rank < extra)
    samples = batch[start : start + count] if count else batch[:1]
    return Share(list(samples), count * WORLD.size / len(batch))


@dataclass(eq=False)
class _Pass:
    dataset: int
    kinds: set[tuple[int, float]]
    """The length and the weight of each share."""
    is_ahead: bool | None = None
    """Whether earlier batches were still held at its first backward pass, if it has had one."""


@dataclass(eq=False)
class _Drawn:
    within: _Pass
    weight: float


class Batches:
    def __init__(self) -> None:
        self._given: tuple[float, ...] | None = None
        """The weights in the arguments of the converted function that is running."""
        self._by_array: dict[int, _Drawn] = {}
        self._at_hand: dict[_Pass, _Drawn] = {}
        """For each open loop, the one that has drawn last at the end."""
        self._untrained: set[tuple[int, float]] = set()
        """The kinds of the passes that have ended with their batches held, and none trained on."""
        self._is_even = True

    def followed(
        self, dataset: object, shares: Sequence[Share], batches: Iterable[Any]
    ) -> Iterator[Any]:
        """`batches`, which were loaded for `shares`."""
        if not WORLD.is_active:
            yield from batches
            return
        this = _Pass(id(dataset), {(len(share.samples), share.weight) for share in shares})
        self._is_even &= all(share.weight == 1 for share in shares)
        try:
            for share, batch in zip(shares, batches, strict=True):
                self._at_hand.pop(this, None)
                self._at_hand[this] = self._marked(batch, _Drawn(this, share.weight))
                yield batch
        finally:
            self._at_hand.pop(this, None)
            if this.is_ahead is None and len(self._held(this)) >= min(len(shares), 2):
                self._untrained |= this.kinds

    def _marked(self, batch: Any, drawn: _Drawn) -> _Drawn:
        for array in _arrays(batch):
            self._by_array[id(array)] = drawn
            finalize(array, self._by_array.pop, id(array), None).atexit = False
        return drawn

    def _held(self, within: _Pass) -> set[_Drawn]:
        return {each for each in [*self._by_array.values()] if each.within is within}

    @contextmanager
    def of_arguments(self, arguments: Any) -> Iterator[None]:
        """Around a converted function, whose replay has guards but no graph to search."""
        outer, self._given = self._given, self._possible([*_arrays(arguments)], trains=True)
        try:
            yield
        finally:
            self._given = outer

    def weight(self, result: TensorBase | None = None, *, trains: bool = False) -> float:
        """That of the share which `result` is computed from, or else of the one at hand."""
        return _only(self._weights(result, trains))

    def counts(self, result: TensorBase) -> float:
        """1, or 0 if `result` is computed from a stand-in."""
        return _only([float(weight > 0) for weight in self._weights(result, False)])

    def _weights(self, result: TensorBase | None, trains: bool) -> tuple[float, ...]:
        if self._given is not None:
            return self._given
        if self._is_even or result is None:
            return self._possible([], trains=False)
        taped = (x for record in ancestry([result._grad_fn]) for x in record.inputs or ())
        operands = [result._stored, *(x for x in taped if isinstance(x, Value))]
        return self._possible(operands, _behind(operands), trains=trains)

    def _possible(
        self, operands: Sequence[Any], behind: Sequence[Value] = (), *, trains: bool
    ) -> tuple[float, ...]:
        """The weights that a result of these arrays may have."""
        current = next(reversed([*self._at_hand.values()]), None)
        if trains and current and current.within.is_ahead is None:
            current.within.is_ahead = bool(self._held(current.within) - {current})
        found = [*filter(None, map(self._by_array.get, map(id, operands)))]
        # Running statistics lead on to older batches, so only a data set's nearest counts.
        for drawn in filter(None, map(self._by_array.get, map(id, behind))):
            if all(drawn.within.dataset != each.within.dataset for each in found):
                found.append(drawn)
        weights = {each.weight for each in found}
        if not weights:
            arrays = [x.type if isinstance(x, Value) else x for x in (*operands, *behind)]
            lengths = {length for x in arrays for length in x.shape[:1]}
            if current is None:
                weights, ahead = {1.0}, self._untrained
            else:
                weights = {current.weight}
                ahead = current.within.kinds if current.within.is_ahead else set()
            weights |= {weight for length, weight in ahead if length in lengths}
        return tuple(sorted(weights))


BATCHES = Batches()


def _arrays(batch: Any) -> Iterator[Any]:
    if isinstance(batch, TensorBase):
        yield batch._stored
    elif isinstance(batch, np.ndarray):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _arrays(each)


def _behind(values: Sequence[Value]) -> list[Value]:
    """What the pending ones among `values` are computed from, nearest first."""
    found, seen = list(values), set(values)
    for value in found:
        for arg in value.args:
            if arg not in seen:
                seen.add(arg)
                found.append(arg)
    return found[len(values) :]


def _only(weights: Sequence[float]) -> float:
    if min(weights) != max(weights):
        raise DistributedError(
            "No one weight fits this result: it may come from batches of which rank "
            f"{WORLD.rank} has different shares.",
            hint="Train on one batch at a time, and on the Vars that the data set gave. Or give it "
            "drop_last=True and a batch_size that the number of ranks divides.",
        )
    return weights[0]
