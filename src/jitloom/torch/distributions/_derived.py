"""Distributions that are made of others: by a function, or as a mixture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import Distribution, Independent, Shape
from jitloom.torch.distributions._discrete import OF_CATEGORIES, OF_TRIALS, Bernoulli, Categorical
from jitloom.torch.distributions._reals import (
    Cauchy,
    Exponential,
    Gamma,
    Normal,
    log_beta,
)
from jitloom.torch.distributions.constraints import dependent_property, positive, real
from jitloom.torch.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    PowerTransform,
    SigmoidTransform,
    StickBreakingTransform,
    Transform,
    _inside_unit_interval,
    _log_slope_of_sigmoid,
    _of_rank,
    _rank_change,
)
from jitloom.torch.distributions.utils import (
    _as_tensor,
    _sum_rightmost,
    broadcast_all,
    lazy_property,
)


class TransformedDistribution(Distribution):
    """That of a draw from `base_distribution` after `transforms`, which may broadcast it."""

    arg_constraints: Any = {}
    has_rsample = lazy_property(lambda self: self.base_dist.has_rsample)
    _batched: ClassVar[tuple[str, ...]] = ("base_dist",)
    _whole = property(lambda self: ComposeTransform(self.transforms))

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        base, whole = base_distribution, self._whole
        event_rank, needed = len(base.event_shape), whole.domain.event_dim
        drawn = base.batch_shape + base.event_shape
        if len(drawn) < needed:
            raise ShapeError(f"These transforms need {needed} axes, but a draw is {list(drawn)}.")
        shape = whole.forward_shape(drawn)
        if (broadcast := whole.inverse_shape(shape)) != drawn:  # each needs a draw of its own
            base = base.expand(broadcast[: len(broadcast) - event_rank])
        self.base_dist = Independent(base, needed - event_rank) if needed > event_rank else base
        cut = len(shape) - max(event_rank, needed) - _rank_change(whole)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @dependent_property(is_discrete=False)
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        return _of_rank(self.transforms[-1].codomain, len(self.event_shape))

    def sample(self, sample_shape: Shape = ()) -> Any:
        with torch.no_grad():
            return self._whole(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self._whole(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        rank, y, log_det = len(self.event_shape), self._checked(value), 0
        for transform in reversed(self.transforms):
            x, rank = transform.inv(y), rank - _rank_change(transform)
            own = transform.log_abs_det_jacobian(x, y)
            y, log_det = x, log_det + _sum_rightmost(own, rank - transform.domain.event_dim)
        base = self.base_dist.log_prob(y)
        return _sum_rightmost(base, rank - len(self.base_dist.event_shape)) - log_det

    def _oriented(self, probability: Any) -> Any:
        sign = self._whole.sign
        return (1 - sign) / 2 + sign * probability

    def cdf(self, value: Tensor) -> Any:
        return self._oriented(self.base_dist.cdf(self._whole.inv(value)))

    def icdf(self, value: Tensor) -> Any:
        return self._whole(self.base_dist.icdf(self._oriented(value)))


class LogNormal(TransformedDistribution):
    """The exponential of a `Normal`."""

    arg_constraints, support = {"loc": real, "scale": positive}, positive
    has_rsample, transforms = True, [ExpTransform()]
    loc = property(lambda self: self.base_dist.loc)
    scale = property(lambda self: self.base_dist.scale)
    mean = property(lambda self: (self.loc + self.scale.square() / 2).exp())
    mode = property(lambda self: (self.loc - self.scale.square()).exp())
    variance = property(lambda self: self.scale.square().expm1() * self.mean.square())

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), self.transforms, validate_args)

    def entropy(self) -> Any:
        return self.base_dist.entropy() + self.loc


class LogisticNormal(TransformedDistribution):
    """A `Normal` vector of n, taken onto the simplex of n + 1 by stick-breaking."""

    arg_constraints, support = {"loc": real, "scale": positive}, constraints.simplex
    has_rsample = True
    loc = property(lambda self: self.base_dist.base_dist.loc)
    scale = property(lambda self: self.base_dist.base_dist.scale)

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        base = Normal(*torch.atleast_1d(*broadcast_all(loc, scale)), False)  # type: ignore[call-arg]
        super().__init__(base, StickBreakingTransform(), validate_args)


class Pareto(TransformedDistribution):
    """With a density from `scale` on in proportion to `x ** -(alpha + 1)`."""

    arg_constraints = {"alpha": positive, "scale": positive}
    has_rsample, _batched = True, ("base_dist", "scale")
    alpha = property(lambda self: self.base_dist.rate)
    mean = property(lambda self: self.scale * self.alpha / (self.alpha - 1).clamp(0))
    mode = property(lambda self: self.scale)
    variance = property(lambda self: self.mean.square() / (self.alpha * (self.alpha - 2).clamp(0)))

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, alpha = broadcast_all(scale, alpha)
        steps = ExpTransform(), AffineTransform(0, self.scale)
        super().__init__(Exponential(alpha, False), steps, validate_args)

    @dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.greater_than_eq(self.scale)

    def entropy(self) -> Any:
        return (self.scale / self.alpha).log() + 1 / self.alpha + 1


class _Folded(TransformedDistribution):
    """The absolute value of a `base_dist` that is symmetric about 0."""

    arg_constraints, support = {"scale": positive}, constraints.nonnegative
    has_rsample, transforms = True, [AbsTransform()]
    scale = property(lambda self: self.base_dist.scale)
    mode = property(lambda self: self.base_dist.loc.clone())

    def log_prob(self, value: Tensor) -> Any:
        unfolded = self.base_dist.log_prob(self._checked(value))
        return (unfolded + math.log(2)).where(value >= 0, -math.inf)

    def cdf(self, value: Tensor) -> Any:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Any:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Any:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The absolute value of a `Normal` with mean 0."""

    mean = property(lambda self: self.scale * math.sqrt(2 / math.pi))
    variance = property(lambda self: self.scale.square() * (1 - 2 / math.pi))

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Normal(0, scale, False), self.transforms, validate_args)


