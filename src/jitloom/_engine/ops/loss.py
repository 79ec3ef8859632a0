"""Loss functions.

For CTC (Graves et al., 2006), the device gathers the scores that the targets use. The
forward-backward sums are a host op, so that a new length costs no compile.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT64, INT32, DType
from jitloom._engine.ir.elementwise import (
    EXP,
    LOG,
    LOG1P,
    MAXIMUM,
    MINIMUM,
    SQRT,
    check_index,
    common_dtype,
    full_like,
    where,
)
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reindex_reduce, reshape
from jitloom._engine.ops.activations import log_sigmoid, log_softmax, relu
from jitloom._engine.ops.checks import check_float, check_parameter, checked
from jitloom._engine.ops.elementwise import as_float, clamp_straight_through, like, rounded_once
from jitloom._engine.ops.embedding import as_indices, one_hot
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.indexing import take, take_along
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.reductions import cumsum, mean
from jitloom._engine.ops.shapes import along, unsqueeze
from jitloom._engine.ops.traits import NO, OTHER, SAME, full_precision, saves


def reduce_losses(who: str, losses: Node, reduction: str, weights: Node | None = None) -> Node:
    """A "mean" divides by the sum of `weights`, or else by the count."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{who} got reduction={reduction!r}; use 'mean', 'sum' or 'none'.")
    if reduction == "none":
        return losses
    total = reduce("add", losses, range(losses.ndim))
    if reduction == "sum":
        return total
    return total / (losses.size if weights is None else reduce("add", weights, range(weights.ndim)))


def _promoted(loss: Node, *operands: Node) -> Node:
    """Undo `as_float`, to the dtype that the operands have together."""
    dtype = common_dtype(operands)
    return loss.cast(dtype) if dtype.is_float else loss


def _weighted(losses: Node, weight: Node | None) -> Node:
    return losses if weight is None else losses * weight


def _check_classes(who: str, scores: Node, labels: Node) -> None:
    check_float(who, scores)
    if scores.ndim < 2 or labels.size != math.prod(scores.shape[:1] + scores.shape[2:]):
        raise ShapeError(
            f"{who} needs scores of shape [batch, classes, ...] and one label for each sample, "
            f"but got shapes {list(scores.shape)} and {list(labels.shape)}."
        )


@full_precision
@composite
def nll_loss(
    scores: Node, labels: Node, weight: Node | None, ignored: Node | None, *, reduction: str
) -> Node:
    """`scores` are log-probabilities, with the classes on axis 1."""
    _check_classes("nll_loss", scores, labels)
    classes, samples = scores.shape[1], scores.shape[:1] + scores.shape[2:]
    check_parameter("nll_loss", "weight", weight, [classes])
    given, labels = labels.shape, as_indices(reshape(labels, samples))
    valid = (labels >= 0) & (labels < classes)
    counts = None if ignored is None else labels.ne(ignored)
    valid = valid if ignored is None else valid | labels.eq(ignored)
    labels = check_index(labels, valid, classes, "label")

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
    return like(reduce_losses("nll_loss", losses, reduction, weights), scores)


@saves(NO, OTHER)
@full_precision
@composite
def cross_entropy(
    logits: Node, labels: Node, weight: Node | None, ignored: Node | None, *, reduction: str
) -> Node:
    _check_classes("cross_entropy_loss", logits, labels)
    scores = log_softmax(as_float(logits), axes=(1,))
    return like(nll_loss(scores, labels, weight, ignored, reduction=reduction), logits)


def _by_class(who: str, scores: Node, weight: Node | None) -> Node:
    check_parameter(who, "weight", weight, scores.shape[1:2])
    return scores if weight is None else scores * along(as_float(weight), 1, scores.ndim)


@saves(NO, OTHER)
@full_precision
@composite
def smoothed_cross_entropy(
    logits: Node,
    labels: Node,
    weight: Node | None,
    ignored: Node,
    smoothing: Node,
    *,
    reduction: str,
) -> Node:
    """The share `smoothing` of each label is spread evenly over all classes."""
    _check_classes("cross_entropy", logits, labels)
    scores, labels = log_softmax(as_float(logits), axes=(1,)), as_indices(labels)
    sharp = nll_loss(scores, labels, weight, ignored, reduction="none")
    even = -reduce("add", _by_class("cross_entropy", scores, weight), [1]) / logits.shape[1]
    losses = sharp * (1 - smoothing) + where(labels.ne(ignored), even, 0) * smoothing
    weights = nll_loss(full_like(scores, -1), labels, weight, ignored, reduction="none")
    return like(reduce_losses("cross_entropy", losses, reduction, weights), logits)


