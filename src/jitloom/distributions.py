"""Probability distributions, whose densities are differentiable in their parameters.

A shape given to `sample` is that of the whole result, except for the categorical distributions,
which put it in front of their batch axes.
"""

from __future__ import annotations

import math
from typing import Any

from jitloom._var.arithmetic import ternary
from jitloom._var.creation import arange, rand
from jitloom._var.recording import VarLike, as_var, ints
from jitloom._var.sampling import bernoulli, draw_shape, multinomial, normal
from jitloom._var.tensor import Var

__all__ = ["Bernoulli", "Categorical", "Normal", "OneHotCategorical", "Uniform", "kl_divergence"]

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _floats(x: VarLike) -> Var:
    x = as_var(x)
    return x if x.dtype.is_float() else x.float32()


def _weighted(weights: Var, logs: Var) -> Var:
    """`weights * logs`, where a weight of zero wins over an infinite logarithm."""
    return weights * ternary((weights == 0) & ~logs.isfinite(), 0, logs)


def _log(probs: Var) -> Var:
    """With a finite gradient at zero."""
    return ternary(probs == 0, -math.inf, ternary(probs == 0, 1, probs).log())


def _require(who: str, what: str, holds: Var) -> None:
    if not holds.all().item():
        raise ValueError(f"{who} needs {what}.")


def _one_of(who: str, probs: VarLike | None, logits: VarLike | None) -> Var:
    given = [each for each in (probs, logits) if each is not None]
    if len(given) != 1:
        raise TypeError(f"{who} takes either probs or logits.")
    return _floats(given[0])


class Normal:
    """The Gaussian with mean `mu` and standard deviation `sigma`."""

    def __init__(self, mu: VarLike, sigma: VarLike) -> None:
        self.mu, self.sigma = _floats(mu), _floats(sigma)
        _require("Normal", "a positive sigma", self.sigma > 0)

    def sample(self, sample_shape: Any = None) -> Var:
        """Gradients reach `mu` and `sigma` through the result."""
        return normal(self.mu, self.sigma, sample_shape, self.mu.dtype)

    def log_prob(self, x: VarLike) -> Var:
        return -((as_var(x) - self.mu) / self.sigma).sqr() / 2 - self.sigma.log() - _LOG_ROOT_TAU

    def entropy(self) -> Var:
        return (self.sigma.log() + (0.5 + _LOG_ROOT_TAU)).broadcast(self.mu)

    def _divergence(self, other: Normal) -> Var:
        ratio, shift = self.sigma / other.sigma, (self.mu - other.mu) / other.sigma
        return (ratio.sqr() + shift.sqr() - 1) / 2 - ratio.log()


class Uniform:
    """Equally likely from `low` up to, but without, `high`."""

    def __init__(self, low: VarLike, high: VarLike) -> None:
        self.low, self.high = _floats(low), _floats(high)
        _require("Uniform", "low < high", self.low < self.high)

    def sample(self, sample_shape: Any = None) -> Var:
        """Gradients reach `low` and `high` through the result."""
        unit = rand(draw_shape("Uniform", sample_shape, self.low, self.high), dtype=self.low.dtype)
        drawn = self.low + unit * (self.high - self.low)
        return ternary(drawn < self.high, drawn, self.low)  # rounding can reach `high`

    def log_prob(self, x: VarLike) -> Var:
        return ternary((self.low <= x) & (self.high > x), -self.entropy(), -math.inf)

    def entropy(self) -> Var:
        return (self.high - self.low).log()

    def _divergence(self, other: Uniform) -> Var:
        is_covered = (other.low <= self.low) & (other.high >= self.high)
        return ternary(is_covered, other.entropy() - self.entropy(), math.inf)


class Bernoulli:
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0."""

    def __init__(self, probs: VarLike | None = None, logits: VarLike | None = None) -> None:
        given = _one_of("Bernoulli", probs, logits)
        if logits is None:
            _require("Bernoulli", "probs from 0 to 1", (given >= 0) & (given <= 1))
            self.probs, self._complement = given, 1 - given
            self._logs = _log(self._complement), _log(given)
            self.logits = self._logs[1] - self._logs[0]
        else:
            self.probs, self._complement, self.logits = given.sigmoid(), (-given).sigmoid(), given
            self._logs = (-given).log_sigmoid(), given.log_sigmoid()

    def sample(self, sample_shape: Any = None) -> Var:
        shape = draw_shape("Bernoulli", sample_shape, self.probs)
        return bernoulli(self.probs.broadcast(shape)).stop_grad()

    def log_prob(self, x: VarLike) -> Var:
        x = _floats(x)
        return _weighted(1 - x, self._logs[0]) + _weighted(x, self._logs[1])

    def entropy(self) -> Var:
        return -_weighted(self._complement, self._logs[0]) - _weighted(self.probs, self._logs[1])

    def _divergence(self, other: Bernoulli) -> Var:
        zero, one = (own - its for own, its in zip(self._logs, other._logs, strict=True))
        return _weighted(self._complement, zero) + _weighted(self.probs, one)


class Categorical:
    """A position on the last axis, in proportion to `probs` or to `exp(logits)`."""

    def __init__(self, probs: VarLike | None = None, logits: VarLike | None = None) -> None:
        given = _one_of(type(self).__name__, probs, logits)
        if logits is None:
            self.probs = given / given.sum(-1, keepdims=True)
            _require(type(self).__name__, "probs of at least 0", (given >= 0) & (self.probs >= 0))
            self.logits = _log(self.probs)
        else:
            self.probs, self.logits = given.softmax(-1), given.log_softmax(-1)

    def sample(self, sample_shape: Any = ()) -> Var:
        leading = ints("sample", sample_shape)
        drawn = multinomial(self.probs, math.prod(leading), replacement=True)
        draws_first = drawn.permute([drawn.ndim - 1, *range(drawn.ndim - 1)])
        return draws_first.reshape(leading + self.probs.shape[:-1])

    def log_prob(self, x: VarLike) -> Var:
        positions = as_var(x).int64().broadcast(self.logits.shape[:-1]).unsqueeze(-1)
        return self.logits.broadcast(positions).gather(-1, positions).squeeze(-1)

    def entropy(self) -> Var:
        return -_weighted(self.probs, self.logits).sum(-1)

    def _divergence(self, other: Categorical) -> Var:
        return _weighted(self.probs, self.logits - other.logits).sum(-1)


class OneHotCategorical(Categorical):
    """`Categorical`, with each position written as a row of zeros and a single 1."""

    def sample(self, sample_shape: Any = ()) -> Var:
        shape = ints("sample", sample_shape) + self.probs.shape
        positions = super().sample(sample_shape).reshape((*shape[:-1], 1))
        return (positions == arange(shape[-1])).cast(self.probs.dtype)

    def log_prob(self, x: VarLike) -> Var:
        return _weighted(_floats(x), self.logits).sum(-1)


def kl_divergence(cur_dist: Any, old_dist: Any) -> Var:
    """The Kullback-Leibler divergence KL(cur_dist || old_dist), for two of one kind."""
    if type(cur_dist) is not type(old_dist) or not hasattr(cur_dist, "_divergence"):
        kinds = f"{type(cur_dist).__name__} and {type(old_dist).__name__}"
        raise TypeError(f"kl_divergence takes two distributions of one kind, but got {kinds}.")
    divergence: Var = cur_dist._divergence(old_dist)
    return divergence
