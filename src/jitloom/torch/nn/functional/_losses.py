"""Loss functions. `size_average` and `reduce` are the old way to spell `reduction`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from jitloom import torch
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.capture import warn
from jitloom._engine.ops import loss as losses
from jitloom._engine.tensor import host_ops
from jitloom._engine.tensor.saved import saving
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CUDA_FP32, FP32, rounded_once
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional._common import Legacy, resolve_reduction
from jitloom.torch.nn.functional._normalization import pairwise_distance

Weight: TypeAlias = Tensor | None


def _check_same_shape(who: str, input: Tensor, target: Tensor, *, warns: bool = False) -> None:
    shapes = input._stored.type.shape, target._stored.type.shape
    if shapes[0] != shapes[1]:
        message = (
            f"{who} got an input of shape {list(shapes[0])} and a target of {list(shapes[1])}."
        )
        if not warns:
            raise ShapeError(message)
        warn(f"{message} They are broadcast, which is rarely meant.", stacklevel=4)


def _check_same_rank(who: str, *tensors: Tensor) -> None:
    """Otherwise a column would silently broadcast against a vector."""
    if len({x.ndim for x in tensors}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        raise ShapeError(f"{who} needs tensors with as many axes, but got shapes {shapes}.")


def _check_no_larger(who: str, input: Tensor, **others: Weight) -> None:
    for name, x in others.items():
        if x is not None and torch.broadcast_shapes(x.shape, input.shape) != input.shape:
            raise ShapeError(
                f"{who} cannot broadcast a {name} of shape {list(x.shape)} to the input's, "
                f"{list(input.shape)}."
            )


def _pointwise_loss(op: Any, *operands: Any, first: Any = None, **attributes: Any) -> Tensor:
    """`first` is the operand that PyTorch's formula starts with, so that its strides win."""
    loss = record(op, *operands, **attributes)
    return laid_out_by(loss, first, *operands) if attributes["reduction"] == "none" else loss


def _class_loss(op: Any, scores: Tensor, target: Tensor, *operands: Any, reduction: str) -> Tensor:
    """Record a loss of [batch, classes, ...], or of [classes] alone."""
    if scores.ndim != 1:
        return record(op, scores, target, *operands, reduction=reduction)
    targets = target[None] if target.is_floating_point() else target.reshape(1)
    loss: Tensor = record(op, scores[None], targets, *operands, reduction=reduction).reshape(())
    return loss


def _check_labels(who: str, scores: Tensor, labels: Tensor) -> None:
    shape, given = scores._stored.type.shape, labels._stored.type
    if given.shape not in ([shape[:1] + shape[2:]] if len(shape) > 1 else [(), (1,)]):
        raise ShapeError(
            f"{who} needs scores of shape [batch, classes, ...] and labels of [batch, ...], "
            f"but got shapes {list(shape)} and {list(given.shape)}."
        )
    if not given.dtype.is_integer:
        raise DTypeError(f"{who} takes integer labels, not {given.dtype}.", hint="Call .long().")


@FP32
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """`input` holds log-probabilities, with the classes on axis 1."""
    _check_labels("nll_loss", input, target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    return _class_loss(losses.nll_loss, input, target, weight, ignore_index, reduction=reduction)


@FP32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`target` holds a label for each sample, or a probability for each class."""
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be from 0 to 1, but is {label_smoothing}.")
    reduction = resolve_reduction(size_average, reduce, reduction)
    smoothing = float(label_smoothing)
    if input._stored.type.shape == target._stored.type.shape:
        if not target.is_floating_point() or ignore_index >= 0:
            raise DTypeError(
                "cross_entropy takes a target of the scores' shape as probabilities, which are "
                f"floats and have no ignore_index, but got {target.dtype} and {ignore_index}."
            )
        op = losses.soft_cross_entropy
        return _class_loss(op, input, target, weight, smoothing, reduction=reduction)
    _check_labels("cross_entropy", input, target)
    operands = input, target, weight, ignore_index
    if smoothing:
        return _class_loss(losses.smoothed_cross_entropy, *operands, smoothing, reduction=reduction)
    return _class_loss(losses.cross_entropy, *operands, reduction=reduction)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Weight = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy` of a `linear` whose weight is [classes, ..., features].

    The scores are stored whole: `options` tunes PyTorch's chunked kernel, and there is none here.
    """
    classes = linear_weight.shape[:-1]
    is_wrong_bias = linear_bias is not None and linear_bias.shape != classes
    if not classes or input.ndim not in ((1, 2) if len(classes) == 1 else (2,)) or is_wrong_bias:
        raise ShapeError(
            "linear_cross_entropy needs an input of [batch, features], a weight of [classes, ..., "
            f"features] and any bias of [classes, ...], but the first two are {list(input.shape)} "
            f"and {list(linear_weight.shape)}."
        )
    bias = None if linear_bias is None else linear_bias.flatten()
    scores = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias).unflatten(
        -1, classes
    )
    if ignore_index is not None and target.shape == scores.shape:
        raise DTypeError("linear_cross_entropy takes no ignore_index with probabilities.")
    ignored = -100 if ignore_index is None else ignore_index
    operands = scores, target, weight, None, ignored, None, reduction, label_smoothing
    return torch.nn.functional.cross_entropy(*operands)


