"""Batch, layer, instance, group, RMS and local response normalisation, and SyncBatchNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import SQRT, where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reduce, reindex, reshape
from jitloom._engine.ops.checks import check_channels, check_parameter
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.reductions import count_of, keepdims_shape, mean, variance
from jitloom._engine.ops.shapes import along, crop_or_pad, sum_to
from jitloom._engine.ops.traits import NO, OTHER, SAME, saves


def moving_average(running: Node, batch: Node, momentum: Node) -> Node:
    return (running + (batch - running) * momentum).cast(running.dtype)


@composite
def instance_norm_running_stats(
    x: Node, running_mean: Node, running_variance: Node, momentum: Node
) -> tuple[Node, Node]:
    """Both updated with the mean over the samples. Each sample's variance is the unbiased one."""
    check_channels("instance_norm", x, running_mean.size)
    working, space = as_float(x), tuple(range(2, x.ndim))
    means = mean(working, axes=space, keepdims=False)
    variances = variance(working, axes=space, keepdims=False, correction=1)
    return (
        moving_average(running_mean, mean(means, axes=(0,), keepdims=False), momentum),
        moving_average(running_variance, mean(variances, axes=(0,), keepdims=False), momentum),
    )


def _is_constant_along(weight: Node, x: Node, axes: tuple[int, ...]) -> bool:
    """Whether `weight` is the same all along `axes`, as it is in a batch norm."""
    padded = (1,) * (x.ndim - weight.ndim) + weight.shape
    return all(padded[axis] == 1 for axis in axes)


def _affine(centred: Node, scale: Node, weight: Node | None, bias: Node | None, fold: bool) -> Node:
    if weight is None:
        y = centred * scale
    else:
        y = centred * (scale * weight) if fold else centred * scale * weight
    return y if bias is None else y + bias


def _moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The mean and the biased variance.

    A row stays in cache for a second pass, but a batch does not, so that is summed once, in
    float64, and about one of its own elements, so that a large mean cancels nothing.
    """
    if 0 not in axes or x.dtype is FLOAT64:
        mu = mean(x, axes=axes, keepdims=True)
        return mu, variance(x, axes=axes, keepdims=True, correction=0)
    first = crop_or_pad(detach(x), *keepdims_shape(x, axes))
    origin, everywhere = (  # broadcast first, or the origin would be a kernel of its own
        where(abs(each) < math.inf, each, 0).cast(FLOAT64)
        for each in (first, broadcast_to(first, x.shape))
    )
    shifted = x.cast(FLOAT64) - everywhere
    offset, square = (mean(each, axes=axes, keepdims=True) for each in (shifted, shifted * shifted))
    return (origin + offset).cast(x.dtype), (square - offset * offset).cast(x.dtype)


@composite
def standardize(
    x: Node, weight: Node | None, bias: Node | None, eps: Node, *, axes: tuple[int, ...]
) -> tuple[Node, Node, Node]:
    """(x - mean) / sqrt(variance + eps) * weight + bias, then the mean and the biased variance."""
    working = as_float(x)
    mu, var = _moments(working, axes)
    fold = weight is not None and _is_constant_along(weight, x, axes)
    return (like(_affine(working - mu, 1 / SQRT(var + eps), weight, bias, fold), x), mu, var)


@standardize.gradient
def _(
    grad: Node,
    out: Node,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: Node,
    mu: Node,
    var: Node,
    *,
    axes: tuple[int, ...],
) -> list[Node | None]:
    grad, centred, scale = as_float(grad), as_float(x) - mu, 1 / SQRT(var + eps)
    # A weight that is uniform along the axes moves outside the sums, and shares them.
    inside = weight is not None and not _is_constant_along(weight, x, axes)
    weighted = grad * weight if inside and weight is not None else grad
    total = reduce("add", weighted, axes, keepdims=True)
    moment = reduce("add", weighted * centred, axes, keepdims=True)
    count = count_of(x, axes)
    factor = scale if inside or weight is None else scale * weight
    by_x = (weighted - total / count - centred * (moment * scale * scale / count)) * factor
    by_weight = grad * centred * scale if inside else moment * scale
    is_shared = bias is not None and not inside and _is_constant_along(bias, x, axes)
    return [
        by_x,
        None if weight is None else sum_to(by_weight, weight.shape),
        None if bias is None else sum_to(total if is_shared else grad, bias.shape),
    ]


def _check_unless_scalar(who: str, shape: Sequence[int], **parameters: Node | None) -> None:
    for name, parameter in parameters.items():
        if parameter is not None and parameter.ndim:
            check_parameter(who, name, parameter, shape)


def _check_trailing(who: str, x: Node, shape: Shape) -> None:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{who} expects a shape that ends in {list(shape)}, not {list(x.shape)}.")


def _per_channel(who: str, x: Node, channels: int, **vectors: Node | None) -> list[Any]:
    check_channels(who, x, channels)
    _check_unless_scalar(who, [channels], **vectors)
    return [None if v is None else along(v, 1, x.ndim) for v in vectors.values()]


def _batch_axes(x: Node) -> tuple[tuple[int, ...], int]:
    """The axes that a batch norm reduces, and the count of elements along them."""
    axes = (0, *range(2, x.ndim))
    count = count_of(x, axes)
    if count == 0:
        raise ShapeError(f"batch_norm has no statistics for an input of shape {list(x.shape)}.")
    return axes, count


@saves(OTHER, SAME)
@composite
def batch_norm_training(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node,
    running_variance: Node,
    eps: Node,
    momentum: Node,
    *,
    unbiased: bool,
) -> tuple[Node, Node, Node]:
    """The output, and the running mean and variance updated with this batch's."""
    channels = running_mean.size
    running = {"mean": running_mean, "variance": running_variance}
    weight, bias, *_ = _per_channel("batch_norm", x, channels, weight=weight, bias=bias, **running)
    axes, count = _batch_axes(x)
    y, mu, var = standardize(x, weight, bias, eps, axes=axes)
    var = var * count / (count - 1) if unbiased else var

    return (
        y,
        moving_average(running_mean, reshape(mu, [channels]), momentum),
        moving_average(running_variance, reshape(var, [channels]), momentum),
    )


