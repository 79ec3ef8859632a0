"""Batch norm over a batch that is divided among the ranks."""

from __future__ import annotations

from typing import Any

from jitloom._engine.backends.world import WORLD
from jitloom._engine.ir.collective import Collective
from jitloom._engine.ops import normalization
from jitloom._engine.ops.normalization import local_batch_norm_stats, sync_batch_norm_stats
from jitloom._engine.tensor.handle import TensorT
from jitloom.distributed._collectives import exchanged, recorded
from jitloom.distributed._shares import BATCHES

_GATHER = Collective("all_gather", subject="batch statistics")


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
) -> tuple[TensorT, TensorT, TensorT]:
    """With `sync`, the batch is the one that all ranks' `x` make together."""
    if not (sync and WORLD.is_active):
        operands = x, weight, bias, running_mean, running_variance, eps, momentum
        return recorded(kind, normalization.batch_norm_training, *operands, unbiased=unbiased)  # type: ignore[no-any-return]
    own = recorded(kind, local_batch_norm_stats, x, running_mean, BATCHES.counts(x))
    pooled = exchanged(kind, own, _GATHER), running_mean, running_variance, momentum
    centre, spread, mean, variance = recorded(
        kind, sync_batch_norm_stats, *pooled, unbiased=unbiased
    )
    y = recorded(kind, normalization.batch_norm_inference, x, weight, bias, centre, spread, eps)
    return y, mean, variance
