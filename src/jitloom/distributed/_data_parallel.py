"""Data parallelism: bucketed gradient all-reduce during the backward pass, and SyncBatchNorm."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from jitloom._engine.backends.world import WORLD
from jitloom._engine.ir.collective import Collective, Ranks
from jitloom._engine.ops import normalization
from jitloom._engine.ops.creation import ones_like, zeros_like
from jitloom._engine.ops.elementwise import BINARY
from jitloom._engine.ops.normalization import local_batch_norm_stats, sync_batch_norm_stats
from jitloom._engine.purity import impure
from jitloom._engine.tensor.backward import gradients
from jitloom._engine.tensor.base import TensorT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked
from jitloom.distributed._collectives import BUCKET_BYTES, buckets, exchange, recorded, unpack
from jitloom.distributed._sharding import BATCHES


class GradientReducer(Generic[TensorT]):
    """Follows one backward pass. A parameter that it does not reach contributes zeros.

    The buckets depend on the parameters alone, so they are the same on every rank.
    """

    def __init__(
        self,
        kind: type[TensorT],
        parameters: Sequence[TensorT],
        earlier: Mapping[GradNode, TensorT] | None = None,
        bucket_bytes: int = BUCKET_BYTES,
        ranks: Ranks = (),
    ) -> None:
        """`earlier` gradients are this rank's own, and are averaged with the new ones."""
        self._kind, self._size = kind, WORLD.place_in(ranks).size
        self._sum = Collective("all_reduce", subject="gradients", can_wait=True, ranks=ranks)
        self._earlier = earlier or {}
        self._buckets = buckets(reversed(parameters), bucket_bytes)
        self._complete_at: list[float] = []
        """For each bucket, the serial of the last autograd node that adds to it."""
        self._sent: list[tuple[TensorT, list[TensorT]]] = []

    def begin(self, path: Sequence[GradNode]) -> None:
        last = {parent: each.serial for each in reversed(path) for parent in each.parents}
        self._complete_at = [
            # A hook may replace a gradient, and runs only when the pass is over.
            min(-1 if x._grad_fn.hook else last.get(x._grad_fn, math.inf) for x in bucket)
            for bucket in self._buckets
        ]

    def crossed(self, node: GradNode, grads: Mapping[GradNode, Tracked]) -> None:
        for serial in self._complete_at[len(self._sent) :]:
            if serial < node.serial:
                break
            self._send(grads)

    def finish(self, grads: Mapping[GradNode, Tracked]) -> dict[GradNode, Tracked]:
        """The mean gradient for each parameter's autograd node."""
        while len(self._sent) < len(self._buckets):
            self._send(grads)
        return {
            x._grad_fn: (mean._stored, STOPPED)
            for bucket, (flat, own) in zip(self._buckets, self._sent, strict=True)
            for x, mean in zip(bucket, unpack(self._kind, flat, own, self._size), strict=True)
        }

    def _send(self, grads: Mapping[GradNode, Tracked]) -> None:
        own = [self._own(x, grads.get(x._grad_fn)) for x in self._buckets[len(self._sent)]]
        self._sent.append((exchange(self._kind, own, self._sum), own))

    def _own(self, parameter: TensorT, found: Tracked | None) -> TensorT:
        kind, earlier = self._kind, self._earlier.get(parameter._grad_fn)
        if found is None:
            total = recorded(kind, zeros_like, parameter) if earlier is None else earlier
        else:
            total = kind._of(found[0], STOPPED)
            total = total if earlier is None else recorded(kind, BINARY["add"], earlier, total)
        return kind._of(total._storage.value, STOPPED)


def mean_gradients(
    kind: type[TensorT],
    loss: TensorT,
    parameters: Sequence[TensorT],
    others: Sequence[TensorT],
    *,
    retain: bool,
) -> list[Tracked | None]:
    """Those of `parameters`, for the ranks' losses weighted by their shards of the batch.

    The pass also goes as far as `others`.
    """
    targets = [*parameters, *others]
    if not WORLD.is_active:
        return gradients(loss, targets, differentiable=False, retain=retain)
    average = GradientReducer(kind, [each for each in parameters if not each._grad_fn.stopped])
    weight = BATCHES.weight(loss, parameters)
    seed = recorded(kind, BINARY["mul"], recorded(kind, ones_like, loss), weight)
    own = gradients(loss, targets, seed, differentiable=False, retain=retain, follower=average)
    means = average.finish({x._grad_fn: g for x, g in zip(targets, own, strict=True) if g})
    return [means.get(each._grad_fn) for each in parameters]


@impure
def batch_norm_training(
    kind: type[TensorT],
    x: TensorT,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    eps: float,
    momentum: Any,
    *,
    unbiased: bool,
    sync: bool,
    ranks: Ranks = (),
) -> tuple[TensorT, TensorT, TensorT]:
    """With `sync`, the batch is the one that the `x` of all `ranks` make together."""
    if not (sync and WORLD.is_active):
        operands = x, weight, bias, running_mean, running_variance, eps, momentum
        return recorded(kind, normalization.batch_norm_training, *operands, unbiased=unbiased)  # type: ignore[no-any-return]
    own = recorded(kind, local_batch_norm_stats, x, running_mean, BATCHES.counts(x))
    gather = Collective("all_gather", subject="batch statistics", ranks=ranks)
    gathered = exchange(kind, own, gather), running_mean, running_variance, momentum
    mean, variance, *running = recorded(kind, sync_batch_norm_stats, *gathered, unbiased=unbiased)
    y = recorded(kind, normalization.batch_norm_inference, x, weight, bias, mean, variance, eps)
    return y, *running
