"""Loss functions."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.ir.elementwise import (
    EXP,
    LOG,
    LOG1P,
    MAXIMUM,
    SQRT,
    check_index,
    full_like,
    where,
)
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reshape
from jitloom._engine.maths.activations import log_sigmoid, log_softmax, relu
from jitloom._engine.maths.checks import check_float, check_parameter
from jitloom._engine.maths.elementwise import clamp_value_only
from jitloom._engine.maths.embedding import as_codes, one_hot
from jitloom._engine.maths.indexing import take
from jitloom._engine.maths.reductions import as_float, like
from jitloom._engine.maths.shapes import along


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


def _by_class(who: str, scores: Node, weight: Node | None) -> Node:
    check_parameter(who, "weight", weight, scores.shape[1:2])
    return scores if weight is None else scores * along(as_float(weight), 1, scores.ndim)


@composite
def smoothed_cross_entropy(
    logits: Node, labels: Node, weight: Node | None, ignored: Node, smoothing: Node, *,
    reduction: str,
) -> Node:  # fmt: skip
    """The share `smoothing` of each label is spread evenly over all classes."""
    _check_classes("cross_entropy", logits, labels)
    scores = log_softmax(as_float(logits), axes=(1,))
    sharp = negative_log_likelihood(scores, labels, weight, ignored, reduction="none")
    even = -reduce("add", _by_class("cross_entropy", scores, weight), [1]) / logits.shape[1]
    losses = sharp * (1 - smoothing) + where(labels.ne(ignored), even, 0) * smoothing
    shares = negative_log_likelihood(
        full_like(scores, -1), labels, weight, ignored, reduction="none"
    )
    return like(reduced("cross_entropy", losses, reduction, shares), logits)


@composite
def soft_cross_entropy(
    logits: Node, target: Node, weight: Node | None, smoothing: Node, *, reduction: str
) -> Node:
    """`target` has a probability for each class."""
    check_float("cross_entropy", logits)
    scores = _by_class("cross_entropy", log_softmax(as_float(logits), axes=(1,)), weight)
    target = as_float(target) * (1 - smoothing) + smoothing / logits.shape[1]
    return like(reduced("cross_entropy", -reduce("add", scores * target, [1]), reduction), logits)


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
def _bounded_log_loss(p: Node, target: Node) -> Node:
    return -(target * MAXIMUM(LOG(p), -100) + (1 - target) * MAXIMUM(LOG1P(-p), -100))


@_bounded_log_loss.gradient
def _(grad: Node, out: Node, p: Node, target: Node) -> list[Node]:
    by_p = (p - target) / MAXIMUM(p * (1 - p), 1e-12)
    return [grad * by_p, grad * (LOG1P(-p) - LOG(p))]


@composite
def saturating_binary_cross_entropy(
    probabilities: Node, target: Node, weight: Node | None, *, reduction: str
) -> Node:
    """A logarithm counts as no less than -100, and a saturated output still gets a gradient."""
    check_float("binary_cross_entropy", probabilities)
    losses = _bounded_log_loss(as_float(probabilities), as_float(target))
    losses = losses if weight is None else losses * weight
    return like(reduced("binary_cross_entropy", losses, reduction), probabilities)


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


@composite
def poisson_loss(rate: Node, target: Node, eps: Node | None, *, full: bool, reduction: str) -> Node:
    """Without `eps`, `rate` is a logarithm. `full` adds Stirling's estimate of log(target!)."""
    x, k = as_float(rate), as_float(target)
    losses = EXP(x) - k * x if eps is None else x - k * LOG(x + eps)
    if full:
        large = where(k > 1, k, 1)
        losses = losses + where(k > 1, large * LOG(large) - large + LOG(large * math.tau) / 2, 0)
    return like(reduced("poisson_nll_loss", losses, reduction), rate)


@composite
def gaussian_loss(
    mean: Node, target: Node, variance: Node, least: Node, *, full: bool, reduction: str
) -> Node:
    """The variance counts as no less than `least`. `full` adds the constant term."""
    error, spread = as_float(mean) - target, clamp_value_only(as_float(variance), least, None)
    losses = (LOG(spread) + error * error / spread + math.log(math.tau) * full) / 2
    return like(reduced("gaussian_nll_loss", losses, reduction), mean)


@composite
def hinge_embedding_loss(distance: Node, target: Node, margin: Node, *, reduction: str) -> Node:
    """The distance where the target is 1, and how far it falls short of `margin` where it is -1."""
    x = as_float(distance)
    losses = where(target.ne(1), MAXIMUM(0, margin - x), 0) + where(target.ne(-1), x, 0)
    return like(reduced("hinge_embedding_loss", losses, reduction), distance)


@composite
def hinge_loss(lead: Node, margin: Node, *, reduction: str) -> Node:
    """How far `lead` falls short of `margin`."""
    return like(reduced("a margin loss", MAXIMUM(0, margin - as_float(lead)), reduction), lead)


@composite
def soft_margin_loss(scores: Node, target: Node, *, reduction: str) -> Node:
    losses = -log_sigmoid(as_float(scores) * target)
    return like(reduced("soft_margin_loss", losses, reduction), scores)


@composite
def cosine_embedding_loss(a: Node, b: Node, target: Node, margin: Node, *, reduction: str) -> Node:
    x, y, last = as_float(a), as_float(b), [a.ndim - 1]
    squares = (reduce("add", x * x, last) + 1e-12) * (reduce("add", y * y, last) + 1e-12)
    cosine = reduce("add", x * y, last) / SQRT(squares)
    losses = where(target.eq(1), 1 - cosine, where(target.eq(-1), MAXIMUM(0, cosine - margin), 0))
    return like(reduced("cosine_embedding_loss", losses, reduction), a)


@composite
def multi_margin_loss(
    scores: Node, labels: Node, weight: Node | None, margin: Node, *, squared: bool, reduction: str
) -> Node:
    """The mean shortfall of the labelled class's lead over each other, for [batch, classes]."""
    x, classes = as_float(scores), scores.shape[1]
    is_label = one_hot(labels, classes=classes, dtype=BOOL)
    own = reduce("add", where(is_label, x, 0), [1], keepdims=True)
    shortfall = where(is_label, 0, relu(margin - own + x))
    losses = reduce("add", shortfall * shortfall if squared else shortfall, [1]) / classes
    losses = losses if weight is None else losses * take(weight, labels, axis=0)
    return like(reduced("multi_margin_loss", losses, reduction), scores)