@FP32
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Weight = None,
) -> Tensor:
    _check_same_shape("mse_loss", input, target, warns=True)
    reduction = resolve_reduction(size_average, reduce, reduction)
    loss = _pointwise_loss(losses.mse_loss, input, target, weight, reduction=reduction)
    return loss if weight is None else saving("mse_loss", loss, weight)


@FP32
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Weight = None,
) -> Tensor:
    _check_same_shape("l1_loss", input, target, warns=True)
    reduction = resolve_reduction(size_average, reduce, reduction)
    if input._parts is not None or target._parts is not None:
        input = abs(input - target)
        target = torch.zeros_like(input)
    is_integer = not (input.is_floating_point() or target.is_floating_point())
    if is_integer and weight is None and reduction in ("none", "sum"):
        gaps: Tensor = abs(input - target)
        return gaps.sum() if reduction == "sum" else gaps
    return _pointwise_loss(losses.l1_loss, input, target, weight, reduction=reduction)


@FP32
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Quadratic within `beta` of the target, and of slope 1 beyond."""
    _check_same_shape("smooth_l1_loss", input, target, warns=True)
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss got beta={beta}, which cannot be negative.")
    reduction = resolve_reduction(size_average, reduce, reduction)
    return _pointwise_loss(losses.smooth_l1_loss, input, target, float(beta), reduction=reduction)


@FP32
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Weight = None,
) -> Tensor:
    """Quadratic within `delta` of the target, and of slope `delta` beyond."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss needs a positive delta, but got {delta}.")
    _check_same_shape("huber_loss", input, target, warns=True)
    if weight is not None and weight.shape != input.shape:
        raise ShapeError(
            f"huber_loss needs a weight of {list(input.shape)}, not {list(weight.shape)}."
        )
    return _pointwise_loss(
        losses.huber_loss, input, target, weight, float(delta), reduction=reduction
    )


@FP32
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    _check_same_shape("binary_cross_entropy", input, target)
    _check_no_larger("binary_cross_entropy", input, weight=weight)
    reduction = resolve_reduction(size_average, reduce, reduction)
    op = losses.saturating_binary_cross_entropy
    return _pointwise_loss(op, input, target, weight, reduction=reduction)


@FP32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    pos_weight: Weight = None,
) -> Tensor:
    _check_same_shape("binary_cross_entropy_with_logits", input, target)
    _check_no_larger(
        "binary_cross_entropy_with_logits", input, weight=weight, pos_weight=pos_weight
    )
    reduction = resolve_reduction(size_average, reduce, reduction)
    op = losses.binary_cross_entropy_with_logits
    return _pointwise_loss(op, input, target, weight, pos_weight, reduction=reduction, first=target)


