"""Probability distributions, whose densities are differentiable in their parameters.

A shape given to `sample` is that of the whole result, except for the categorical distributions,
which put it in front of their batch axes.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import distributions, special
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._jittor.arguments import ints
from jitloom._jittor.array_ops import finfo, igamma
from jitloom._jittor.creation import arange, bernoulli, draw_shape, multinomial, normal, rand
from jitloom._jittor.functions import ternary
from jitloom._jittor.methods.base import stream
from jitloom._jittor.var import Var, VarLike, as_var, record, record_all

__all__ = ["GammaDistribution", "Normal", "Uniform", "kl_divergence"]
__all__ += ["Bernoulli", "Categorical", "Geometric", "OneHotCategorical"]


def _floats(x: VarLike) -> Var:
    x = as_var(x)
    return x if x.dtype.is_float() else x.float32()


def _require(who: object, what: str, holds: Var) -> None:
    if not holds.all().item():
        raise ValueError(f"{type(who).__name__} needs {what}.")


def _one_of(who: object, probs: VarLike | None, logits: VarLike | None) -> Var:
    given = [each for each in (probs, logits) if each is not None]
    if len(given) != 1:
        raise TypeError(f"{type(who).__name__} takes either probs or logits.")
    return _floats(given[0])


class _Distribution:
    _parameter_names: ClassVar[tuple[str, ...]]
    _log_prob: ClassVar[Composite[..., Any]]
    _entropy: ClassVar[Composite[..., Any]]
    _divergence: ClassVar[Composite[..., Any]]

    def _parameters(self) -> list[Var]:
        return [getattr(self, name) for name in self._parameter_names]

    def log_prob(self, x: VarLike) -> Var:
        """The logarithm of the density or the probability at `x`."""
        return record(self._log_prob, _floats(x), *self._parameters())

    def entropy(self) -> Var:
        """The mean of `-log_prob`."""
        return record(self._entropy, *self._parameters())


class Normal(_Distribution):
    """The Gaussian with mean `mu` and standard deviation `sigma`."""

    _parameter_names, _log_prob = ("mu", "sigma"), distributions.normal_log_prob
    _entropy, _divergence = distributions.normal_entropy, distributions.normal_kl

    def __init__(self, mu: VarLike, sigma: VarLike) -> None:
        self.mu, self.sigma = _floats(mu), _floats(sigma)
        _require(self, "a positive sigma", self.sigma > 0)

    def sample(self, sample_shape: Any = None) -> Var:
        """Gradients reach `mu` and `sigma` through the result."""
        return normal(self.mu, self.sigma, sample_shape, self.mu.dtype)


class Uniform(_Distribution):
    """Equally likely from `low` up to, but without, `high`."""

    _parameter_names, _log_prob = ("low", "high"), distributions.uniform_log_prob
    _entropy, _divergence = distributions.uniform_entropy, distributions.uniform_kl

    def __init__(self, low: VarLike, high: VarLike) -> None:
        self.low, self.high = _floats(low), _floats(high)
        _require(self, "low < high", self.low < self.high)

    def sample(self, sample_shape: Any = None) -> Var:
        """Gradients reach `low` and `high` through the result."""
        unit = rand(draw_shape("Uniform", sample_shape, self.low, self.high), dtype=self.low.dtype)
        drawn = self.low + unit * (self.high - self.low)
        return ternary(drawn < self.high, drawn, self.low)  # rounding can reach `high`


class GammaDistribution(_Distribution):
    """With a density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    _parameter_names, _log_prob = ("concentration", "rate"), distributions.gamma_log_prob
    _entropy, _divergence = distributions.gamma_entropy, distributions.gamma_kl

    def __init__(self, concentration: VarLike, rate: VarLike) -> None:
        self.concentration, self.rate = _floats(concentration), _floats(rate)
        _require(self, "positive parameters", self.concentration.minimum(self.rate) > 0)

    def sample(self, shape: Any = None) -> Var:
        """Gradients reach both parameters through the result. It is drawn at once, on the host."""
        shapes = self.concentration.broadcast(draw_shape("sample", shape, *self._parameters()))
        how: dict[str, Any] = {"stream": stream(1), "least": finfo(shapes.dtype).tiny}
        drawn: Var = run_host_op(Var, special.STANDARD_GAMMA, shapes, **how)[0]
        return drawn / self.rate

    def cdf(self, value: VarLike) -> Var:
        """The probability of at most `value`."""
        return igamma(self.concentration, (self.rate * value).clamp(0))

    def mean(self) -> Var:
        """The expected value."""
        return self.concentration / self.rate

    def mode(self) -> Var:
        """Where the density is greatest."""
        return record(distributions.gamma_mode, *self._parameters())

    def variance(self) -> Var:
        """The expected squared distance from the mean."""
        return self.mean() / self.rate