class HalfCauchy(_Folded):
    """The absolute value of a `Cauchy` about 0."""

    mean = variance = property(lambda self: torch.full_like(self.scale, math.inf))

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(Cauchy(0, scale, False), self.transforms, validate_args)


class InverseGamma(TransformedDistribution):
    """The reciprocal of a `Gamma`."""

    arg_constraints, support = {"concentration": positive, "rate": positive}, positive
    has_rsample = True
    transforms: Any = lazy_property(lambda self: [PowerTransform(-1.0)])
    concentration = property(lambda self: self.base_dist.concentration)
    rate = property(lambda self: self.base_dist.rate)
    mean = property(
        lambda self: (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)
    )
    mode = property(lambda self: self.rate / (self.concentration + 1))

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(Gamma(concentration, rate, False), self.transforms, validate_args)

    @property
    def variance(self) -> Any:
        shape = self.concentration
        return ((self.rate / (shape - 1)).square() / (shape - 2)).where(shape > 2, math.inf)

    def entropy(self) -> Any:
        mean_log = self.rate.log() - self.concentration.digamma()
        return self.base_dist.entropy() + 2 * mean_log


class _ByQuantiles(Distribution):
    """One that is drawn through its `icdf`, and has a formula for each `_moment`."""

    has_rsample = True
    mean = property(lambda self: self._moment(1))
    variance = property(lambda self: self._moment(2) - self.mean.square())

    def rsample(self, sample_shape: Shape = ()) -> Any:
        dtype = getattr(self, self._batched[0]).dtype
        unit = torch.rand(self._extended_shape(sample_shape), dtype=dtype)
        return self.icdf(unit.clamp(torch.finfo(dtype).eps / 2))