@saves(NO, OTHER)
@full_precision
@composite
def soft_cross_entropy(
    logits: Node, target: Node, weight: Node | None, smoothing: Node, *, reduction: str
) -> Node:
    """`target` has a probability for each class."""
    check_float("cross_entropy", logits)
    scores = _by_class("cross_entropy", log_softmax(as_float(logits), axes=(1,)), weight)
    smoothed = as_float(target) * (1 - smoothing) + smoothing / logits.shape[1]
    losses = -reduce("add", scores * smoothed, [1])
    return _promoted(reduce_losses("cross_entropy", losses, reduction), logits, target)


@saves(SAME)
@full_precision
@composite
@rounded_once
def mse_loss(output: Node, target: Node, weight: Node | None = None, *, reduction: str) -> Node:
    """A "mean" divides by the sum of any `weight`, which has one entry for each loss."""
    difference = output - target
    working = as_float(difference)
    return like(_weighted_mean("mse_loss", working * working, weight, reduction), difference)


@saves(NO, NO, OTHER)
@full_precision
@composite
@rounded_once
def l1_loss(output: Node, target: Node, weight: Node | None = None, *, reduction: str) -> Node:
    """Weighted as `mse_loss` is."""
    difference = output - target
    return like(_weighted_mean("l1_loss", abs(as_float(difference)), weight, reduction), difference)


def _weighted_mean(who: str, losses: Node, weight: Node | None, reduction: str) -> Node:
    check_parameter(who, "weight", weight, losses.shape)
    weight = None if weight is None else as_float(weight)
    return reduce_losses(who, _weighted(losses, weight), reduction, weight)


@full_precision
@composite
@rounded_once
def smooth_l1_loss(output: Node, target: Node, beta: Node, *, reduction: str) -> Node:
    """Quadratic within `beta` of zero, and of slope 1 beyond."""
    difference = output - target
    working = as_float(difference)
    is_near = abs(working) < beta
    near = where(is_near, working, 0)
    losses = where(is_near, near * near * (0.5 / where(beta > 0, beta, 1)), abs(working) - beta / 2)
    return like(reduce_losses("smooth_l1_loss", losses, reduction), difference)


@full_precision
@composite
@rounded_once
def huber_loss(
    output: Node, target: Node, weight: Node | None, delta: Node, *, reduction: str
) -> Node:
    """Quadratic within `delta` of zero, and of slope `delta` beyond."""
    difference = output - target
    working = as_float(difference)
    slope = MINIMUM(MAXIMUM(working, -delta), delta)
    losses = _weighted(slope * (working - slope / 2), weight)
    return like(reduce_losses("huber_loss", losses, reduction), difference)


@full_precision
@composite
def binary_cross_entropy(
    probabilities: Node, target: Node, weight: Node | None, least: Node, *, reduction: str
) -> Node:
    """A probability counts as no less than `least`, which keeps the loss finite."""
    check_float("bce_loss", probabilities)
    p, y = as_float(probabilities), as_float(target)
    losses = -(y * LOG(MAXIMUM(least, p)) + (1 - y) * LOG(MAXIMUM(least, 1 - p)))
    losses = _weighted(losses, weight)
    return _promoted(reduce_losses("bce_loss", losses, reduction), probabilities, target)


@composite
def _bounded_log_loss(p: Node, target: Node) -> Node:
    return -(target * MAXIMUM(LOG(p), -100) + (1 - target) * MAXIMUM(LOG1P(-p), -100))


@_bounded_log_loss.gradient
def _(grad: Node, out: Node, p: Node, target: Node) -> list[Node]:
    by_p = (p - target) / MAXIMUM(p * (1 - p), 1e-12)
    return [grad * by_p, grad * (LOG1P(-p) - LOG(p))]