@saves(OTHER, SAME)
@composite
def batch_norm_inference(
    x: Node, weight: Node | None, bias: Node | None, mu: Node, var: Node, eps: Node
) -> Node:
    weight, bias, means, variances = _per_channel(
        "batch_norm", x, mu.size, weight=weight, bias=bias, mean=mu, variance=var
    )
    scale = 1 / SQRT(as_float(variances) + eps)
    return like(_affine(as_float(x) - means, scale, weight, bias, fold=True), x)


@saves(OTHER, SAME)
@composite(sizes=("shape",))
def layer_norm(
    x: Node, weight: Node | None, bias: Node | None, eps: Node, *, shape: tuple[int, ...]
) -> Node:
    """Standardise over the last axes, whose extents are `shape`."""
    _check_trailing("layer_norm", x, shape)
    _check_unless_scalar("layer_norm", shape, weight=weight, bias=bias)
    return standardize(x, weight, bias, eps, axes=tuple(range(x.ndim - len(shape), x.ndim)))[0]


@saves(OTHER, NO)
@composite
def instance_norm(x: Node, weight: Node | None, bias: Node | None, eps: Node) -> Node:
    """Standardise each channel of each sample."""
    if x.ndim < 3:
        raise ShapeError(f"instance_norm expects [batch, channels, *space], not {list(x.shape)}.")
    weight, bias = _per_channel("instance_norm", x, x.shape[1], weight=weight, bias=bias)
    return standardize(x, weight, bias, eps, axes=tuple(range(2, x.ndim)))[0]