class Weibull(_ByQuantiles):
    """`scale` times a standard `Exponential` to the power `1 / concentration`."""

    arg_constraints, support = {"scale": positive, "concentration": positive}, positive
    _batched = "scale", "concentration"
    mode = property(
        lambda self: self.scale * (1 - 1 / self.concentration) ** (1 / self.concentration)
    )

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        super().__init__(self.scale.shape, (), validate_args)

    def _moment(self, order: int) -> Any:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    def log_prob(self, value: Tensor) -> Any:
        exponent = self.concentration * (self._checked(value) / self.scale).log()
        return (self.concentration / value).log() + exponent - exponent.exp()

    def cdf(self, value: Tensor) -> Any:
        return -(-((self._checked(value) / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Any:
        return self.scale * (-(-value).log1p()) ** (1 / self.concentration)

    def entropy(self) -> Any:
        shape = self.concentration
        return (1 - 1 / shape) * np.euler_gamma + (self.scale / shape).log() + 1


class Kumaraswamy(_ByQuantiles):
    """From 0 to 1, where `1 - cdf(x)` is `(1 - x ** concentration1) ** concentration0`."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support, _batched = constraints.unit_interval, ("concentration1", "concentration0")

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, (), validate_args)

    def _moment(self, order: int) -> Any:
        a, b = self.concentration1, self.concentration0
        return b * log_beta(1 + order / a, b).exp()

    @property
    def mode(self) -> Any:
        a, b = self.concentration1, self.concentration0
        return (((a - 1) / (a * b - 1)) ** (1 / a)).where(a.minimum(b) >= 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return _inside_unit_interval(super().rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        a, b, x = self.concentration1, self.concentration0, self._checked(value)
        return (a * b).log() + torch.xlogy(a - 1, x) + torch.xlogy(b - 1, -(a * x.log()).expm1())

    def cdf(self, value: Tensor) -> Any:
        powers = self._checked(value) ** self.concentration1
        return -(self.concentration0 * (-powers).log1p()).expm1()

    def icdf(self, value: Tensor) -> Any:
        return (-((-value).log1p() / self.concentration0).expm1()) ** (1 / self.concentration1)

    def entropy(self) -> Any:
        a, b = self.concentration1, self.concentration0
        harmonic = (b + 1).digamma() + np.euler_gamma
        return 1 - 1 / b + (1 - 1 / a) * harmonic - (a * b).log()


class _Relaxed(Distribution):
    """A discrete distribution, whose choice a `temperature` smooths (Maddison et al., 2017)."""

    has_rsample, _batched = True, ("_hard",)
    probs = lazy_property(lambda self: self._hard.probs)
    logits = lazy_property(lambda self: self._hard.logits)
    param_shape = property(lambda self: self._hard.param_shape)
    temperature = property(lambda self: self._temperature[0])
    _hard_kind: ClassVar[Any]

    def __init__(
        self,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        self._hard = hard = self._hard_kind(probs, logits, validate_args)
        self._temperature = (temperature,)
        super().__init__(hard.batch_shape, hard.param_shape[len(hard.batch_shape) :], validate_args)

    def _gumbel_noise(self, sample_shape: Shape) -> Any:
        waits = self.logits.new_empty(self._extended_shape(sample_shape)).exponential_()
        return -waits.clamp(torch.finfo(waits.dtype).tiny).log()

    def _log_temperature(self) -> Any:
        return _as_tensor(self.temperature, self.logits.dtype).log()


class LogitRelaxedBernoulli(_Relaxed):
    """The logit of a `RelaxedBernoulli`."""

    arg_constraints, support, _hard_kind = OF_TRIALS, real, Bernoulli

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = self._gumbel_noise(sample_shape) - self._gumbel_noise(sample_shape)
        return (self.logits + noise) / self.temperature

    def log_prob(self, value: Tensor) -> Any:
        noise = self._checked(value) * self.temperature - self.logits
        return _log_slope_of_sigmoid(noise) + self._log_temperature()  # the logistic's density


class ExpRelaxedCategorical(_Relaxed):
    """The logarithm of a `RelaxedOneHotCategorical`."""

    arg_constraints, support, _hard_kind = OF_CATEGORIES, constraints.real_vector, Categorical

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return ((self.logits + self._gumbel_noise(sample_shape)) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Any:
        count = self.event_shape[0]
        scores = (self.logits - self._checked(value) * self.temperature).log_softmax(-1)
        return scores.sum(-1) + math.lgamma(count) + (count - 1) * self._log_temperature()


class _SquashedRelaxed(TransformedDistribution):
    has_rsample, _batched = True, ("base_dist", "_hard")
    probs = lazy_property(lambda self: self.base_dist.probs)
    logits = lazy_property(lambda self: self.base_dist.logits)
    temperature = property(lambda self: self.base_dist.temperature)
    _base_kind: ClassVar[Any]

    def __init__(
        self,
        temperature: Any,
        probs: Any = None,
        logits: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        base = self._base_kind(temperature, probs, logits, validate_args)
        super().__init__(base, self.transforms, validate_args)

    @lazy_property
    def base_dist(self) -> Any:
        """Older pickles hold its parts."""
        logits = self._stored("_hard").logits
        return self._base_kind(*self._stored("_temperature"), logits=logits)


class RelaxedBernoulli(_SquashedRelaxed):
    """Between 0 and 1. It nears a `Bernoulli` as `temperature` falls to 0."""

    arg_constraints, support = OF_TRIALS, constraints.unit_interval
    transforms, _base_kind = [SigmoidTransform()], LogitRelaxedBernoulli


class RelaxedOneHotCategorical(_SquashedRelaxed):
    """The Gumbel softmax. It nears a `OneHotCategorical` as `temperature` falls to 0."""

    arg_constraints, support = OF_CATEGORIES, constraints.simplex
    transforms, _base_kind = [ExpTransform()], ExpRelaxedCategorical


class MixtureSameFamily(Distribution):
    """`mixture_distribution` picks along the last batch axis of `component_distribution`."""

    arg_constraints, _batched = {}, ("mixture_distribution", "component_distribution")

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        choice, parts = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical) or choice.param_shape[-1:] != parts.batch_shape[-1:]:
            raise ShapeError(f"A mixture needs a Categorical over the last batch axis of {parts}.")
        self.mixture_distribution = choice
        self.component_distribution: Any = parts
        super().__init__(parts.batch_shape[:-1], parts.event_shape, validate_args)
        self._axis = -1 - len(self.event_shape)

    @dependent_property
    def support(self) -> Any:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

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

    def cdf(self, value: Tensor) -> Any:
        return self._averaged(self.component_distribution.cdf(value.unsqueeze(self._axis)))

    def log_prob(self, value: Tensor) -> Any:
        each = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits).logsumexp(-1)
