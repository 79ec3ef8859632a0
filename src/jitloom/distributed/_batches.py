"""A batch that is divided among the ranks: each one's share, and the statistics of the whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from jitloom._engine.devices.job.world import WORLD
from jitloom._engine.handles.handle import H
from jitloom._engine.ir.collective import Collective
from jitloom._engine.maths import normalization
from jitloom._engine.maths.pooled_statistics import local_statistics, pooled_statistics
from jitloom.distributed._collectives import exchanged, recorded

_GATHER = Collective("all_gather", subject="batch statistics")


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


class CurrentBatch:
    """The weight of the share that the program has drawn last, while its loop is at that share."""

    def __init__(self) -> None:
        self.weight = 1.0
        self._open: dict[object, float] = {}

    @contextmanager
    def being(self, weight: float) -> Iterator[None]:
        """Loops may be nested or run side by side, so these end in any order."""
        key = object()
        self.weight = self._open[key] = weight
        try:
            yield
        finally:
            del self._open[key]
            self.weight = next(reversed(self._open.values()), 1.0)


BATCH = CurrentBatch()


def batch_norm_training(
    kind: type[H], x: H, weight: Any, bias: Any, running_mean: Any, running_variance: Any,
    eps: float, momentum: Any, *, unbiased: bool, sync: bool,
) -> tuple[H, H, H]:  # fmt: skip
    """With `sync`, the batch is the one that all ranks' `x` make together."""
    if not (sync and WORLD.is_active):
        operands = x, weight, bias, running_mean, running_variance, eps, momentum
        return recorded(kind, normalization.batch_norm_training, *operands, unbiased=unbiased)  # type: ignore[no-any-return]
    own = recorded(kind, local_statistics, x, running_mean, BATCH.weight)
    pooled = exchanged(kind, own, _GATHER), running_mean, running_variance, momentum
    centre, spread, mean, variance = recorded(kind, pooled_statistics, *pooled, unbiased=unbiased)
    y = recorded(kind, normalization.batch_norm_inference, x, weight, bias, centre, spread, eps)
    return y, mean, variance
