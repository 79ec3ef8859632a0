"""Distributions of whole numbers, and their kin that also take either `probs` or `logits`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import distributions as ops
from jitloom.torch._ops.random import check_weights, stream
from jitloom.torch._tensor.recording import ints, record, record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import ByFormula, Distribution, Formulas, Shape
from jitloom.torch.distributions._reals import Gamma
from jitloom.torch.distributions.constraints import dependent_property
from jitloom.torch.distributions.utils import broadcast_all, lazy_property, probs_to_logits

OF_TRIALS = {"probs": constraints.unit_interval, "logits": constraints.real}
OF_CATEGORIES = {"probs": constraints.simplex, "logits": constraints.real_vector}


def _one_of(who: object, probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError(f"{type(who).__name__} takes either probs or logits.")
    given = logits if probs is None else probs
    return given if isinstance(given, Tensor) else broadcast_all(given)[0]


class _ByProbsOrLogits(ByFormula):
    """The one that was not given is computed when it is read."""

    probs: Any
    logits: Any
    _has_logits = False
    _batched: ClassVar[tuple[str, ...]] = "probs", "logits"
    _param = property(lambda self: self.logits if self._has_logits else self.probs)
    param_shape = property(lambda self: self._param.shape)


class _OfTrials(_ByProbsOrLogits):
    arg_constraints: Any = OF_TRIALS
    probs = lazy_property(lambda self: self.logits.sigmoid())
    logits = lazy_property(lambda self: probs_to_logits(self.probs, is_binary=True))

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        given, self._has_logits = _one_of(self, probs, logits), probs is None
        setattr(self, "logits" if self._has_logits else "probs", given)
        super().__init__(given.shape, (), validate_args)

    def _operands(self) -> Sequence[Tensor]:
        """The log-probabilities of failure and of success."""
        return record_all(ops.bernoulli_logs, self._param, is_logits=self._has_logits)


class Bernoulli(_OfTrials):
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0."""

    support, has_enumerate_support = constraints.boolean, True
    _formulas = Formulas(ops.bernoulli_log_prob, ops.bernoulli_entropy, ops.bernoulli_kl)
    mean = property(lambda self: self.probs)
    variance = property(lambda self: self.probs * (1 - self.probs))

    @property
    def mode(self) -> Any:
        return self.probs.detach().round().masked_fill(self.probs == 0.5, math.nan)

    def log_prob(self, value: Tensor) -> Any:
        """From `logits`, so that it is finite also where `probs` is 0 or 1."""
        logs = record_all(ops.bernoulli_logs, self.logits, is_logits=True)
        return record(ops.bernoulli_log_prob, self._checked(value), *logs)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def enumerate_support(self, expand: bool = True) -> Any:
        return self._over_batch(torch.arange(2, dtype=self._param.dtype), expand)


