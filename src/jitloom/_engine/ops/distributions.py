"""Log-densities, entropies and Kullback-Leibler divergences of the common distributions.

For KL(p || q), the parameters of p come first.
"""

from __future__ import annotations

import math

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT64, DType
from jitloom._engine.ir.elementwise import (
    EXP,
    LOG,
    LOG1P,
    broadcast_shapes,
    broadcast_together,
    full_like,
    where,
)
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import broadcast_to, reduce, reshape
from jitloom._engine.ops.activations import log_sigmoid
from jitloom._engine.ops.indexing import gather
from jitloom._engine.ops.random import multinomial
from jitloom._engine.ops.shapes import permute
from jitloom._engine.ops.special import lgamma, polygamma

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _weighted(weights: Node, logs: Node) -> Node:
    """`weights * logs`, where a weight of zero wins over an infinite logarithm."""
    return weights * where(weights.eq(0) & ~(abs(logs) < math.inf), 0, logs)


def _over_last(x: Node) -> Node:
    return reduce("add", x, [x.ndim - 1])


def _digamma(x: Node) -> Node:
    return polygamma(x, order=0)


@composite
def log_of(probs: Node) -> Node:
    """With a finite gradient at zero."""
    return where(probs.eq(0), -math.inf, LOG(where(probs.eq(0), 1, probs)))


@composite
def normal_log_prob(x: Node, mean: Node, std: Node) -> Node:
    score = (x - mean) / std
    return score * score * -0.5 - LOG(std) - _LOG_ROOT_TAU


@composite
def normal_entropy(mean: Node, std: Node) -> Node:
    return broadcast_together("Normal", [LOG(std) + (0.5 + _LOG_ROOT_TAU), mean])[0]


@composite
def normal_kl(mean: Node, std: Node, other_mean: Node, other_std: Node) -> Node:
    ratio, shift = std / other_std, (mean - other_mean) / other_std
    return (ratio * ratio + shift * shift - 1) / 2 - LOG(ratio)


@composite
def uniform_entropy(low: Node, high: Node) -> Node:
    return LOG(high - low)


@composite
def uniform_log_prob(x: Node, low: Node, high: Node) -> Node:
    return where((low <= x) & (x < high), -uniform_entropy(low, high), -math.inf)


@composite
def uniform_kl(low: Node, high: Node, other_low: Node, other_high: Node) -> Node:
    is_covered = (other_low <= low) & (high <= other_high)
    return where(is_covered, LOG((other_high - other_low) / (high - low)), math.inf)


@composite
def bernoulli_logs(given: Node, *, is_logits: bool) -> tuple[Node, Node]:
    """The log-probabilities of failure and of success, which the functions below take."""
    if is_logits:
        return log_sigmoid(-given), log_sigmoid(given)
    return where(given.eq(1), -math.inf, LOG1P(-where(given.eq(1), 0, given))), log_of(given)


@composite
def bernoulli_log_prob(x: Node, failure: Node, success: Node) -> Node:
    x = x.cast(success.dtype)
    return _weighted(1 - x, failure) + _weighted(x, success)


@composite
def bernoulli_entropy(failure: Node, success: Node) -> Node:
    return -_weighted(EXP(failure), failure) - _weighted(EXP(success), success)


@composite
def bernoulli_kl(failure: Node, success: Node, other_failure: Node, other_success: Node) -> Node:
    by_failure = _weighted(EXP(failure), failure - other_failure)
    return by_failure + _weighted(EXP(success), success - other_success)


@composite
def geometric_log_prob(x: Node, failure: Node, success: Node) -> Node:
    """`x` counts the failures before the first success."""
    return _weighted(x.cast(success.dtype), failure) + success


@composite
def geometric_entropy(failure: Node, success: Node) -> Node:
    return bernoulli_entropy(failure, success) / EXP(success)


@composite
def geometric_kl(failure: Node, success: Node, other_failure: Node, other_success: Node) -> Node:
    return bernoulli_kl(failure, success, other_failure, other_success) / EXP(success)


@composite
def geometric_count(unit: Node, failure: Node) -> Node:
    """A draw, as a float, from a uniform one in [0, 1)."""
    return (LOG1P(-unit) / failure) // 1


@composite
def one_hot_log_prob(x: Node, logits: Node) -> Node:
    return _over_last(_weighted(x.cast(logits.dtype), logits))


@composite
def on_simplex(x: Node, tolerance: Node) -> Node:
    """For each row, whether nothing in it is negative and its sum is close to 1."""
    total = _over_last(x.cast(x.dtype.working if x.dtype.is_float else INT64))
    return reduce("and", x >= 0, [x.ndim - 1]) & (abs(total - 1) < tolerance)


@composite(sizes=("leading",))
def categorical_sample(
    key: Node, offset: Node, probs: Node, *, leading: Shape, dtype: DType
) -> Node:
    """Positions, with the axes `leading` in front of the batch's."""
    drawn = multinomial(key, offset, probs, count=math.prod(leading), dtype=dtype)
    draws_first = permute(drawn, axes=(drawn.ndim - 1, *range(drawn.ndim - 1)))
    return reshape(draws_first, (*leading, *probs.shape[:-1]))