class _BernoulliTrials(_Distribution):
    _parameter_names = "_log_failure", "_log_success"

    def __init__(self, probs: VarLike | None = None, logits: VarLike | None = None) -> None:
        given, is_logits = _one_of(self, probs, logits), logits is not None
        if not is_logits:
            _require(self, "probs from 0 to 1", (given >= 0) & (given <= 1))
        logs = record_all(distributions.bernoulli_logs, given, is_logits=is_logits)
        self._log_failure, self._log_success = logs
        self.probs = given.sigmoid() if is_logits else given
        self.logits = given if is_logits else self._log_success - self._log_failure


class Bernoulli(_BernoulliTrials):
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0."""

    _log_prob = distributions.bernoulli_log_prob
    _entropy, _divergence = distributions.bernoulli_entropy, distributions.bernoulli_kl

    def sample(self, sample_shape: Any = None) -> Var:
        """Zeros and ones, as floats."""
        shape = draw_shape("Bernoulli", sample_shape, self.probs)
        return bernoulli(self.probs.broadcast(shape)).stop_grad()


class Geometric(_BernoulliTrials):
    """The failures before the first success, whose probability is `p` or `sigmoid(logits)`."""

    _log_prob = distributions.geometric_log_prob
    _entropy, _divergence = distributions.geometric_entropy, distributions.geometric_kl

    def __init__(self, p: VarLike | None = None, logits: VarLike | None = None) -> None:
        super().__init__(p, logits)
        _require(self, "a positive probability", self._log_success > -math.inf)
        self.prob = self.probs

    def sample(self, sample_shape: Any = None) -> Var:
        """Counts, as int32."""
        unit = rand(draw_shape("Geometric", sample_shape, self.probs), dtype="float64")
        counts = record(distributions.geometric_count, unit, self._log_failure)
        return counts.clamp(max_v=2**31 - 1).int32()


class Categorical(_Distribution):
    """A position on the last axis, in proportion to `probs` or to `exp(logits)`."""

    _parameter_names = "probs", "logits"
    _entropy, _divergence = distributions.categorical_entropy, distributions.categorical_kl

    def __init__(self, probs: VarLike | None = None, logits: VarLike | None = None) -> None:
        given = _one_of(self, probs, logits)
        if logits is None:
            self.probs = given / given.sum(-1, keepdims=True)
            _require(self, "probs of at least 0", (given >= 0) & (self.probs >= 0))
            self.logits = record(distributions.log_of, self.probs)
        else:
            self.probs, self.logits = given.softmax(-1), given.log_softmax(-1)

    def sample(self, sample_shape: Any = ()) -> Var:
        """Positions, with `sample_shape` in front of the batch axes."""
        leading = ints("sample", sample_shape)
        drawn = multinomial(self.probs, math.prod(leading), replacement=True)
        draws_first = drawn.permute([drawn.ndim - 1, *range(drawn.ndim - 1)])
        return draws_first.reshape(leading + self.probs.shape[:-1])

    def log_prob(self, x: VarLike) -> Var:
        return record(distributions.categorical_log_prob, as_var(x).int64(), self.logits)


class OneHotCategorical(Categorical):
    """`Categorical`, with each position written as a row of zeros and a single 1."""

    def sample(self, sample_shape: Any = ()) -> Var:
        shape = ints("sample", sample_shape) + self.probs.shape
        positions = super().sample(sample_shape).reshape((*shape[:-1], 1))
        return (positions == arange(shape[-1])).cast(self.probs.dtype)

    def log_prob(self, x: VarLike) -> Var:
        return record(distributions.one_hot_log_prob, as_var(x), self.logits)


def kl_divergence(cur_dist: Any, old_dist: Any) -> Var:
    """The Kullback-Leibler divergence KL(cur_dist || old_dist), for two of one kind."""
    if type(cur_dist) is not type(old_dist) or not isinstance(cur_dist, _Distribution):
        kinds = f"{type(cur_dist).__name__} and {type(old_dist).__name__}"
        raise TypeError(f"kl_divergence takes two distributions of one kind, but got {kinds}.")
    return record(cur_dist._divergence, *cur_dist._parameters(), *old_dist._parameters())