class ContinuousBernoulli(_OfTrials):
    """From 0 to 1, with a density in proportion to `exp(logits * x)`.

    Its formulas cancel near even odds, so they are taken in float64, and as series where `probs`
    is within `lims`.
    """

    support, has_rsample = constraints.unit_interval, True

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        super().__init__(probs, logits, validate_args)

    def _measure(self, exact: Any, series: Any) -> Any:
        """Both are functions of the logits."""
        is_near = (self.probs > self._lims[0]) & (self.probs <= self._lims[1])
        wide = self.logits.double()
        return series(wide).where(is_near, exact(wide.where(~is_near, 1))).to(self.logits.dtype)

    @property
    def _log_integral(self) -> Any:
        return self._measure(
            lambda t: t.clamp(0) + (-(-t.abs()).expm1() / t.abs()).log(),
            lambda t: t / 2 + t**2 / 24 - t**4 / 2880,
        )

    @property
    def mean(self) -> Any:
        return self._measure(
            lambda t: (1 + 1 / (t / 2).tanh()) / 2 - 1 / t, lambda t: 0.5 + t / 12 - t**3 / 720
        )

    @property
    def variance(self) -> Any:
        return self._measure(
            lambda t: t**-2 + (1 - (t / 2).tanh() ** -2) / 4,
            lambda t: 1 / 12 - t**2 / 240 + t**4 / 6048,
        )

    def _mirrored(self, falling: Any, series: Any, value: Any) -> Any:
        """A function from 0 to 1, by its formula for negative logits, which cannot overflow."""
        x = value.double()

        def exact(t: Any) -> Any:
            y = falling(-t.abs(), x.where(t < 0, 1 - x))
            return y.where(t < 0, 1 - y)

        return self._measure(exact, lambda t: series(t, x))

    def cdf(self, value: Tensor) -> Any:
        return self._mirrored(
            lambda t, x: (t * x).expm1() / t.expm1(),
            lambda t, x: x + t * x * (x - 1) * (1 / 2 + t * (2 * x - 1) / 12),
            self._checked(value).clamp(0, 1),
        )

    def icdf(self, value: Tensor) -> Any:
        return self._mirrored(
            lambda t, x: ((x * t.expm1()).log1p() / t).clamp(max=1),
            lambda t, x: x + t * x * (1 - x) * (1 / 2 + t * (1 - 2 * x) / 6),
            value,
        )

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.icdf(torch.rand(self._extended_shape(sample_shape), dtype=self._param.dtype))

    def log_prob(self, value: Tensor) -> Any:
        return self.logits * self._checked(value) - self._log_integral

    def entropy(self) -> Any:
        return self._log_integral - self.logits * self.mean


class Geometric(_OfTrials):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer
    _formulas = Formulas(ops.geometric_log_prob, ops.geometric_entropy, ops.geometric_kl)
    mean = property(lambda self: 1 / self.probs - 1)
    mode = property(lambda self: self._param.new_zeros(self.batch_shape))
    variance = property(lambda self: self.mean / self.probs)

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if probs is not None:
            self._require("positive probs", lambda: self.probs > 0)

    def sample(self, sample_shape: Shape = ()) -> Any:
        unit = torch.rand(self._extended_shape(sample_shape), dtype=self._param.dtype)
        return record(ops.geometric_count, unit, self._operands()[0].detach())


class _OfCategories(_ByProbsOrLogits):
    arg_constraints, has_enumerate_support, _is_one_hot = OF_CATEGORIES, True, False
    _formulas = Formulas(ops.one_hot_log_prob, ops.categorical_entropy, ops.categorical_kl)
    probs = lazy_property(lambda self: self.logits.softmax(-1))
    logits = lazy_property(lambda self: probs_to_logits(self.probs))
    _num_events = property(lambda self: self.param_shape[-1])
    _is_validated = False

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        given, self._has_logits = _one_of(self, probs, logits), probs is None
        if given.ndim < 1:
            raise ShapeError(f"{type(self).__name__} needs an axis of categories.")
        if self._has_logits:
            self.logits = given.log_softmax(-1)
        else:
            self.probs = given / given.sum(-1, keepdim=True)
        event_shape = given.shape[-1:] if self._is_one_hot else ()
        super().__init__(given.shape[:-1], event_shape, validate_args)
        self._is_validated = self._validate_args

    def _operands(self) -> Sequence[Tensor]:
        return self.probs, self.logits if self._has_logits else record(ops.log_of, self.probs)

    def sample(self, sample_shape: Shape = ()) -> Any:
        probs, leading = self.probs, ints("sample", sample_shape)
        if not self._is_validated:
            check_weights(probs)
        drawn = stream(math.prod(leading) * math.prod(self._batch_shape))
        return record(ops.categorical_sample, *drawn, probs, leading=leading, dtype=INT64)


class Categorical(_OfCategories):
    """A position on the last axis, in proportion to `probs` or to `exp(logits)`."""

    mean = variance = property(lambda self: self._param.new_full(self.batch_shape, math.nan))
    mode = property(lambda self: self.probs.argmax(-1))

    @dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self._num_events - 1)

    def log_prob(self, value: Tensor) -> Any:
        return record(ops.categorical_log_prob, self._checked(value).long(), self.logits)

    def enumerate_support(self, expand: bool = True) -> Any:
        return self._over_batch(torch.arange(self._num_events), expand)