@full_precision
@composite
def saturating_binary_cross_entropy(
    probabilities: Node, target: Node, weight: Node | None, *, reduction: str
) -> Node:
    """A logarithm counts as no less than -100, and a saturated output still gets a gradient."""
    check_float("binary_cross_entropy", probabilities)
    p = checked(as_float(probabilities), what="The input", domain="from 0 to 1")
    y = checked(as_float(target), what="The target", domain="from 0 to 1")
    losses = _weighted(_bounded_log_loss(p, y), weight)
    return like(reduce_losses("binary_cross_entropy", losses, reduction), probabilities)


@full_precision
@composite
def binary_cross_entropy_with_logits(
    logits: Node, target: Node, weight: Node | None, positive_weight: Node | None, *, reduction: str
) -> Node:
    who = "binary_cross_entropy_with_logits"
    check_float(who, logits)
    losses = _weighted(_logistic_losses(logits, target, positive_weight), weight)
    return _promoted(reduce_losses(who, losses, reduction), logits, target)


def _logistic_losses(logits: Node, target: Node, positive_weight: Node | None = None) -> Node:
    x, y = as_float(logits), as_float(target)
    positive = y if positive_weight is None else y * positive_weight
    return -(positive * log_sigmoid(x) + (1 - y) * log_sigmoid(-x))


@full_precision
@composite
def multilabel_soft_margin_loss(
    logits: Node, target: Node, weight: Node | None, *, reduction: str
) -> Node:
    """A sample's loss is the mean of the binary ones along the last axis."""
    who = "multilabel_soft_margin_loss"
    losses = mean(_weighted(_logistic_losses(logits, target), weight), axes=(-1,), keepdims=False)
    return _promoted(reduce_losses(who, losses, reduction), logits, target)


@full_precision
@composite
def kl_div(scores: Node, target: Node, *, log_target: bool, reduction: str) -> Node:
    """`scores` are log-probabilities. "batchmean" divides the sum by the extent of axis 0."""
    check_float("kl_div", scores)
    x, y = as_float(scores), as_float(target)
    losses = EXP(y) * (y - x) if log_target else y * (LOG(where(y.eq(0), 1, y)) - x)
    if reduction == "batchmean":
        loss = reduce_losses("kl_div", losses, "sum") / math.prod(losses.shape[:1])
    else:
        loss = reduce_losses("kl_div", losses, reduction)
    return _promoted(loss, scores, target)


@saves(NO, OTHER)
@full_precision
@composite
def poisson_nll_loss(
    rate: Node, target: Node, eps: Node | None, *, full: bool, reduction: str
) -> Node:
    """Without `eps`, `rate` is a logarithm. `full` adds Stirling's estimate of log(target!)."""
    x, k = as_float(rate), as_float(target)
    losses = EXP(x) - k * x if eps is None else x - k * LOG(x + eps)
    if full:
        large = where(k > 1, k, 1)
        losses = losses + where(k > 1, large * LOG(large) - large + LOG(large * math.tau) / 2, 0)
    return _promoted(reduce_losses("poisson_nll_loss", losses, reduction), rate, target)


@saves(NO)
@full_precision
@composite
def gaussian_nll_loss(
    mu: Node, target: Node, variance: Node, least: Node, *, full: bool, reduction: str
) -> Node:
    """The variance counts as no less than `least`. `full` adds the constant term."""
    error, var = (as_float(mu) - target, clamp_straight_through(as_float(variance), least, None))
    losses = (LOG(var) + error * error / var + (math.log(math.tau) if full else 0)) / 2
    return _promoted(reduce_losses("gaussian_nll_loss", losses, reduction), mu, target, variance)


@saves(NO)
@full_precision
@composite
def hinge_embedding_loss(distance: Node, target: Node, margin: Node, *, reduction: str) -> Node:
    """The distance where the target is 1, and how far it falls short of `margin` where it is -1."""
    check_float("hinge_embedding_loss", distance)
    x = as_float(distance)
    losses = where(target.ne(1), MAXIMUM(0, margin - x), 0) + where(target.ne(-1), x, 0)
    return like(reduce_losses("hinge_embedding_loss", losses, reduction), distance)


@saves(NO)
@full_precision
@composite
def margin_ranking_loss(
    x1: Node, x2: Node, target: Node | None, margin: Node, *, reduction: str
) -> Node:
    """max(0, margin - target * (x1 - x2)), where an absent `target` is 1."""
    if common_dtype([x1, x2]).is_integer and target is not None:  # they wrap, as in PyTorch
        shortfall = MAXIMUM(0, as_float(-target * (x1 - x2)) + margin)
    else:
        lead = as_float(x1) - as_float(x2)
        shortfall = MAXIMUM(0, margin - (lead if target is None else lead * target))
    return _promoted(reduce_losses("A margin loss", shortfall, reduction), x1, x2)


