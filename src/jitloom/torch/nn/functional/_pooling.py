"""Pooling. The batch axis may be absent."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import pooling
from jitloom._engine.ops.checks import PerAxis, per_axis
from jitloom._engine.ops.convolution import Sliding, sliding
from jitloom._engine.tensor.base import apply
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CPU_FP32, CUDA_FP32, FP32
from jitloom.torch._tensor.memory_formats import in_format_of, is_reordered
from jitloom.torch._tensor.recording import ints, record, record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional._common import is_batched, variant, with_rank


def _window(
    who: str, rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any = 0, dilation: Any = 1
) -> tuple[tuple[int, ...], Sliding]:
    """The kernel's extents, and how it slides."""
    if not is_batched(who, x, rank) and not x._stored.type.shape[0]:
        raise ShapeError(f"{who} needs at least one channel, but got shape {list(x.shape)}.")
    if type(kernel) is type(stride) is type(padding) is type(dilation) is int:  # spares five calls
        return (kernel,) * rank, Sliding((stride,) * rank, (padding,) * rank, (dilation,) * rank)
    extents = per_axis(who, "kernel_size", kernel, rank)
    stride = extents if stride is None or stride in ((), []) else stride
    return extents, sliding(who, rank, stride, padding, dilation)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    kernel, steps = _window("max_pool", rank, input, kernel_size, stride, padding, dilation)
    how = ("kernel", kernel), ("sliding", steps), ("op", "maximum"), ("ceil_mode", bool(ceil_mode))
    if return_indices:
        op = pooling.extreme_pool_with_positions
        return apply(Tensor, op, (input,), (("dtype", INT64), *how))
    return apply(Tensor, pooling.extreme_pool, (input,), how)[0]


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element at the position that `max_pool` gave for it."""
    kernel, steps = _window("max_unpool", rank, input, kernel_size, stride, padding)
    if output_size is None:
        shape = tuple(input.shape)
        output_size = pooling.unpooled_shape(shape, kernel, steps.stride, steps.padding)
    return record(pooling.unpool, input, indices, shape=ints("max_unpool", output_size)[-rank:])


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise RuntimeError("avg_pool cannot divide by divisor_override=0.")
    kernel, steps = _window("avg_pool", rank, input, kernel_size, stride, padding)
    return record(
        pooling.average_pool,
        input,
        ceil_mode=bool(ceil_mode),
        count_padding=bool(count_include_pad),
        divisor=divisor_override,
        truncates=True,
        kernel=kernel,
        sliding=steps,
    )


def _lp_pool(
    rank: int,
    input: Tensor,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
) -> Any:
    """The root of each window's sum of powers."""
    if norm_type == 0:
        raise ValueError("lp_pool cannot take norm_type=0.")
    if norm_type in (math.inf, -math.inf):
        sign = 1 if norm_type > 0 else -1
        return sign * _max_pool(rank, sign * input.abs(), kernel_size, stride, 0, 1, ceil_mode)
    kernel, steps = _window("lp_pool", rank, input, kernel_size, stride)
    op = pooling.power_pool
    return record(op, input, norm_type, ceil_mode=bool(ceil_mode), kernel=kernel, sliding=steps)


def _extents(who: str, rank: int, x: Tensor, size: Any) -> tuple[int | None, ...]:
    is_batched(who, x, rank)
    if type(size) is int:
        return (size,) * rank
    extents = list(size) if isinstance(size, Iterable) else [size] * rank
    if len(extents) != rank:
        raise ShapeError(f"{who} needs one output size or {rank}, but got {extents}.")
    return tuple([None if n is None else operator.index(n) for n in extents])


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    shape = _extents("adaptive_avg_pool", rank, input, output_size)
    return record(pooling.adaptive_average_pool, input, shape=shape)


def _adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    shape = _extents("adaptive_max_pool", rank, input, output_size)
    found = record_all(pooling.adaptive_max_pool, input, shape=shape, fixed=False, dtype=INT64)
    return found if return_indices else found[0]