@FP32
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`input` holds log-probabilities. "batchmean" gives the divergence of a mean sample."""
    reduction = resolve_reduction(size_average, reduce, reduction)
    op = losses.kl_div
    settings = {"log_target": bool(log_target), "reduction": reduction}
    loss = _pointwise_loss(op, input, target, first=target, **settings)
    return saving("kl_div", loss) if log_target else loss


@FP32
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Legacy = None,
    eps: float = 1e-8,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = resolve_reduction(size_average, reduce, reduction)
    operands = input, target, None if log_input else eps
    loss = _pointwise_loss(losses.poisson_nll_loss, *operands, full=bool(full), reduction=reduction)
    saves_input = log_input and target.requires_grad
    return saving("poisson_nll_loss", loss, input, target) if saves_input else loss


@CUDA_FP32
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`var` has the shape of `input`, perhaps without its last axis, or is one number."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var[..., None] if var.shape == input.shape[:-1] else var
    _check_same_rank("gaussian_nll_loss", input, var)
    _check_no_larger("gaussian_nll_loss", input, var=var)
    if (var < 0).any():
        raise ValueError("gaussian_nll_loss got a negative variance.")
    operands = input, target, var, eps
    return _pointwise_loss(
        losses.gaussian_nll_loss, *operands, full=bool(full), reduction=reduction, first=var
    )


@FP32
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = resolve_reduction(size_average, reduce, reduction)
    return _pointwise_loss(
        losses.hinge_embedding_loss, input, target, margin, reduction=reduction, first=target
    )


@FP32
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    _check_same_rank("margin_ranking_loss", input1, input2, target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    op = losses.margin_ranking_loss
    return _pointwise_loss(op, input1, input2, target, margin, reduction=reduction, first=target)


@FP32
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    _check_no_larger("soft_margin_loss", input, target=target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    return _pointwise_loss(losses.soft_margin_loss, input, target, reduction=reduction)


@CUDA_FP32
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Weight = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = resolve_reduction(size_average, reduce, reduction)
    return record(losses.multilabel_soft_margin_loss, input, target, weight, reduction=reduction)


@FP32
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Weight = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"multi_margin_loss takes p=1 or p=2, but got {p}.")
    if input.ndim > 2:
        raise ShapeError(f"multi_margin_loss takes [batch, classes], not {list(input.shape)}.")
    input = input if input.ndim else input[None]
    _check_labels("multi_margin_loss", input, target)
    reduction = resolve_reduction(size_average, reduce, reduction)
    operands = input, target, weight, margin
    return record(losses.multi_margin_loss, *operands, squared=p == 2, reduction=reduction)


@FP32
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """Each row of `target` lists a sample's classes, and ends at its first -1."""
    scores, labels = torch.atleast_1d(input, target)
    if scores.ndim > 2 or not scores.shape[-1]:
        raise ShapeError(f"multilabel_margin_loss takes [batch, classes], not {list(input.shape)}.")
    _check_same_shape("multilabel_margin_loss", scores, labels)
    if not labels._stored.type.dtype.is_integer:
        raise DTypeError(f"multilabel_margin_loss takes integer labels, not {labels.dtype}.")
    reduction = resolve_reduction(size_average, reduce, reduction)
    return record(losses.multilabel_margin_loss, scores, labels, reduction=reduction)


@FP32
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    if not input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        raise ShapeError("cosine_embedding_loss needs one target for each pair of vectors.")
    reduction = resolve_reduction(size_average, reduce, reduction)
    return record(losses.cosine_embedding_loss, input1, input2, target, margin, reduction=reduction)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """With `swap`, the negative's distance is the smaller of those to anchor and positive."""
    if margin <= 0:
        raise ValueError(f"A triplet loss needs a positive margin, but got {margin}.")
    _check_same_rank("A triplet loss", anchor, positive, negative)
    distance = distance_function or pairwise_distance
    far = distance(anchor, negative)
    far = torch.minimum(far, distance(positive, negative)) if swap else far
    near = distance(anchor, positive)
    return record(losses.margin_ranking_loss, far, near, None, margin, reduction=reduction)


@FP32
@rounded_once
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=resolve_reduction(size_average, reduce, reduction),
    )


@FP32
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Of [time, batch, classes] or [time, classes]. A mean divides each by its target's length."""
    is_unbatched = log_probs.ndim == 2
    if is_unbatched:
        log_probs = log_probs[:, None]
        input_lengths = torch.as_tensor(input_lengths).reshape(1)
        target_lengths = torch.as_tensor(target_lengths).reshape(1)
    loss = host_ops.ctc_loss(
        Tensor,
        log_probs,
        targets,
        input_lengths,
        target_lengths,
        blank=blank,
        reduction=reduction,
        zero_infinity=zero_infinity,
        per_label=True,
    )
    return loss.reshape(()) if is_unbatched else loss


publish_module(globals())
