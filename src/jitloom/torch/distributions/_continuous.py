"""Distributions of real numbers, and of points on a simplex."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import distributions
from jitloom._engine.ops import special as incomplete_gamma
from jitloom.torch import special
from jitloom.torch._generator import stream
from jitloom.torch._on_host import on_host
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import (
    ByFormula,
    Distribution,
    Formulas,
    Shape,
    as_tensor,
    broadcast_all,
    kl_divergence,
)


class Normal(ByFormula):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    has_rsample, _parameter_names = True, ("loc", "scale")
    _formulas = Formulas(
        distributions.normal_log_prob, distributions.normal_entropy, distributions.normal_kl
    )
    mean = mode = property(lambda self: self.loc)
    stddev = property(lambda self: self.scale)
    variance = property(lambda self: self.scale.square())

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require("a positive scale and no NaN", lambda: (self.scale > 0) & ~self.loc.isnan())

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype)
        return self.loc + noise * self.scale

    def cdf(self, value: Tensor) -> Any:
        return special.ndtr((self._checked(value) - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Any:
        return self.loc + self.scale * special.ndtri(value)


class LogNormal(Distribution):
    """The exponential of a `Normal`."""

    has_rsample = True
    loc = property(lambda self: self.base_dist.loc)
    scale = property(lambda self: self.base_dist.scale)
    mean = property(lambda self: (self.loc + self.scale.square() / 2).exp())
    mode = property(lambda self: (self.loc - self.scale.square()).exp())
    variance = property(lambda self: self.scale.square().expm1() * self.mean.square())

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.base_dist = Normal(loc, scale, validate_args)
        super().__init__(self.base_dist.batch_shape, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.rsample(sample_shape).exp()

    def log_prob(self, value: Tensor) -> Any:
        self._require("positive values", lambda: value > 0)
        return self.base_dist.log_prob(value.log()) - value.log()

    def entropy(self) -> Any:
        return self.base_dist.entropy() + self.loc

    def _divergence_from(self, other: Any) -> Any:
        return kl_divergence(self.base_dist, other.base_dist)


class Uniform(ByFormula):
    """Equally likely from `low` up to, but without, `high`."""

    has_rsample, _parameter_names = True, ("low", "high")
    _formulas = Formulas(
        distributions.uniform_log_prob, distributions.uniform_entropy, distributions.uniform_kl
    )
    mean = property(lambda self: (self.low + self.high) / 2)
    variance = property(lambda self: (self.high - self.low).square() / 12)

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._require("low < high", lambda: self.low < self.high)

    def _supports(self, value: Any) -> Any:
        return (self.low <= value) & (value <= self.high)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.icdf(torch.rand(self._extended_shape(sample_shape), dtype=self.low.dtype))

    def cdf(self, value: Tensor) -> Any:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Any:
        return self.low + value * (self.high - self.low)


def _standard_gamma(shapes: Tensor) -> Any:
    least = torch.finfo(shapes.dtype).tiny
    return on_host(incomplete_gamma.STANDARD_GAMMA, shapes, stream=stream(1), least=least)[0]


class Gamma(ByFormula):
    """With a density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    has_rsample, _parameter_names = True, ("concentration", "rate")
    _formulas = Formulas(
        distributions.gamma_log_prob, distributions.gamma_entropy, distributions.gamma_kl
    )
    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: record(distributions.gamma_mode, self.concentration, self.rate))
    variance = property(lambda self: self.mean / self.rate)

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)
        self._require("positive parameters", lambda: self.concentration.minimum(self.rate) > 0)

    def _supports(self, value: Any) -> Any:
        return value >= 0

    def log_prob(self, value: Tensor) -> Any:
        return super().log_prob(as_tensor(value, self.rate.dtype))

    def rsample(self, sample_shape: Shape = ()) -> Any:
        shapes = self.concentration.expand(self._extended_shape(sample_shape))
        return _standard_gamma(shapes) / self.rate

    def cdf(self, value: Tensor) -> Any:
        return special.gammainc(self.concentration, self.rate * self._checked(value))


class Exponential(Gamma):
    """A `Gamma` whose concentration is 1."""

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(1.0, rate, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.rate.new_empty(self._extended_shape(sample_shape)).exponential_() / self.rate

    def icdf(self, value: Tensor) -> Any:
        return -(-value).log1p() / self.rate


class Dirichlet(ByFormula):
    """Shares on the last axis that sum to 1, whose means are in proportion to `concentration`."""

    has_rsample, _parameter_names = True, ("concentration",)
    _formulas = Formulas(
        distributions.dirichlet_log_prob,
        distributions.dirichlet_entropy,
        distributions.dirichlet_kl,
    )
    _total = property(lambda self: self.concentration.sum(-1, keepdim=True))
    mean = property(lambda self: self.concentration / self._total)
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1))

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ShapeError("Dirichlet needs a concentration with at least one axis.")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)
        self._require("a positive concentration", lambda: concentration > 0)

    def _supports(self, value: Any) -> Any:
        return constraints.simplex.check(value)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        """Drawn in float64, since small concentrations give parts that vanish in float32."""
        shape = self._extended_shape(sample_shape)
        parts = _standard_gamma(self.concentration.double().expand(shape))
        limits = torch.finfo(self.concentration.dtype)
        shares = (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)
        return shares.to(self.concentration.dtype)


class Beta(Distribution):
    """The first share of a `Dirichlet` of two."""

    has_rsample = True
    concentration1 = property(lambda self: self._pair.concentration[..., 0])
    concentration0 = property(lambda self: self._pair.concentration[..., 1])
    mean = property(lambda self: self._pair.mean[..., 0])
    variance = property(lambda self: self._pair.variance[..., 0])

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        both = torch.stack(broadcast_all(concentration1, concentration0), -1)
        self._pair = Dirichlet(both, validate_args)
        super().__init__(self._pair.batch_shape, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self._pair.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Any:
        return self._pair.log_prob(torch.stack([value, 1 - value], -1))

    def entropy(self) -> Any:
        return self._pair.entropy()

    def _divergence_from(self, other: Any) -> Any:
        return kl_divergence(self._pair, other._pair)