def _window_places(samples: Tensor, extent: int, taps: int, count: int) -> Tensor:
    """[..., count, taps] positions along one axis, in Graham's (2014) pseudorandom windows."""
    steps = torch.arange(count, dtype=samples.dtype)
    ratio = samples.new_tensor(extent - taps) / max(count - 1, 1)
    starts = ((steps + samples[..., None]) * ratio).long() - (samples[..., None] * ratio).long()
    return starts.masked_fill(steps == count - 1, extent - taps)[..., None] + torch.arange(taps)


def _fractional_max_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    output_size: PerAxis | None = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Each channel's windows are placed by its own `rank` random numbers."""
    who = "fractional_max_pool"
    x = input if is_batched(who, input, rank) else input[None]
    planes, extents = x.shape[:2], x.shape[2:]
    if output_size is None:
        if output_ratio is None:
            raise ValueError(f"{who} needs an output_size or an output_ratio.")
        ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
        output_size = [int(n * ratio) for n, ratio in zip(extents, ratios, strict=True)]
    kernel = per_axis(who, "kernel_size", kernel_size, rank)
    counts = per_axis(who, "output_size", output_size, rank)
    sides = list(zip(extents, kernel, counts, strict=True))
    if any(min(taps, count) < 1 or count + taps - 1 > extent for extent, taps, count in sides):
        raise ShapeError(
            f"{who} cannot fit {list(counts)} windows of {list(kernel)} into {list(extents)}."
        )
    samples = torch.rand(*planes, rank) if _random_samples is None else _random_samples
    if samples.shape[1:] != (planes[1], rank) or len(samples) < planes[0]:
        raise ShapeError(f"{who} needs samples of {[*planes, rank]}, not {list(samples.shape)}.")
    samples = samples[: planes[0]].to(torch.promote_types(x.dtype, torch.float32))
    samples = samples.flip(-1) if rank == 2 else samples  # PyTorch's kernel takes the width first
    places = torch.zeros((*planes, 1, 1), dtype=torch.int64)  # [..., window, tap]
    for axis, side in enumerate(sides):
        along = _window_places(samples[..., axis], *side)
        places = places[..., None, :, None] * side[0] + along[..., None, :, None, :]
        places = places.flatten(4).flatten(2, 3)
    values, winners = x.flatten(2).gather(2, places.flatten(2)).view(places.shape).max(-1)
    shape = *input.shape[:-rank], *counts
    if return_indices:
        return values.reshape(shape), places.gather(-1, winners[..., None]).reshape(shape)
    return values.reshape(shape)


def _keeping_format(pool: Any, rank: int) -> Any:
    """As `with_rank`, but with a batch the results have their channels last if the input has."""

    def formatted(*args: Any, **kwargs: Any) -> Any:
        found = pool(rank, *args, **kwargs)
        input = args[0] if args else kwargs["input"]
        if input._layout is not None and is_reordered(input):
            for each in found if isinstance(found, tuple) else (found,):
                in_format_of(each, input, ranks=(rank + 2,))
        return found

    return variant(formatted, pool, f"{rank}d")


def _family(pool: Any, formatted: Sequence[int]) -> list[Any]:
    """For ranks 1 to 3. PyTorch's CPU kernels keep the input's format for only some of them."""
    return [(_keeping_format if n in formatted else with_rank)(pool, n) for n in (1, 2, 3)]


max_pool1d, max_pool2d, max_pool3d = _family(_max_pool, (2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = _family(_max_unpool, (2,))
avg_pool1d, avg_pool2d, avg_pool3d = _family(_avg_pool, (1, 2))
lp_pool1d, lp_pool2d, lp_pool3d = _family(_lp_pool, (1, 2))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _family(_adaptive_avg_pool, (1, 2))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _family(_adaptive_max_pool, (1, 2))
fractional_max_pool2d, fractional_max_pool3d = (
    CPU_FP32(with_rank(_fractional_max_pool, n)) for n in (2, 3)
)
for _pool in (avg_pool3d, max_pool3d, adaptive_avg_pool3d, adaptive_max_pool3d):
    CPU_FP32(_pool)
for _pool in (max_unpool1d, max_unpool2d, max_unpool3d):
    CPU_FP32(_pool)
lp_pool1d, lp_pool2d, lp_pool3d = CUDA_FP32(lp_pool1d), CUDA_FP32(lp_pool2d), FP32(lp_pool3d)


publish_module(globals())