class OneHotCategorical(_OfCategories):
    """`Categorical`, with each position written as a row of zeros and a single 1."""

    support, _is_one_hot = constraints.one_hot, True
    mean = property(lambda self: self.probs)
    mode = property(lambda self: self._rows(self.probs.argmax(-1)))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def _rows(self, positions: Any) -> Any:
        return (positions.unsqueeze(-1) == torch.arange(self._num_events)).to(self._param.dtype)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self._rows(super().sample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        return record(ops.one_hot_log_prob, self._checked(value), self.logits)

    def enumerate_support(self, expand: bool = True) -> Any:
        return self._over_batch(self._rows(torch.arange(self._num_events)), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its `rsample` is a sample that has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Distribution):
    """How often each category comes up in `total_count` draws."""

    arg_constraints, _batched = OF_CATEGORIES, ("_single",)
    probs = lazy_property(lambda self: self._single.probs)
    logits = lazy_property(lambda self: self._single.logits)
    param_shape = property(lambda self: self._single.param_shape)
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
        super().__init__(self._single.batch_shape, self.param_shape[-1:], validate_args)

    @dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Any:
        return constraints.multinomial(self.total_count)

    def sample(self, sample_shape: Shape = ()) -> Any:
        drawn = self._single.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = drawn.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, drawn, torch.ones_like(drawn)).to(self.probs.dtype)

    def log_prob(self, value: Tensor) -> Any:
        value = self._checked(value).to(self.logits.dtype)
        powers = self.logits.where(value != 0, 0) * value
        return (value.sum(-1) + 1).lgamma() + (powers - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Any:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each.enumerate_support(expand=False)
        factorials = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        in_order = self.total_count * self._single.entropy()
        return in_order - math.lgamma(self.total_count + 1) + factorials


class Poisson(ByFormula):
    """The number of events where `rate` are expected."""

    arg_constraints, support = {"rate": constraints.nonnegative}, constraints.nonnegative_integer
    _formulas, _batched = Formulas(ops.poisson_log_prob, None, ops.poisson_kl), ("rate",)
    mean = variance = property(lambda self: self.rate)
    mode = property(lambda self: self.rate.floor())

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, (), validate_args)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return torch.poisson(self.rate.expand(self._extended_shape(sample_shape)))


class _OfCountedTrials(_OfTrials):
    _batched = "total_count", "probs", "logits"

    def __init__(
        self,
        total_count: Any = 1,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        given, total_count = broadcast_all(_one_of(self, probs, logits), total_count)
        probs, logits = (None, given) if probs is None else (given, None)
        self.total_count = total_count.to(given.dtype)
        super().__init__(probs, logits, validate_args)

    def _operands(self) -> Sequence[Tensor]:
        return self.total_count, *super()._operands()


class Binomial(_OfCountedTrials):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **OF_TRIALS}
    _formulas, has_enumerate_support = Formulas(ops.binomial_log_prob), True
    mean = property(lambda self: self.total_count * self.probs)
    mode = property(lambda self: (self.mean + self.probs).floor().minimum(self.total_count))
    variance = property(lambda self: self.mean * (1 - self.probs))

    @dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self.total_count)

    def sample(self, sample_shape: Shape = ()) -> Any:
        shape = self._extended_shape(sample_shape)
        return torch.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    def enumerate_support(self, expand: bool = True) -> Any:
        least, most = self.total_count.aminmax()
        if least != most:
            raise self._lacks("enumerate_support for a total_count that varies over the batch")
        return self._over_batch(torch.arange(int(most) + 1, dtype=most.dtype), expand)

    def entropy(self) -> Any:
        logs = self.log_prob(self.enumerate_support(expand=False)).movedim(0, -1)
        return record(ops.categorical_entropy, logs.exp(), logs)


class NegativeBinomial(_OfCountedTrials):
    """The number of successes before `total_count` failures."""

    arg_constraints = OF_TRIALS | {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
    }
    support, _formulas = constraints.nonnegative_integer, Formulas(ops.negative_binomial_log_prob)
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

    def sample(self, sample_shape: Shape = ()) -> Any:
        rates = Gamma(self.total_count, (-self.logits).exp(), validate_args=False)
        return torch.poisson(rates.sample(sample_shape))
