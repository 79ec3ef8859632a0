"""The Kullback-Leibler divergences that are built in.

For two kinds, KL(p || q) is `-p.entropy()` less the mean of `q.log_prob` under p. That mean needs
only a few expectations of p, so one function for each q serves every p that has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import distributions as ops
from jitloom.torch import special
from jitloom.torch._compat.absent import absent, unsupported
from jitloom.torch._tensor.recording import record
from jitloom.torch.distributions._base import (
    ExponentialFamily,
    Independent,
    kl_divergence,
    register_kl,
)
from jitloom.torch.distributions._derived import Pareto, TransformedDistribution
from jitloom.torch.distributions._discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    ContinuousBernoulli,
    Geometric,
    OneHotCategorical,
    Poisson,
)
from jitloom.torch.distributions._reals import (
    Beta,
    Cauchy,
    Dirichlet,
    Exponential,
    Gamma,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
    log_beta,
)
from jitloom.torch.distributions._vectors import LowRankMultivariateNormal, MultivariateNormal
from jitloom.torch.distributions.utils import _sum_rightmost

__all__ = ["kl_divergence", "register_kl"]

Rule = Callable[[Any, Any], Any]


def _undefined(p: Any, q: Any) -> NotImplementedError:
    return unsupported(f"kl_divergence from this {type(p).__name__} to this {type(q).__name__}")


def _infinite(p: Any, q: Any) -> Any:
    shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    return torch.full(shape, math.inf, dtype=p.mean.dtype)


# Between two of a kind


def _by_formula(p: Any, q: Any) -> Any:
    return record(p._formulas.divergence, *p._operands(), *q._operands())


for _kind in Normal, Uniform, Gamma, Dirichlet, Poisson:
    register_kl(_kind, _kind)(_by_formula)
for _discrete in Bernoulli, Geometric, Categorical, OneHotCategorical:
    register_kl(_discrete, _discrete)(_by_formula)


@register_kl(Beta, Beta)
def _of_betas(p: Beta, q: Beta) -> Any:
    return kl_divergence(p._pair, q._pair)


@register_kl(Laplace, Laplace)
def _of_laplaces(p: Laplace, q: Laplace) -> Any:
    return record(ops.laplace_kl, p.loc, p.scale, q.loc, q.scale)


@register_kl(Cauchy, Cauchy)
def _of_cauchys(p: Cauchy, q: Cauchy) -> Any:
    spread = (p.scale + q.scale).square() + (p.loc - q.loc).square()
    return (spread / (4 * p.scale * q.scale)).log()


@register_kl(Binomial, Binomial)
def _of_binomials(p: Binomial, q: Binomial) -> Any:
    if (p.total_count < q.total_count).any():
        raise _undefined(p, q)
    each = record(ops.bernoulli_kl, *p._operands()[1:], *q._operands()[1:])
    return (p.total_count * each).where(p.total_count == q.total_count, math.inf)


@register_kl(Independent, Independent)
def _of_independents(p: Independent, q: Independent) -> Any:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _undefined(p, q)
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _after_one_transform(p: TransformedDistribution, q: TransformedDistribution) -> Any:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _undefined(p, q)
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Any:
    if type(p) is not type(q):
        raise _undefined(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent_plane(q._natural_params)


def _of_gaussians(p: Any, q: Any) -> Any:
    if p.event_shape != q.event_shape:
        raise ShapeError(f"kl_divergence needs one event_shape, but got {p!r} and {q!r}.")
    if isinstance(p, MultivariateNormal):
        trace = q._squared_norm(p._root)
    elif isinstance(q, MultivariateNormal):
        trace = q._squared_norm(p.cov_factor) + q._squared_norm(p.cov_diag.sqrt().diag_embed())
    else:
        precisions = 1 / q.cov_diag - q._correction().square().sum(-2)
        trace = q._squared_norm(p.cov_factor) + (p.cov_diag * precisions).sum(-1)
    distance = q._squared_norm((p.loc - q.loc).unsqueeze(-1))
    return (trace + distance - p.event_shape[0]) / 2 + q.entropy() - p.entropy()


for _p in MultivariateNormal, LowRankMultivariateNormal:
    for _q in MultivariateNormal, LowRankMultivariateNormal:
        register_kl(_p, _q)(_of_gaussians)


# Expectations


def _mean_log_over(low: Any, high: Any) -> Any:
    return (torch.xlogy(high, high) - torch.xlogy(low, low)) / (high - low) - 1


def _mean_log(p: Any) -> Any:
    if isinstance(p, Gamma):
        return p.concentration.digamma() - p.rate.log()
    if isinstance(p, Beta):
        return p.concentration1.digamma() - (p.concentration1 + p.concentration0).digamma()
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    return _mean_log_over(p.low, p.high)


def _log_mean_decay(p: Any, rate: Any) -> Any:
    """The logarithm of the mean of `exp(-rate * x)`."""
    if isinstance(p, Normal):
        return (rate * p.scale).square() / 2 - rate * p.loc
    if isinstance(p, Gamma):
        return -p.concentration * (rate / p.rate).log1p()
    if isinstance(p, Gumbel):
        return (1 + rate * p.scale).lgamma() - rate * p.loc
    width = rate * (p.high - p.low)
    return (-(-width).expm1() / width).log() - rate * p.low


# Cross-entropies, by q


def _to_normal(p: Any, q: Normal) -> Any:
    squares = (p.variance + (p.mean - q.loc).square()) / q.variance
    return q.entropy() + (squares - 1) / 2


def _to_laplace(p: Normal, q: Laplace) -> Any:
    score = (p.loc - q.loc) / (p.scale * math.sqrt(2))
    distance = score * special.erf(score) + (-score.square()).exp() / math.sqrt(math.pi)
    return (2 * q.scale).log() + distance * math.sqrt(2) * p.scale / q.scale


def _to_gumbel(p: Any, q: Gumbel) -> Any:
    decay = (_log_mean_decay(p, 1 / q.scale) + q.loc / q.scale).exp()
    return q.scale.log() + (p.mean - q.loc) / q.scale + decay


def _to_exponential(p: Any, q: Exponential) -> Any:
    return q.rate * p.mean - q.rate.log()


def _to_gamma(p: Any, q: Gamma) -> Any:
    shape = q.concentration
    return shape.lgamma() - shape * q.rate.log() - (shape - 1) * _mean_log(p) + q.rate * p.mean


def _to_pareto(p: Any, q: Pareto) -> Any:
    return (q.alpha + 1) * _mean_log(p) - q.alpha.log() - q.alpha * q.scale.log()


def _to_beta(p: Uniform, q: Beta) -> Any:
    a, b, of_rest = q.concentration1, q.concentration0, _mean_log_over(1 - p.high, 1 - p.low)
    return log_beta(a, b) - (a - 1) * _mean_log(p) - (b - 1) * of_rest


def _to_uniform(p: Any, q: Uniform) -> Any:
    return q.entropy()


def _to_continuous_bernoulli(p: Any, q: ContinuousBernoulli) -> Any:
    return q._log_integral - q.logits * p.mean


def _to_poisson(p: Bernoulli, q: Poisson) -> Any:
    return q.rate - torch.xlogy(p.probs, q.rate)


def _bounds(distribution: Any) -> tuple[Any, Any]:
    support = distribution.support
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def _by_cross_entropy(cross_entropy: Rule) -> Rule:
    def divergence(p: Any, q: Any) -> Any:
        (low, high), (least, most) = _bounds(p), _bounds(q)
        is_covered = p.support.is_discrete or (least <= low) & (high <= most)
        finite = cross_entropy(p, q) - p.entropy()
        return finite if is_covered is True else finite.where(is_covered, math.inf)

    return divergence


_UNIT, _POSITIVE = (Beta, ContinuousBernoulli, Uniform), (Gamma, Pareto)
_REAL = Normal, Laplace, Gumbel
_CROSS_ENTROPIES: list[tuple[type, Rule, tuple[type, ...]]] = [
    (Normal, _to_normal, (*_UNIT, *_POSITIVE, Laplace, Gumbel)),
    (Laplace, _to_laplace, (Normal,)),
    (Gumbel, _to_gumbel, (Normal, Gamma, Gumbel, Uniform)),
    (Exponential, _to_exponential, (*_UNIT, Pareto)),
    (Gamma, _to_gamma, (Beta, Pareto, Uniform)),
    (Pareto, _to_pareto, (Pareto, Uniform)),
    (Beta, _to_beta, (Uniform,)),
    (Uniform, _to_uniform, (Beta, ContinuousBernoulli)),
    (ContinuousBernoulli, _to_continuous_bernoulli, _UNIT),
    (Poisson, _to_poisson, (Bernoulli,)),
]
"""q, the cross-entropy, and each p that it holds for."""
_NEVER_COVERED: list[tuple[tuple[type, ...], tuple[type, ...]]] = [
    (_REAL, _UNIT + _POSITIVE),
    (_POSITIVE, _UNIT),
    ((Beta, ContinuousBernoulli, Gamma), (Pareto,)),
    ((Poisson,), (Bernoulli, Binomial)),
]
"""Each p of the first has mass where each q of the second has none."""

for _target, _rule, _sources in _CROSS_ENTROPIES:
    for _source in _sources:
        register_kl(_source, _target)(_by_cross_entropy(_rule))
for _sources, _targets in _NEVER_COVERED:
    for _source in _sources:
        for _target in _targets:
            register_kl(_source, _target)(_infinite)

__getattr__ = absent(__name__)
