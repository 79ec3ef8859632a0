"""Loss functions."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import EXP, LOG, MAXIMUM, check_index, where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reshape
from jitloom._engine.maths.activations import log_sigmoid, log_softmax
from jitloom._engine.maths.checks import check_float, check_parameter
from jitloom._engine.maths.embedding import as_codes
from jitloom._engine.maths.reductions import as_float, like


def reduced(who: str, losses: Node, reduction: str, weights: Node | None = None) -> Node:
    """A "mean" divides by the sum of `weights`, or else by the count."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{who} got reduction={reduction!r}; use 'mean', 'sum' or 'none'.")
    if reduction == "none":
        return losses
    total = reduce("add", losses, range(losses.ndim))
    if reduction == "sum":
        return total
    return total / (losses.size if weights is None else reduce("add", weights, range(weights.ndim)))


def _check_classes(who: str, scores: Node, labels: Node) -> None:
    check_float(who, scores)
    if scores.ndim < 2 or labels.size != math.prod(scores.shape[:1] + scores.shape[2:]):
        raise ShapeError(
            f"{who} needs scores of shape [batch, classes, ...] and one label for each sample, "
            f"but got shapes {list(scores.shape)} and {list(labels.shape)}."
        )


@composite
def negative_log_likelihood(
    scores: Node, labels: Node, weight: Node | None, ignored: Node | None, *, reduction: str
) -> Node:
    """`scores` are log-probabilities, with the classes on axis 1."""
    _check_classes("nll_loss", scores, labels)
    classes, samples = scores.shape[1], scores.shape[:1] + scores.shape[2:]
    check_parameter("nll_loss", "weight", weight, [classes])
    given, labels = labels.shape, as_codes(reshape(labels, samples))
    valid = (labels >= 0) & (labels < classes)
    counts = None if ignored is None else labels.ne(ignored)
    labels = check_index(labels, valid if counts is None else valid | ~counts, classes, "label")

    n, class_, *rest = space = axes_over(*scores.shape)
    chosen = reindex(labels.cast(INT32), space, (n, *rest), in_bounds=True)
    losses = -reduce("add", where(index(space, class_, INT32).eq(chosen), as_float(scores), 0), [1])
    weights = None if counts is None else counts.cast(losses.dtype)
    if weight is not None:
        each = axes_over(*samples)
        of_class = reindex(as_float(weight), each, [Lookup(0, *each)], lookups=[labels])
        losses = losses * of_class
        weights = of_class if weights is None else of_class * weights
    losses = losses if counts is None else where(counts, losses, 0)
    losses = reshape(losses, given) if reduction == "none" else losses
    return like(reduced("nll_loss", losses, reduction, weights), scores)


@composite
def cross_entropy(
    logits: Node, labels: Node, weight: Node | None, ignored: Node | None, *, reduction: str
) -> Node:
    _check_classes("cross_entropy_loss", logits, labels)
    scores = log_softmax(as_float(logits), axes=(1,))
    return like(
        negative_log_likelihood(scores, labels, weight, ignored, reduction=reduction), logits
    )


@composite
def squared_error(output: Node, target: Node, *, reduction: str) -> Node:
    difference = output - target
    working = as_float(difference)
    return like(reduced("mse_loss", working * working, reduction), difference)


@composite
def absolute_error(output: Node, target: Node, *, reduction: str) -> Node:
    difference = output - target
    return like(reduced("l1_loss", abs(as_float(difference)), reduction), difference)


@composite
def smooth_absolute_error(output: Node, target: Node, beta: Node, *, reduction: str) -> Node:
    """Quadratic within `beta` of zero, and linear beyond."""
    difference = output - target
    working = as_float(difference)
    is_near = abs(working) < beta
    near = where(is_near, working, 0)
    losses = where(is_near, near * near * (0.5 / where(beta > 0, beta, 1)), abs(working) - beta / 2)
    return like(reduced("smooth_l1_loss", losses, reduction), difference)


@composite
def binary_cross_entropy(
    probabilities: Node, target: Node, weight: Node | None, least: Node, *, reduction: str
) -> Node:
    """A probability counts as no less than `least`, which keeps the loss finite."""
    check_float("bce_loss", probabilities)
    p, target = as_float(probabilities), as_float(target)
    losses = -(target * LOG(MAXIMUM(least, p)) + (1 - target) * LOG(MAXIMUM(least, 1 - p)))
    losses = losses if weight is None else losses * weight
    return like(reduced("bce_loss", losses, reduction), probabilities)


@composite
def binary_cross_entropy_with_logits(
    logits: Node, target: Node, weight: Node | None, positive_weight: Node | None, *, reduction: str
) -> Node:
    check_float("binary_cross_entropy_with_logits", logits)
    x, target = as_float(logits), as_float(target)
    positive = target if positive_weight is None else target * positive_weight
    losses = -(positive * log_sigmoid(x) + (1 - target) * log_sigmoid(-x))
    losses = losses if weight is None else losses * weight
    return like(reduced("binary_cross_entropy_with_logits", losses, reduction), logits)


@composite
def kl_divergence(scores: Node, target: Node, *, log_target: bool, reduction: str) -> Node:
    """`scores` are log-probabilities. "batchmean" divides the sum by the extent of axis 0."""
    check_float("kl_div", scores)
    x, target = as_float(scores), as_float(target)
    if log_target:
        losses = EXP(target) * (target - x)
    else:
        losses = target * (LOG(where(target.eq(0), 1, target)) - x)
    if reduction == "batchmean":
        return like(reduced("kl_div", losses, "sum") / math.prod(losses.shape[:1]), scores)
    return like(reduced("kl_div", losses, reduction), scores)