@saves(OTHER, SAME)
@composite
def group_norm(x: Node, weight: Node | None, bias: Node | None, eps: Node, *, groups: int) -> Node:
    """Standardise each of `groups` runs of channels of each sample."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise ShapeError(f"group_norm cannot split axis 1 of {list(x.shape)} into {groups} groups.")
    _check_unless_scalar("group_norm", x.shape[1:2], weight=weight, bias=bias)
    split = groups, x.shape[1] // groups
    grouped = reshape(x, (x.shape[0], *split, *x.shape[2:]))
    weight, bias = (
        v if v is None or not v.ndim else along(reshape(v, split), 1, grouped.ndim)
        for v in (weight, bias)
    )
    y = standardize(grouped, weight, bias, eps, axes=tuple(range(2, grouped.ndim)))[0]
    return reshape(y, x.shape)


@composite
def fold_batch_norm(
    weight: Node,
    bias: Node | None,
    gain: Node | None,
    shift: Node | None,
    mu: Node,
    var: Node,
    eps: Node,
    *,
    axis: int,
) -> tuple[Node, Node]:
    """A layer's weight and bias, with the batch norm after it folded into the outputs on `axis`."""
    scale = 1 / SQRT(as_float(var) + eps)
    scaled = weight * along(scale if gain is None else scale * gain, axis, weight.ndim)
    folded_bias = _affine(-mu if bias is None else bias - mu, scale, gain, shift, fold=True)
    return like(scaled, weight), like(folded_bias, weight if bias is None else bias)


@composite
def local_batch_norm_stats(x: Node, like: Node, weight: Node) -> tuple[Node, Node, Node]:
    """Each channel's mean and variance, and the count behind them, or 0 if `weight` is."""
    check_channels("batch_norm", x, like.size)
    (axes, count), working = _batch_axes(x), as_float(x)
    mu = mean(working, axes=axes, keepdims=True)
    # About a fixed point, which spares the gradient a pass over x. The second term is zero, and
    # restores the higher derivatives.
    centred, drift = working - detach(mu), mu - detach(mu)
    var = mean(centred * centred, axes=axes, keepdims=True) - drift * drift
    counted = reshape((weight > 0).cast(working.dtype) * count, [1])
    return reshape(mu, [like.size]), reshape(var, [like.size]), detach(counted)


@composite
def sync_batch_norm_stats(
    gathered: Node, running_mean: Node, running_variance: Node, momentum: Node, *, unbiased: bool
) -> tuple[Node, Node, Node, Node]:
    """From every rank's `local_batch_norm_stats`: the whole batch's, and the new running ones."""
    channels = running_mean.size
    rows = reshape(gathered, [gathered.size // (2 * channels + 1), 2 * channels + 1])
    means, variances = narrow(rows, 1, 0, channels), narrow(rows, 1, channels, channels)
    counts = detach(narrow(rows, 1, 2 * channels, 1))
    count = reduce("add", counts, [0])
    shares = counts / count
    mu = reduce("add", means * shares, [0])
    delta = means - mu
    var = reduce("add", (variances + delta * delta) * shares, [0])

    tracked = var * count / (count - 1) if unbiased else var
    running_mean = moving_average(running_mean, mu, momentum)
    running_variance = moving_average(running_variance, tracked, momentum)
    return mu, var, detach(running_mean), detach(running_variance)


@saves(OTHER, SAME)
@composite(sizes=("shape",))
def rms_norm(x: Node, weight: Node | None, eps: Node, *, shape: Shape) -> Node:
    """By the root mean square over the last axes, whose extents are `shape`."""
    _check_trailing("rms_norm", x, shape)
    check_parameter("rms_norm", "weight", weight, shape)
    working = as_float(x)
    square = mean(working * working, axes=tuple(range(-len(shape), 0)), keepdims=True)
    y = working * (1 / SQRT(square + eps))
    return like(y if weight is None else y * weight, x)


@composite
def local_response_norm(x: Node, alpha: Node, beta: Node, base: Node, *, size: int) -> Node:
    """By a power of the mean square over `size` neighbouring channels."""
    if x.ndim < 3:
        raise ShapeError(f"local_response_norm needs 3 axes or more, but got {list(x.shape)}.")
    working = as_float(x)
    n, channel, *rest, tap = space = axes_over(*x.shape, size)
    neighbours = reindex(working * working, space, (n, channel + tap - size // 2, *rest))
    return like(working / (reduce("add", neighbours, [x.ndim]) * (alpha / size) + base) ** beta, x)