@full_precision
@composite
def soft_margin_loss(scores: Node, target: Node, *, reduction: str) -> Node:
    losses = -log_sigmoid(as_float(scores) * target)
    return like(reduce_losses("soft_margin_loss", losses, reduction), scores)


@saves(OTHER, OTHER, NO)
@full_precision
@composite
def cosine_embedding_loss(a: Node, b: Node, target: Node, margin: Node, *, reduction: str) -> Node:
    x, y, last = as_float(a), as_float(b), [a.ndim - 1]
    squares = (reduce("add", x * x, last) + 1e-12) * (reduce("add", y * y, last) + 1e-12)
    cosine = reduce("add", x * y, last) / SQRT(squares)
    losses = where(target.eq(1), 1 - cosine, where(target.eq(-1), MAXIMUM(0, cosine - margin), 0))
    return _promoted(reduce_losses("cosine_embedding_loss", losses, reduction), a, b)


@full_precision
@composite
def multi_margin_loss(
    scores: Node, labels: Node, weight: Node | None, margin: Node, *, squared: bool, reduction: str
) -> Node:
    """The mean shortfall of the labelled class's lead over each other, on the last axis."""
    x, classes = as_float(scores), scores.shape[-1]
    check_parameter("multi_margin_loss", "weight", weight, [classes])
    is_label = one_hot(labels, classes=classes, dtype=BOOL)
    own = reduce("add", where(is_label, x, 0), [labels.ndim], keepdims=True)
    shortfall = where(is_label, 0, relu(margin - own + x))
    losses = mean(shortfall * shortfall if squared else shortfall, axes=(-1,), keepdims=False)
    losses = losses if weight is None else losses * take(weight, labels, axis=0)
    return like(reduce_losses("multi_margin_loss", losses, reduction), scores)


@full_precision
@composite
def multilabel_margin_loss(scores: Node, labels: Node, *, reduction: str) -> Node:
    """As `multi_margin_loss`, summed over each row's labels up to its first -1."""
    x, classes, last = as_float(scores), scores.shape[-1], scores.ndim - 1
    labels = check_index(labels, (labels >= -1) & (labels < classes), classes, "label")
    counts = cumsum((labels < 0).cast(INT32), axis=last).eq(0)
    labels, space = where(counts, labels, 0), axes_over(*x.shape)
    at = (*space[:-1], Lookup(0, *space))
    is_other = reindex_reduce("add", counts.cast(INT32), x.shape, at, lookups=[labels]).eq(0)
    leads = unsqueeze(take_along(x, labels, last), axis=-1) - unsqueeze(x, axis=-2)
    is_pair = unsqueeze(counts, axis=-1) & unsqueeze(is_other, axis=-2)
    losses = reduce("add", where(is_pair, relu(1 - leads), 0), [last, last + 1]) / classes
    return like(reduce_losses("multilabel_margin_loss", losses, reduction), scores)


@dataclass(frozen=True)
class Lattice:
    """Each sample's states: its labels, with a blank before, between and after them."""

    classes: NDArray[Any]
    skips: NDArray[Any]
    """For each state, 0 if it may follow the last but one, else -inf."""
    ends: NDArray[Any]
    """0 for the states in which an alignment may end, else -inf."""
    steps: NDArray[Any]


