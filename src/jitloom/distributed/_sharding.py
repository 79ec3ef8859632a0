"""Sharding batches over the ranks, and finding the weight of the shard that a loss comes from.

A program may draw batches long before it trains on them, so a shard is found through the tensors
that a result is computed from. Where those are lost, it is the one that the open loop is at. If it
could also be an earlier one of another weight, that is an error: a copy may have any shape.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError
from jitloom._engine.layers.trees import tree_leaves
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import ancestry


class Shard(NamedTuple):
    samples: list[Any]
    weight: float
    """Makes the mean over the ranks of their weighted means the mean over the whole batch."""


def shard_of(batch: Sequence[Any]) -> Shard:
    """This rank's run of `batch`. If there is too little, a sample of padding with weight 0."""
    if not (WORLD.is_active and batch):
        return Shard(list(batch), 1.0)
    least, extra = divmod(len(batch), WORLD.size)
    start, count = WORLD.rank * least + min(WORLD.rank, extra), least + (WORLD.rank < extra)
    samples = batch[start : start + count] if count else batch[:1]
    return Shard(list(samples), count * WORLD.size / len(batch))


@dataclass(eq=False)
class _Epoch:
    dataset: int
    weights: set[float] = field(default_factory=set)
    """Those of the shards so far."""
    weight: float = 1.0
    """That of the latest shard."""
    backlog: int = 0
    """The batches drawn since the last backward pass."""
    is_ahead: bool = False
    """Whether batches may be prefetched: more than one was once drawn for a backward pass."""


@dataclass(eq=False)
class _Drawn:
    epoch: _Epoch
    weight: float


class BatchTracker:
    def __init__(self) -> None:
        self._given: tuple[float, ...] | None = None
        """The weights in the arguments of the converted function that is running."""
        self._is_stated = False
        """Whether the program itself has given them instead."""
        self._by_array: dict[int, _Drawn] = {}
        self._open: dict[_Epoch, None] = {}
        """The epochs of the open loops. The one that has drawn last is at the end."""
        self._past: set[float] = set()
        """The weights in the epochs that have ended, whose batches the program may have copied."""
        self._is_even = True

    def track(
        self, dataset: object, shards: Sequence[Shard], batches: Iterable[Any]
    ) -> Iterator[Any]:
        """`batches`, which were loaded for `shards`."""
        if not WORLD.is_active:
            yield from batches
            return
        epoch = _Epoch(id(dataset))
        self._is_even &= all(shard.weight == 1 for shard in shards)
        try:
            for shard, batch in zip(shards, batches, strict=True):
                self._open[epoch] = self._open.pop(epoch, None)
                epoch.weight, epoch.backlog = shard.weight, epoch.backlog + 1
                self._mark(batch, _Drawn(epoch, shard.weight))
                yield batch
        finally:
            self._open.pop(epoch, None)
            self._past |= epoch.weights

    def _mark(self, batch: Any, drawn: _Drawn) -> None:
        drawn.epoch.weights.add(drawn.weight)
        for array in _arrays(batch):
            self._by_array[id(array)] = drawn
            finalize(array, self._by_array.pop, id(array), None).atexit = False

    def of_arguments(self, arguments: Any) -> AbstractContextManager[None]:
        """Around a converted function, whose replay has guards but no graph to search."""
        if self._is_stated:
            return nullcontext()
        return self._giving(self._possible(_arrays(arguments), [], trains=True), is_stated=False)

    def stating(self, weight: float) -> AbstractContextManager[None]:
        return self._giving((weight,), is_stated=True)

    @contextmanager
    def _giving(self, weights: tuple[float, ...], *, is_stated: bool) -> Iterator[None]:
        outer = self._given, self._is_stated
        self._given, self._is_stated = weights, is_stated
        try:
            yield
        finally:
            self._given, self._is_stated = outer

    def weight(
        self, result: TensorBase | None = None, trained: Sequence[TensorBase] | None = None
    ) -> float:
        """That of the shard that `result` is computed from, or else of the current one.

        A backward pass gives the parameters that are `trained`.
        """
        return _only(self._weights(result, trained))

    def counts(self, result: TensorBase) -> float:
        """1, or 0 if `result` is computed from padding."""
        return _only([float(weight > 0) for weight in self._weights(result, None)])

    def _weights(
        self, result: TensorBase | None, trained: Sequence[TensorBase] | None
    ) -> tuple[float, ...]:
        if self._given is not None:
            return self._given
        if self._is_even or result is None:
            return (self._current(),)
        taped = (x for node in ancestry([result._grad_fn]) for x in node.inputs or ())
        operands = [result._stored, *(x for x in taped if isinstance(x, Value))]
        parameters = {x._stored for x in trained or ()}
        operands = [x for x in operands if x not in parameters]
        return self._possible(operands, _behind(operands, parameters), trains=trained is not None)

    def _possible(
        self, operands: Sequence[Any], behind: Sequence[Value], *, trains: bool
    ) -> tuple[float, ...]:
        """The weights that a result of these arrays may have."""
        epochs = list(self._open)
        for epoch in epochs if trains else ():
            epoch.is_ahead, epoch.backlog = epoch.is_ahead or epoch.backlog > 1, 0
        found = [*filter(None, map(self._by_array.get, map(id, operands)))]
        # Running statistics lead on to older batches, so only a data set's nearest counts.
        for drawn in filter(None, map(self._by_array.get, map(id, behind))):
            if all(drawn.epoch.dataset != each.epoch.dataset for each in found):
                found.append(drawn)
        if found:
            return tuple(sorted({each.weight for each in found}))
        if not epochs:
            earlier = self._past if WORLD.is_active else set()
        else:
            earlier = epochs[-1].weights if epochs[-1].is_ahead else set()
        return tuple(sorted({self._current(), *earlier}))

    def _current(self) -> float:
        return next(reversed(self._open)).weight if self._open else 1.0


BATCHES = BatchTracker()


def _arrays(batch: Any) -> list[Any]:
    leaves = [x._stored if isinstance(x, TensorBase) else x for x in tree_leaves(batch)]
    return [x for x in leaves if isinstance(x, Value | np.ndarray)]


def _behind(values: Sequence[Value], skipped: set[Value]) -> list[Value]:
    """What the pending ones among `values` are computed from, nearest first."""
    found, seen = list(values), {*values, *skipped}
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
            f"{WORLD.rank} has different shards.",
            hint="Train on one batch at a time, and on the Vars that the data set gave. Or state "
            "the weight with jt.mpi.batch_weight_scope, which is 1 for data of your own.",
        )
    return weights[0]
