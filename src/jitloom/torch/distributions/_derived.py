"""Distributions that are made of others: by a function, or as a mixture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import (
    Distribution,
    Shape,
    broadcast_all,
    kl_divergence,
    summed_over_last,
)
from jitloom.torch.distributions._continuous import Cauchy, Exponential, Gamma, Normal
from jitloom.torch.distributions._discrete import Bernoulli, Categorical
from jitloom.torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    Transform,
)


class TransformedDistribution(Distribution):
    """That of a draw from `base_distribution` after `transforms`, which may broadcast it."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        self._whole = ComposeTransform(self.transforms)
        base, event_rank = base_distribution, len(base_distribution.event_shape)
        shape = self._whole.forward_shape(base._extended_shape())
        if shape != base._extended_shape():  # each element of the batch needs its own draw
            base = base.expand(shape[: len(shape) - event_rank])
        self.base_dist, self.has_rsample = base, base.has_rsample
        cut = len(shape) - max(event_rank, self._whole.event_dim)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    def sample(self, sample_shape: Shape = ()) -> Any:
        with torch.no_grad():
            return self._whole(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self._whole(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        rank, y, log_det = len(self.event_shape), value, 0
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            own = transform.log_abs_det_jacobian(x, y)
            y, log_det = x, log_det + summed_over_last(own, rank - transform.event_dim)
        base = self.base_dist.log_prob(y)
        return summed_over_last(base, rank - len(self.base_dist.event_shape)) - log_det


class Pareto(TransformedDistribution):
    """With a density from `scale` on in proportion to `x ** -(alpha + 1)`."""

    alpha = property(lambda self: self.base_dist.rate)

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, alpha = broadcast_all(scale, alpha)
        steps = ExpTransform(), AffineTransform(0, self.scale)
        super().__init__(Exponential(alpha, validate_args), steps, validate_args)


class _Folded(Distribution):
    """The absolute value of a `base_dist` that is symmetric about 0."""

    has_rsample = True
    scale = property(lambda self: self.base_dist.scale)
    mode = property(lambda self: self.base_dist.loc.clone())

    def __init__(self, base: Distribution, validate_args: bool | None) -> None:
        self.base_dist = base
        super().__init__(base.batch_shape, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.rsample(sample_shape).abs()

    def log_prob(self, value: Tensor) -> Any:
        self._require("values of at least 0", lambda: value >= 0)
        return (self.base_dist.log_prob(value) + math.log(2)).where(value >= 0, -math.inf)

    def cdf(self, value: Tensor) -> Any:
        self._require("values of at least 0", lambda: value >= 0)
        return 2 * self.base_dist.cdf(value) - 1

    def icdf(self, value: Tensor) -> Any:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Any:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The absolute value of a `Normal` with mean 0."""

    mean = property(lambda self: self.scale * math.sqrt(2 / math.pi))
    variance = property(lambda self: self.scale.square() * (1 - 2 / math.pi))

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, validate_args), validate_args)

    def _divergence_from(self, other: Any) -> Any:
        return kl_divergence(self.base_dist, other.base_dist)


class HalfCauchy(_Folded):
    """The absolute value of a `Cauchy` about 0."""

    mean = variance = property(lambda self: torch.full_like(self.scale, math.inf))

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, validate_args), validate_args)


class InverseGamma(Distribution):
    """The reciprocal of a `Gamma`."""

    has_rsample = True
    concentration = property(lambda self: self.base_dist.concentration)
    rate = property(lambda self: self.base_dist.rate)
    mean = property(
        lambda self: (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)
    )
    mode = property(lambda self: self.rate / (self.concentration + 1))

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.base_dist = Gamma(concentration, rate, validate_args)
        super().__init__(self.base_dist.batch_shape, (), validate_args)

    @property
    def variance(self) -> Any:
        shape = self.concentration
        return ((self.rate / (shape - 1)).square() / (shape - 2)).where(shape > 2, math.inf)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.rsample(sample_shape).reciprocal()

    def log_prob(self, value: Tensor) -> Any:
        self._require("positive values", lambda: value > 0)
        return self.base_dist.log_prob(value.reciprocal()) - 2 * value.log()

    def entropy(self) -> Any:
        mean_log = self.rate.log() - self.concentration.digamma()
        return self.base_dist.entropy() + 2 * mean_log


class Weibull(Distribution):
    """`scale` times a standard `Exponential` to the power `1 / concentration`."""

    has_rsample = True
    mean = property(lambda self: self._moment(1))
    variance = property(lambda self: self._moment(2) - self.mean.square())

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        super().__init__(self.scale.shape, (), validate_args)
        self._require("positive parameters", lambda: self.scale.minimum(self.concentration) > 0)

    def _moment(self, order: int) -> Any:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    def rsample(self, sample_shape: Shape = ()) -> Any:
        waits = self.scale.new_empty(self._extended_shape(sample_shape)).exponential_()
        return self.scale * waits ** (1 / self.concentration)

    def log_prob(self, value: Tensor) -> Any:
        self._require("positive values", lambda: value > 0)
        exponent = self.concentration * (value / self.scale).log()
        return (self.concentration / value).log() + exponent - exponent.exp()

    def cdf(self, value: Tensor) -> Any:
        self._require("positive values", lambda: value > 0)
        return -(-((value / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Any:
        return self.scale * (-(-value).log1p()) ** (1 / self.concentration)

    def entropy(self) -> Any:
        shape = self.concentration
        return (1 - 1 / shape) * np.euler_gamma + (self.scale / shape).log() + 1


class FisherSnedecor(Distribution):
    """The ratio of two `Chi2`s, each divided by its degrees of freedom."""

    has_rsample = True
    mean = property(lambda self: (self.df2 / (self.df2 - 2)).where(self.df2 > 2, math.nan))

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = broadcast_all(df1, df2)
        super().__init__(self.df1.shape, (), validate_args)
        self._require("positive parameters", lambda: self.df1.minimum(self.df2) > 0)

    @property
    def variance(self) -> Any:
        spread = 2 * (self.df1 + self.df2 - 2) / (self.df1 * (self.df2 - 4))
        return (self.mean.square() * spread).where(self.df2 > 4, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        above, below = (
            Gamma(df / 2, df / 2, False).rsample(sample_shape) for df in (self.df1, self.df2)
        )
        return above / below

    def log_prob(self, value: Tensor) -> Any:
        self._require("positive values", lambda: value > 0)
        a, b, odds = self.df1 / 2, self.df2 / 2, value * self.df1 / self.df2
        log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
        return a * odds.log() - (a + b) * odds.log1p() - value.log() - log_beta


class _Relaxed(Distribution):
    """A discrete distribution, whose choice a `temperature` smooths (Maddison et al., 2017)."""

    has_rsample = True
    probs = property(lambda self: self._hard.probs)
    logits = property(lambda self: self._hard.logits)
    temperature = property(lambda self: self._temperature[0])

    def __init__(
        self, hard: Distribution, temperature: Any, event_shape: Shape, validate_args: bool | None
    ) -> None:
        self._hard, self._temperature = hard, (temperature,)  # the tuple hides it from `expand`
        super().__init__(hard.batch_shape, event_shape, validate_args)

    def _gumbel_noise(self, sample_shape: Shape) -> Any:
        waits = self.logits.new_empty(self._extended_shape(sample_shape)).exponential_()
        return -waits.clamp(torch.finfo(waits.dtype).tiny).log()

    def _log_temperature(self) -> Any:
        return torch.as_tensor(self.temperature, self.logits.dtype).log()


class RelaxedBernoulli(_Relaxed):
    """Between 0 and 1. It nears a `Bernoulli` as `temperature` falls to 0."""

    def __init__(
        self,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(Bernoulli(probs, logits, validate_args), temperature, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = self._gumbel_noise(sample_shape) - self._gumbel_noise(sample_shape)
        return SigmoidTransform()((self.logits + noise) / self.temperature)

    def log_prob(self, value: Tensor) -> Any:
        self._require("values from 0 to 1", lambda: constraints.unit_interval.check(value))
        sigmoid = SigmoidTransform()
        score = sigmoid.inv(value)
        noise = score * self.temperature - self.logits
        density = sigmoid.log_abs_det_jacobian(noise, None)  # the logistic is the sigmoid's slope
        return density + self._log_temperature() - sigmoid.log_abs_det_jacobian(score, value)


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel softmax. It nears a `OneHotCategorical` as `temperature` falls to 0."""

    def __init__(
        self,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        hard = Categorical(probs, logits, validate_args)
        super().__init__(hard, temperature, hard.probs.shape[-1:], validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return ((self.logits + self._gumbel_noise(sample_shape)) / self.temperature).softmax(-1)

    def log_prob(self, value: Tensor) -> Any:
        self._require("values on the simplex", lambda: constraints.simplex.check(value))
        count, logs = self.event_shape[0], value.log()
        scores = (self.logits - logs * self.temperature).log_softmax(-1)
        return (scores - logs).sum(-1) + math.lgamma(count) + (count - 1) * self._log_temperature()


class MixtureSameFamily(Distribution):
    """`mixture_distribution` picks along the last batch axis of `component_distribution`."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        choice, parts = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical) or choice.probs.shape[-1:] != parts.batch_shape[-1:]:
            raise ShapeError(f"A mixture needs a Categorical over the last batch axis of {parts}.")
        self.mixture_distribution = choice
        self.component_distribution: Any = parts
        super().__init__(parts.batch_shape[:-1], parts.event_shape, validate_args)
        self._axis = -1 - len(self.event_shape)

    def _averaged(self, each: Tensor) -> Any:
        weights = self.mixture_distribution.probs[..., *[None] * len(self.event_shape)]
        return (weights * each).sum(self._axis)

    @property
    def mean(self) -> Any:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Any:
        parts = self.component_distribution
        return self._averaged(parts.variance + (parts.mean - self.mean.unsqueeze(self._axis)) ** 2)

    def sample(self, sample_shape: Shape = ()) -> Any:
        chosen = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        draws = self.component_distribution.sample(sample_shape)
        places = chosen[..., *[None] * -self._axis]
        return draws.take_along_dim(places, self._axis).squeeze(self._axis)

    def log_prob(self, value: Tensor) -> Any:
        each = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits).logsumexp(-1)