def ctc_lattice(
    shape: Shape, targets: NDArray[Any], steps: NDArray[Any], counts: NDArray[Any], blank: int
) -> Lattice:
    """`targets` has a padded row for each sample, or is all of their labels end to end."""
    if len(shape) != 3 or not steps.shape == counts.shape == shape[1:2]:
        raise ShapeError(
            "ctc_loss needs log_probs of [time, batch, classes] and two lengths for each sample, "
            f"but got shapes {list(shape)}, {list(steps.shape)} and {list(counts.shape)}."
        )
    time, batch, classes = shape
    if any(((x < 0) | (x % 1 != 0)).any() for x in (steps, counts)) or (steps > time).any():
        raise ValueError(f"ctc_loss needs whole lengths from 0, and input lengths up to {time}.")
    longest = int(counts.max(initial=0))
    is_label = np.arange(longest) < counts[:, None]
    if targets.ndim == 2 and len(targets) == batch and targets.shape[1] >= longest:
        targets = targets[:, :longest][is_label]
    if targets.shape != (counts.sum(),):
        raise ShapeError(
            f"ctc_loss cannot find labels of lengths {counts.tolist()} in {list(targets.shape)}."
        )
    is_bad = (targets < 0) | (targets >= classes) | (targets == blank) | (targets % 1 != 0)
    if is_bad.any() or not 0 <= blank < classes:
        raise IndexError(
            f"ctc_loss needs a blank and other labels among its {classes} classes, but got the "
            f"blank {blank} and the labels {np.unique(targets[is_bad]).tolist()}."
        )
    states = np.full((batch, 2 * longest + 1), blank)
    states[:, 1::2][is_label] = targets
    skips = np.where(states == np.roll(states, 2, 1), -math.inf, 0)
    remaining = 2 * counts[:, None] - np.arange(states.shape[1])
    ends = np.where((remaining == 0) | (remaining == 1), 0, -math.inf)
    return Lattice(states, skips, ends, steps.astype(np.int64))


@composite
def ctc_emissions(log_probs: Node, classes: Node) -> Node:
    """Each state's score at each time, [time, batch, states]."""
    check_float("ctc_loss", log_probs)
    t, n, s = space = axes_over(log_probs.shape[0], *classes.shape)
    return reindex(log_probs, space, (t, n, Lookup(0, n, s)), lookups=[classes]).cast(FLOAT64)


def _advance(scores: NDArray[Any], skips: NDArray[Any]) -> Any:
    """Each state is reached from itself, the one before, and perhaps the one before that."""
    sources = np.full((3, *scores.shape), -math.inf)
    sources[0], sources[1, :, 1:] = scores, scores[:, :-1]
    sources[2, :, 2:] = scores[:, :-2] + skips
    peak = np.maximum(sources.max(0), -1e300)
    return np.log(np.exp(sources - peak).sum(0)) + peak


def _ctc_forward(emitted: NDArray[Any], *, lattice: Lattice) -> tuple[Any, Any]:
    """The losses, and the forward variables, whose row 0 is before the first step."""
    time, batch, count = emitted.shape
    alpha = np.full((time + 1, batch, count), -math.inf)
    alpha[0, :, 0] = 0
    for t in range(lattice.steps.max(initial=0)):
        alpha[t + 1] = _advance(alpha[t], lattice.skips[:, 2:]) + emitted[t]
    whole = alpha[lattice.steps, np.arange(batch)] + lattice.ends
    return -np.logaddexp.reduce(whole, axis=1), alpha


def _posteriors(
    emitted: NDArray[Any], losses: NDArray[Any], alpha: NDArray[Any], *, lattice: Lattice
) -> Any:
    """How likely each state is at each time; zero for a target that has no alignment."""
    gamma, beta = np.zeros(emitted.shape), np.full(emitted.shape[1:], -math.inf)
    scale = np.where(losses == math.inf, -math.inf, losses)[:, None]
    for t in reversed(range(lattice.steps.max(initial=0))):
        beta = np.where((lattice.steps == t + 1)[:, None], lattice.ends, beta)
        gamma[t] = np.exp(alpha[t + 1] + beta + scale)
        beta = _advance((beta + emitted[t])[:, ::-1], lattice.skips[:, :1:-1])[:, ::-1]
    return np.where((np.arange(len(gamma))[:, None] < lattice.steps)[..., None], gamma, 0)


_CTC_POSTERIORS = HostOp("ctc_loss", _posteriors)


def _ctc_rule(grad: Planar, *known: Planar) -> Planar:
    return -known[-1] * unsqueeze(grad.real, axis=1)


CTC_LOSS = HostOp(
    "ctc_loss",
    _ctc_forward,
    _ctc_rule,
    lambda run, *known, **settings: run(_CTC_POSTERIORS, *known, **settings),
)


@composite
def ctc_reduce(
    losses: Node, divisors: Node | None, *, reduction: str, zero_infinity: bool, dtype: DType
) -> Node:
    losses = where(losses.eq(math.inf), 0, losses) if zero_infinity else losses
    losses = losses if divisors is None else losses / divisors
    return reduce_losses("ctc_loss", losses, reduction).cast(dtype)
