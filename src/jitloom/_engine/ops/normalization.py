"""Standardising over axes, which every normalisation layer is a case of."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import SQRT, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reduce, reindex, reshape
from jitloom._engine.ops.checks import check_channels, check_parameter
from jitloom._engine.ops.reductions import as_float, count_of, like, mean, variance
from jitloom._engine.ops.running_statistics import moved
from jitloom._engine.ops.shapes import along, sum_to


def _is_uniform(weight: Node, x: Node, axes: tuple[int, ...]) -> bool:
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
        centre = mean(x, axes=axes, keepdims=True)
        return centre, variance(x, axes=axes, keepdims=True, correction=0)
    space = axes_over(*(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    first = reindex(detach(x), space, space)
    origin, everywhere = (  # broadcast first, or the origin would be a kernel of its own
        where(abs(each) < math.inf, each, 0).cast(FLOAT64)
        for each in (first, broadcast_to(first, x.shape))
    )
    shifted = x.cast(FLOAT64) - everywhere
    offset, square = (mean(each, axes=axes, keepdims=True) for each in (shifted, shifted * shifted))
    return (origin + offset).cast(x.dtype), (square - offset * offset).cast(x.dtype)


@composite
def standardise(
    x: Node, weight: Node | None, bias: Node | None, eps: Node, *, axes: tuple[int, ...]
) -> tuple[Node, Node, Node]:
    """(x - mean) / sqrt(variance + eps) * weight + bias, then the mean and the biased variance."""
    working = as_float(x)
    centre, spread = _moments(working, axes)
    fold = weight is not None and _is_uniform(weight, x, axes)
    return (
        like(_affine(working - centre, 1 / SQRT(spread + eps), weight, bias, fold), x),
        centre,
        spread,
    )


@standardise.gradient
def _(
    grad: Node,
    out: Node,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    eps: Node,
    centre: Node,
    spread: Node,
    *,
    axes: tuple[int, ...],
) -> list[Node | None]:
    grad, centred, scale = as_float(grad), as_float(x) - centre, 1 / SQRT(spread + eps)
    # A weight that is uniform along the axes moves outside the sums, and shares them.
    inside = weight is not None and not _is_uniform(weight, x, axes)
    weighted = grad * weight if inside and weight is not None else grad
    total = reduce("add", weighted, axes, keepdims=True)
    moment = reduce("add", weighted * centred, axes, keepdims=True)
    count = count_of(x, axes)
    factor = scale if inside or weight is None else scale * weight
    by_x = (weighted - total / count - centred * (moment * scale * scale / count)) * factor
    by_weight = grad * centred * scale if inside else moment * scale
    is_shared = bias is not None and not inside and _is_uniform(bias, x, axes)
    return [
        by_x,
        None if weight is None else sum_to(by_weight, weight.shape),
        None if bias is None else sum_to(total if is_shared else grad, bias.shape),
    ]


def _check_unless_scalar(who: str, shape: Sequence[int], **parameters: Node | None) -> None:
    for name, parameter in parameters.items():
        if parameter is not None and parameter.ndim:
            check_parameter(who, name, parameter, shape)


def _per_channel(who: str, x: Node, channels: int, **vectors: Node | None) -> list[Node | None]:
    check_channels(who, x, channels)
    _check_unless_scalar(who, [channels], **vectors)
    return [None if v is None else along(v, 1, x.ndim) for v in vectors.values()]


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
    """The output, and the running mean and variance moved toward this batch's."""
    channels = running_mean.size
    weight, bias, *_ = _per_channel(
        "batch_norm",
        x,
        channels,
        weight=weight,
        bias=bias,
        mean=running_mean,
        variance=running_variance,
    )
    axes = (0, *range(2, x.ndim))
    count = count_of(x, axes)
    if count == 0:
        raise ShapeError(f"batch_norm has no statistics for an input of shape {list(x.shape)}.")
    y, centre, spread = standardise(x, weight, bias, eps, axes=axes)
    spread = spread * count / (count - 1) if unbiased else spread

    return (
        y,
        moved(running_mean, reshape(centre, [channels]), momentum),
        moved(running_variance, reshape(spread, [channels]), momentum),
    )


@composite
def batch_norm_inference(
    x: Node, weight: Node | None, bias: Node | None, centre: Node, spread: Node, eps: Node
) -> Node:
    weight, bias, means, variances = _per_channel(
        "batch_norm", x, centre.size, weight=weight, bias=bias, mean=centre, variance=spread
    )
    assert means is not None
    assert variances is not None
    scale = 1 / SQRT(as_float(variances) + eps)
    return like(_affine(as_float(x) - means, scale, weight, bias, fold=True), x)


@composite(sizes=("shape",))
def layer_norm(
    x: Node, weight: Node | None, bias: Node | None, eps: Node, *, shape: tuple[int, ...]
) -> Node:
    """Standardise over the last axes, whose extents are `shape`."""
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"layer_norm expects a shape that ends in {list(shape)}, but got {list(x.shape)}."
        )
    _check_unless_scalar("layer_norm", shape, weight=weight, bias=bias)
    return standardise(x, weight, bias, eps, axes=tuple(range(x.ndim - len(shape), x.ndim)))[0]


@composite
def instance_norm(x: Node, weight: Node | None, bias: Node | None, eps: Node) -> Node:
    """Standardise each channel of each sample."""
    if x.ndim < 3:
        raise ShapeError(f"instance_norm expects [batch, channels, *space], not {list(x.shape)}.")
    weight, bias = _per_channel("instance_norm", x, x.shape[1], weight=weight, bias=bias)
    return standardise(x, weight, bias, eps, axes=tuple(range(2, x.ndim)))[0]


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
    y = standardise(grouped, weight, bias, eps, axes=tuple(range(2, grouped.ndim)))[0]
    return reshape(y, x.shape)


@composite
def folded_batch_norm(
    weight: Node,
    bias: Node | None,
    gain: Node | None,
    shift: Node | None,
    centre: Node,
    spread: Node,
    eps: Node,
    *,
    axis: int,
) -> tuple[Node, Node]:
    """A layer's weight and bias, with the batch norm after it folded into the outputs on `axis`."""
    scale = 1 / SQRT(as_float(spread) + eps)
    scaled = weight * along(scale if gain is None else scale * gain, axis, weight.ndim)
    moved_bias = _affine(-centre if bias is None else bias - centre, scale, gain, shift, fold=True)
    return like(scaled, weight), like(moved_bias, weight if bias is None else bias)
