"""Normalising, and the distances between vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.collective import Ranks
from jitloom._engine.ops import normalization, reductions
from jitloom._engine.tensor.saved import saving
from jitloom.distributed._data_parallel import batch_norm_training
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CUDA_FP32, Policy, rounded_once
from jitloom.torch._ops.products import distances
from jitloom.torch._ops.reductions import require_floats
from jitloom.torch._tensor.memory_formats import in_format_of, laid_out_by
from jitloom.torch._tensor.recording import (
    axes_in,
    ints,
    laid_out_like,
    record,
    record_all,
    record_complex,
)
from jitloom.torch._tensor.tensor import Tensor


def _check_sample_count(who: str, x: Tensor, count: int) -> None:
    if count == 1:
        raise ShapeError(f"{who} needs several values for each channel, not {list(x.shape)}.")


def _check_paired(who: str, running_mean: Tensor | None, running_var: Tensor | None) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{who} needs both of running_mean and running_var, or neither.")


def _update_running(mean: Tensor, variance: Tensor, averages: Sequence[Tensor]) -> None:
    """No earlier step's gradient reads the running statistics, so autograd is not told."""
    mean.data._write(averages[0].detach())
    variance.data._write(averages[1].detach())


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
    *,
    _ranks: Ranks | None = None,
) -> Tensor:
    """In `training`, uses the batch's statistics and moves any running ones toward them."""
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm needs a positive eps, or 0 outside training, but got {eps}.")
    operands = input, weight, bias, running_mean, running_var, eps
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm needs running_mean and running_var outside training.")
        if input._stored.type.shape == (0,):
            return input.clone()
        return in_format_of(record(normalization.batch_norm_inference, *operands), input)
    _check_paired("batch_norm", running_mean, running_var)
    shape = input._stored.type.shape
    if _ranks is None:
        _check_sample_count("batch_norm", input, math.prod(shape[:1] + shape[2:]))
        if 0 in shape:
            return input.clone()
    if running_mean is None or running_var is None:
        unused = input.new_zeros(shape[1:2])
        operands = input, weight, bias, unused, unused, eps
    y, *averages = batch_norm_training(
        Tensor, *operands, momentum, unbiased=True, sync=_ranks is not None, ranks=_ranks or ()
    )
    if running_mean is not None and running_var is not None:
        _update_running(running_mean, running_var, averages)
    return in_format_of(y, input)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    _check_paired("instance_norm", running_mean, running_var)
    _check_sample_count("instance_norm", input, math.prod(input.shape[2:]))
    y = record(normalization.instance_norm, input, weight, bias, eps)
    if running_mean is not None and running_var is not None:
        operands = input.detach(), running_mean, running_var, momentum
        averages = record_all(normalization.instance_norm_running_stats, *operands)
        _update_running(running_mean, running_var, averages)
    return y


@CUDA_FP32
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = ints("layer_norm", normalized_shape)
    return record(normalization.layer_norm, input, weight, bias, eps, shape=shape)


@CUDA_FP32
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`eps` is by default the precision that the mean is taken in."""
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    shape = ints("rms_norm", normalized_shape)
    if input._parts is None:
        return record(normalization.rms_norm, input, weight, eps, shape=shape)
    rms_norm(input.real, shape, None if weight is None else weight.real)  # for its checks
    # As in PyTorch, by the squares themselves and not by their absolute values.
    y = input * (input.square().mean(range(-len(shape), 0), keepdim=True) + eps).rsqrt()
    return y if weight is None else y * weight


@CUDA_FP32
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = operator.index(num_groups)
    y = record(normalization.group_norm, input, weight, bias, eps, groups=groups)
    return in_format_of(y, input)


@Policy(lambda input, *args, **more: "float32" if input.ndim > 3 else "off", "float32")
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    y = record(normalization.local_response_norm, input, alpha, beta, k, size=operator.index(size))
    return laid_out_by(y, input) if input.numel() else input


@CUDA_FP32
def normalize(
    input: Tensor, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """Divide by the `p`-norm over `dim`, which counts as no less than `eps`."""
    x = input if input.is_complex() else require_floats("normalize", input)
    order, power = reductions.norm_order(2 if p in ("fro", None) else p)
    axes = axes_in("normalize", x, dim)
    unit = record_complex(reductions.unit_vectors, x, power, eps, order=order, axes=axes)
    unit = laid_out_like(unit, x)
    return unit if out is None else out.copy_(unit)


@CUDA_FP32
@rounded_once
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = torch.broadcast_tensors(x1, x2)
    return (normalize(a, 2, dim, eps) * normalize(b, 2, dim, eps)).sum(dim)


@rounded_once
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@CUDA_FP32
def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance between each row and each later one."""
    if input.ndim != 2:
        raise ShapeError(f"pdist takes a matrix, but the input has shape {list(input.shape)}.")
    first, second = torch.triu_indices(len(input), len(input), 1)
    result = distances(input[first], input[second], p)
    return saving("pdist", result, input, result)


publish_module(globals())
