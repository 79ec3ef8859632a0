"""Distributions of whole numbers. Each takes either `probs` or `logits`."""

from __future__ import annotations

import math
import operator
from typing import Any, ClassVar

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import distributions as ops
from jitloom.torch._tensor.recording import record, record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import (
    ByFormula,
    Distribution,
    Formulas,
    Shape,
    broadcast_all,
)
from jitloom.torch.distributions._continuous import Gamma


def _one_of(who: object, probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError(f"{type(who).__name__} takes either probs or logits.")
    return broadcast_all(logits if probs is None else probs)[0]


def _clamp_probs(probs: Any) -> Any:
    """As in PyTorch, so that `logits` and `log_prob` are finite."""
    margin = torch.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def _is_count(value: Any, limit: Any) -> Any:
    return constraints.nonnegative_integer.check(value) & (value < limit)


class _OfTrials(ByFormula):
    _parameter_names: ClassVar[tuple[str, ...]] = "_log_failure", "_log_success"

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        given, is_logits = _one_of(self, probs, logits), probs is None
        super().__init__(given.shape, (), validate_args)
        self.probs = given.sigmoid() if is_logits else given
        self._require("probs from 0 to 1", lambda: (self.probs >= 0) & (self.probs <= 1))
        logs = record_all(ops.bernoulli_logs, given, is_logits=is_logits)
        self._log_failure, self._log_success = logs
        self.logits = given if is_logits else _clamp_probs(given).logit()


class Bernoulli(_OfTrials):
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0."""

    _formulas = Formulas(ops.bernoulli_log_prob, ops.bernoulli_entropy, ops.bernoulli_kl)
    mean = property(lambda self: self.probs)
    variance = property(lambda self: self.probs * (1 - self.probs))

    def _supports(self, value: Any) -> Any:
        return constraints.boolean.check(value)

    def log_prob(self, value: Tensor) -> Any:
        """From `logits`, so that it is finite also where `probs` is 0 or 1."""
        logs = record_all(ops.bernoulli_logs, self.logits, is_logits=True)
        return record(ops.bernoulli_log_prob, self._checked(value), *logs)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()


class Geometric(_OfTrials):
    """The number of failures before the first success."""

    _formulas = Formulas(ops.geometric_log_prob, ops.geometric_entropy, ops.geometric_kl)
    mean = property(lambda self: 1 / self.probs - 1)
    variance = property(lambda self: self.mean / self.probs)

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self._require("positive probs", lambda: (self.probs > 0) | (probs is None))

    def _supports(self, value: Any) -> Any:
        return _is_count(value, math.inf)

    def sample(self, sample_shape: Shape = ()) -> Any:
        unit = torch.rand(self._extended_shape(sample_shape), dtype=self.probs.dtype)
        return record(ops.geometric_count, unit, self._log_failure.detach())


class _OfCategories(ByFormula):
    _parameter_names = "probs", "_logs"
    _is_one_hot = False
    param_shape = property(lambda self: self.probs.shape)

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        given = _one_of(self, probs, logits)
        if given.ndim < 1:
            raise ShapeError(f"{type(self).__name__} needs an axis of categories.")
        event_shape = given.shape[-1:] if self._is_one_hot else ()
        super().__init__(given.shape[:-1], event_shape, validate_args)
        if probs is None:
            self.probs, self.logits = given.softmax(-1), given.log_softmax(-1)
            self._logs = self.logits
        else:
            self.probs = given / given.sum(-1, keepdim=True)
            self.logits = _clamp_probs(self.probs).log()
            self._logs = record(ops.log_of, self.probs)
        self._require("probabilities of at least 0, and no NaN", lambda: self.probs >= 0)

    def sample(self, sample_shape: Shape = ()) -> Any:
        rows = self.probs.detach().reshape(-1, self.probs.shape[-1])
        drawn = rows.multinomial(math.prod(sample_shape), replacement=True)
        return drawn.T.reshape((*sample_shape, *self.batch_shape))


_BY_CATEGORY = Formulas(ops.one_hot_log_prob, ops.categorical_entropy, ops.categorical_kl)


class Categorical(_OfCategories):
    """A position on the last axis, in proportion to `probs` or to `exp(logits)`."""

    _formulas = _BY_CATEGORY
    mode = property(lambda self: self.probs.argmax(-1))

    def _supports(self, value: Any) -> Any:
        return _is_count(value, self.probs.shape[-1])

    def log_prob(self, value: Tensor) -> Any:
        positions, logits = broadcast_all(self._checked(value).long().unsqueeze(-1), self.logits)
        return logits.gather(-1, positions[..., :1]).squeeze(-1)


class OneHotCategorical(_OfCategories):
    """`Categorical`, with each position written as a row of zeros and a single 1."""

    _formulas, _is_one_hot = _BY_CATEGORY, True
    mean = property(lambda self: self.probs)
    mode = property(lambda self: self._rows(self.probs.argmax(-1)))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def _rows(self, positions: Any) -> Any:
        return (positions.unsqueeze(-1) == torch.arange(*self.event_shape)).to(self.probs.dtype)

    def _supports(self, value: Any) -> Any:
        return _is_count(value, 2).all(-1) & (value.sum(-1) == 1)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self._rows(super().sample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        return record(ops.one_hot_log_prob, self._checked(value), self.logits)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its `rsample` is a sample that has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Distribution):
    """How often each category comes up in `total_count` draws."""

    probs = property(lambda self: self._single.probs)
    logits = property(lambda self: self._single.logits)
    mean = property(lambda self: self.probs * self.total_count)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def __init__(
        self,
        total_count: int = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        self.total_count = operator.index(total_count)
        self._single = Categorical(probs, logits, validate_args)
        super().__init__(self._single.batch_shape, self.probs.shape[-1:], validate_args)

    def sample(self, sample_shape: Shape = ()) -> Any:
        drawn = self._single.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = drawn.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, drawn, torch.ones_like(drawn)).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Any:
        self._require(
            "counts of at least 0, and of at most total_count in all",
            lambda: (value >= 0).all(-1) & (value.sum(-1) <= self.total_count),
        )
        powers = self.logits.where(value != 0, 0) * value
        return (value.sum(-1) + 1).lgamma() + (powers - (value + 1).lgamma()).sum(-1)


class Poisson(ByFormula):
    """The number of events where `rate` are expected."""

    _parameter_names = ("rate",)
    _formulas = Formulas(ops.poisson_log_prob, None, ops.poisson_kl)
    mean = variance = property(lambda self: self.rate)

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)
        self._require("a rate of at least 0", lambda: self.rate >= 0)

    def _supports(self, value: Any) -> Any:
        return _is_count(value, math.inf)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return torch.poisson(self.rate.expand(self._extended_shape(sample_shape)))


class _OfCountedTrials(_OfTrials):
    _parameter_names = "total_count", *_OfTrials._parameter_names

    def __init__(
        self,
        total_count: Any = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        given, total_count = broadcast_all(_one_of(self, probs, logits), total_count)
        probs, logits = (None, given) if probs is None else (given, None)
        super().__init__(probs, logits, validate_args)
        self.total_count = total_count.to(given.dtype)


class Binomial(_OfCountedTrials):
    """The number of successes in `total_count` trials."""

    _formulas = Formulas(ops.binomial_log_prob)
    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def _supports(self, value: Any) -> Any:
        return _is_count(value, self.total_count + 1)

    def sample(self, sample_shape: Shape = ()) -> Any:
        shape = self._extended_shape(sample_shape)
        return torch.binomial(self.total_count.expand(shape), self.probs.expand(shape))


class NegativeBinomial(_OfCountedTrials):
    """The number of successes before `total_count` failures."""

    _formulas = Formulas(ops.negative_binomial_log_prob)
    mean = property(lambda self: self.total_count * self.logits.exp())
    variance = property(lambda self: self.mean / (-self.logits).sigmoid())
    mode = property(lambda self: ((self.total_count - 1) * self.logits.exp()).floor().clamp(0))

    def __init__(
        self,
        total_count: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)
        self._require("a total_count of at least 0", lambda: self.total_count >= 0)
        self._require("probs below 1", lambda: (self.probs < 1) | (probs is None))

    def _supports(self, value: Any) -> Any:
        return _is_count(value, math.inf)

    def sample(self, sample_shape: Shape = ()) -> Any:
        rates = Gamma(self.total_count, (-self.logits).exp(), validate_args=False)
        return torch.poisson(rates.sample(sample_shape))