@composite
def categorical_log_prob(positions: Node, logits: Node) -> Node:
    batch = broadcast_shapes("log_prob", positions.shape, logits.shape[:-1])
    rows = broadcast_to(logits, (*batch, logits.shape[-1]))
    chosen = reshape(broadcast_to(positions, batch), (*batch, 1))
    return reshape(gather(rows, chosen, axis=-1, wrap=False), batch)


@composite
def categorical_entropy(probs: Node, logits: Node) -> Node:
    return -one_hot_log_prob(probs, logits)


@composite
def categorical_kl(probs: Node, logits: Node, other_probs: Node, other_logits: Node) -> Node:
    return one_hot_log_prob(probs, logits - other_logits)


@composite
def gamma_log_prob(x: Node, shape: Node, rate: Node) -> Node:
    density = shape * LOG(rate) + _weighted(shape - 1, log_of(x)) - rate * x - lgamma(shape)
    return where(x < 0, -math.inf, density)


@composite
def gamma_mode(shape: Node, rate: Node) -> Node:
    return where(shape < 1, 0, shape - 1) / rate


@composite
def gamma_entropy(shape: Node, rate: Node) -> Node:
    return shape - LOG(rate) + lgamma(shape) + (1 - shape) * _digamma(shape)


@composite
def gamma_kl(shape: Node, rate: Node, other_shape: Node, other_rate: Node) -> Node:
    by_shape = (shape - other_shape) * _digamma(shape) - lgamma(shape) + lgamma(other_shape)
    return by_shape + other_shape * LOG(rate / other_rate) + shape * (other_rate / rate - 1)


def _log_beta(alpha: Node) -> Node:
    return _over_last(lgamma(alpha)) - lgamma(_over_last(alpha))


def _mean_logs(alpha: Node) -> Node:
    return _digamma(alpha) - _digamma(reduce("add", alpha, [alpha.ndim - 1], keepdims=True))


@composite
def dirichlet_log_prob(x: Node, alpha: Node) -> Node:
    return one_hot_log_prob(alpha - 1, log_of(x)) - _log_beta(alpha)


@composite
def dirichlet_entropy(alpha: Node) -> Node:
    return _log_beta(alpha) - _over_last((alpha - 1) * _mean_logs(alpha))


@composite
def dirichlet_kl(alpha: Node, other_alpha: Node) -> Node:
    return (
        _log_beta(other_alpha)
        - _log_beta(alpha)
        + _over_last((alpha - other_alpha) * _mean_logs(alpha))
    )


@composite
def binomial_log_prob(x: Node, total: Node, failure: Node, success: Node) -> Node:
    x, total = x.cast(success.dtype), total.cast(success.dtype)
    log_choose = lgamma(total + 1) - lgamma(x + 1) - lgamma(total - x + 1)
    return log_choose + _weighted(total - x, failure) + _weighted(x, success)


@composite
def poisson_log_prob(x: Node, rate: Node) -> Node:
    x = x.cast(rate.dtype)
    return _weighted(x, log_of(rate)) - rate - lgamma(x + 1)


@composite
def poisson_kl(rate: Node, other_rate: Node) -> Node:
    return rate * LOG(rate / other_rate) - rate + other_rate


@composite
def laplace_kl(loc: Node, scale: Node, other_loc: Node, other_scale: Node) -> Node:
    ratio, gap = scale / other_scale, abs(loc - other_loc)
    return ratio * EXP(-gap / scale) + gap / other_scale - LOG(ratio) - 1


@composite
def standard_laplace_log_prob(x: Node) -> Node:
    return -abs(x) - math.log(2)


@composite
def standard_cauchy_log_prob(x: Node) -> Node:
    return -LOG1P(x * x) - math.log(math.pi)


@composite
def standard_gumbel_log_prob(x: Node) -> Node:
    return -x - EXP(-x)


@composite
def standard_student_log_prob(x: Node, df: Node) -> Node:
    half = (df + 1) / 2
    peak = lgamma(half) - lgamma(df / 2) - LOG(df * math.pi) / 2
    return peak - half * LOG1P(x * x / df)


@composite
def standard_student_entropy(df: Node) -> Node:
    half = (df + 1) / 2
    at_peak = standard_student_log_prob(full_like(df, 0), df)
    return half * (_digamma(half) - _digamma(df / 2)) - at_peak


@composite
def negative_binomial_log_prob(
    value: Node, count: Node, log_failure: Node, log_success: Node
) -> Node:
    """Of `value` successes before `count` failures."""
    is_certain = (count + value).eq(0)
    ways = lgamma(where(is_certain, 1, count + value)) - lgamma(where(is_certain, 1, count))
    powers = count * log_failure + value * where(value.eq(0), 0, log_success)
    return ways - lgamma(value + 1) + powers
