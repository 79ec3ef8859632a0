"""Distributions of one real number, and the Dirichlet, from which the Beta comes."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import distributions as ops
from jitloom._engine.ops.special import STANDARD_GAMMA
from jitloom.torch import special
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._ops.random import host_generator, stream
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import ByFormula, Distribution, Formulas, Shape
from jitloom.torch.distributions.constraints import dependent_property, positive, real
from jitloom.torch.distributions.utils import _as_tensor, broadcast_all


class Normal(ByFormula):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    arg_constraints, support = {"loc": real, "scale": positive}, real
    has_rsample, _batched = True, ("loc", "scale")
    _formulas = Formulas(ops.normal_log_prob, ops.normal_entropy, ops.normal_kl)
    mean = mode = property(lambda self: self.loc)
    stddev = property(lambda self: self.scale)
    variance = property(lambda self: self.scale.square())

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype)
        return self.loc + noise * self.scale

    def cdf(self, value: Tensor) -> Any:
        return special.ndtr((self._checked(value) - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Any:
        return self.loc + self.scale * special.ndtri(value)


class Uniform(ByFormula):
    """Equally likely from `low` up to, but without, `high`."""

    has_rsample, _batched = True, ("low", "high")
    _formulas = Formulas(ops.uniform_log_prob, ops.uniform_entropy, ops.uniform_kl)
    mean = property(lambda self: (self.low + self.high) / 2)
    mode = property(lambda self: self.high * math.nan)
    variance = property(lambda self: (self.high - self.low).square() / 12)

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)

    @property
    def arg_constraints(self) -> Any:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.icdf(torch.rand(self._extended_shape(sample_shape), dtype=self.low.dtype))

    def cdf(self, value: Tensor) -> Any:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Any:
        return self.low + value * (self.high - self.low)


def _standard_gamma(shapes: Tensor) -> Any:
    least = torch.finfo(shapes.dtype).tiny
    return call_host_op(STANDARD_GAMMA, shapes, stream=stream(1), least=least)[0]


class Gamma(ByFormula):
    """With a density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    arg_constraints = {"concentration": positive, "rate": positive}
    support, has_rsample, _batched = constraints.nonnegative, True, ("concentration", "rate")
    _formulas = Formulas(ops.gamma_log_prob, ops.gamma_entropy, ops.gamma_kl)
    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: record(ops.gamma_mode, self.concentration, self.rate))
    variance = property(lambda self: self.mean / self.rate)

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, (), validate_args)

    def log_prob(self, value: Tensor) -> Any:
        return super().log_prob(_as_tensor(value, self.rate.dtype))

    def rsample(self, sample_shape: Shape = ()) -> Any:
        shapes = self.concentration.expand(self._extended_shape(sample_shape))
        return _standard_gamma(shapes) / self.rate

    def cdf(self, value: Tensor) -> Any:
        return special.gammainc(self.concentration, self.rate * self._checked(value))


class Exponential(Gamma):
    """A `Gamma` whose concentration is 1."""

    arg_constraints = {"rate": positive}
    mode = property(lambda self: self.rate.new_zeros(self.batch_shape))

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(1.0, rate, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.rate.new_empty(self._extended_shape(sample_shape)).exponential_() / self.rate

    def cdf(self, value: Tensor) -> Any:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Any:
        return -(-value).log1p() / self.rate


class Chi2(Gamma):
    """The sum of the squares of `df` standard Gaussians."""

    arg_constraints = {"df": positive}
    df = property(lambda self: self.concentration * 2)

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)


def _sample_dirichlet(concentration: Tensor) -> Any:
    """Drawn in float64, since small concentrations give parts that vanish in float32."""
    parts, limits = _standard_gamma(concentration.double()), torch.finfo(concentration.dtype)
    shares = (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)
    return shares.to(concentration.dtype)


class Dirichlet(ByFormula):
    """Shares on the last axis that sum to 1, whose means are in proportion to `concentration`."""

    arg_constraints = {"concentration": constraints.independent(positive, 1)}
    support, has_rsample, _batched = constraints.simplex, True, ("concentration",)
    _formulas = Formulas(ops.dirichlet_log_prob, ops.dirichlet_entropy, ops.dirichlet_kl)
    _total = property(lambda self: self.concentration.sum(-1, keepdim=True))
    mean = property(lambda self: self.concentration / self._total)
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1))

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ShapeError("Dirichlet needs a concentration with at least one axis.")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mode(self) -> Any:
        """The first corner, where each corner has an infinite density."""
        is_hollow = (self.concentration < 1).all(-1, keepdim=True)
        corner = (torch.arange(*self.event_shape) == 0).to(self.concentration.dtype)
        excess = corner.where(is_hollow, (self.concentration - 1).clamp(0))
        return excess / excess.sum(-1, keepdim=True)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return _sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))


class Beta(Distribution):
    """The first share of a `Dirichlet` of two."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support, has_rsample, _batched = constraints.unit_interval, True, ("_pair",)
    concentration1 = property(lambda self: self._pair.concentration[..., 0])
    concentration0 = property(lambda self: self._pair.concentration[..., 1])
    mean = property(lambda self: self._pair.mean[..., 0])
    mode = property(lambda self: self._pair.mode[..., 0])
    variance = property(lambda self: self._pair.variance[..., 0])

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        both = torch.stack(broadcast_all(concentration1, concentration0), -1)
        self._pair = Dirichlet(both, validate_args=False)
        super().__init__(self._pair.batch_shape, (), validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self._pair.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Any:
        return self._pair.log_prob(torch.stack([self._checked(value), 1 - value], -1))

    def entropy(self) -> Any:
        return self._pair.entropy()


class FisherSnedecor(Distribution):
    """The ratio of two `Chi2`s, each divided by its degrees of freedom."""

    arg_constraints, support = {"df1": positive, "df2": positive}, positive
    has_rsample, _batched = True, ("df1", "df2")
    mean = property(lambda self: (self.df2 / (self.df2 - 2)).where(self.df2 > 2, math.nan))

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = broadcast_all(df1, df2)
        super().__init__(self.df1.shape, (), validate_args)

    @property
    def mode(self) -> Any:
        return ((1 - 2 / self.df1) * self.df2 / (self.df2 + 2)).where(self.df1 > 2, math.nan)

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
        a, b, odds = self.df1 / 2, self.df2 / 2, self._checked(value) * self.df1 / self.df2
        return a * odds.log() - (a + b) * odds.log1p() - value.log() - log_beta(a, b)


def log_beta(a: Any, b: Any) -> Any:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


class VonMises(Distribution):
    """An angle, with a density in proportion to `exp(concentration * cos(x - loc))`."""

    arg_constraints, support = {"loc": real, "concentration": positive}, real
    _batched = "loc", "concentration"
    mean = mode = property(lambda self: self.loc)

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = broadcast_all(loc, concentration)
        super().__init__(self.loc.shape, (), validate_args)

    @property
    def variance(self) -> Any:
        """The circular variance."""
        return 1 - special.i1e(self.concentration) / special.i0e(self.concentration)

    def sample(self, sample_shape: Shape = ()) -> Any:
        loc, kappa = (x.detach().double()._read() for x in (self.loc, self.concentration))
        angles = host_generator(None).vonmises(loc, kappa, self._extended_shape(sample_shape))
        return torch.tensor(angles, dtype=self.loc.dtype)

    def log_prob(self, value: Tensor) -> Any:
        drop = 2 * self.concentration * ((self._checked(value) - self.loc) / 2).sin().square()
        return -drop - (special.i0e(self.concentration) * math.tau).log()


class _LocationScale(Distribution):
    """A standard distribution, shifted by `loc` and stretched by `scale`."""

    arg_constraints: Any = {"loc": real, "scale": positive}
    support: Any = real
    has_rsample = True
    _batched: ClassVar[tuple[str, ...]] = "loc", "scale"
    mode = property(lambda self: self.loc)
    _log_density: ClassVar[Composite[..., Any]]
    _entropy: Any

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)

    def _standard(self, blank: Tensor) -> Any:
        """Fill `blank` with draws for a `loc` of 0 and a `scale` of 1."""
        raise NotImplementedError

    def _score(self, value: Tensor) -> Any:
        return (self._checked(value) - self.loc) / self.scale

    def rsample(self, sample_shape: Shape = ()) -> Any:
        blank = self.loc.new_empty(self._extended_shape(sample_shape))
        return self.loc + self.scale * self._standard(blank)

    def log_prob(self, value: Tensor) -> Any:
        shape_parameters = [getattr(self, name) for name in self._batched[2:]]
        return record(self._log_density, self._score(value), *shape_parameters) - self.scale.log()

    def entropy(self) -> Any:
        return self.scale.log() + self._entropy


class Laplace(_LocationScale):
    """With a density in proportion to `exp(-abs(x - loc) / scale)`."""

    _log_density, _entropy = ops.standard_laplace_log_prob, 1 + math.log(2)
    mean = property(lambda self: self.loc)
    variance = property(lambda self: 2 * self.scale.square())

    def _standard(self, blank: Tensor) -> Any:
        return blank.clone().exponential_() - blank.exponential_()

    def cdf(self, value: Tensor) -> Any:
        score = self._score(value)
        return (1 - score.sign() * (-score.abs()).expm1()) / 2

    def icdf(self, value: Tensor) -> Any:
        offset = 2 * value - 1
        return self.loc - self.scale * offset.sign() * (-offset.abs()).log1p()


class Cauchy(_LocationScale):
    """The ratio of two standard Gaussians. It has no mean."""

    _log_density, _entropy = ops.standard_cauchy_log_prob, math.log(4 * math.pi)
    mean = property(lambda self: torch.full_like(self.loc, math.nan))
    variance = property(lambda self: torch.full_like(self.loc, math.inf))

    def _standard(self, blank: Tensor) -> Any:
        return blank.cauchy_()

    def cdf(self, value: Tensor) -> Any:
        return self._score(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Any:
        return self.loc + self.scale * ((value - 0.5) * math.pi).tan()


class Gumbel(_LocationScale):
    """The limit of the greatest of many draws."""

    _log_density, _entropy = ops.standard_gumbel_log_prob, 1 + np.euler_gamma
    mean = property(lambda self: self.loc + self.scale * np.euler_gamma)
    variance = property(lambda self: (self.scale * math.pi).square() / 6)

    def _standard(self, blank: Tensor) -> Any:
        return -blank.exponential_().log()

    def cdf(self, value: Tensor) -> Any:
        return (-(-self._score(value)).exp()).exp()

    def icdf(self, value: Tensor) -> Any:
        return self.loc - self.scale * (-value.log()).log()


class StudentT(_LocationScale):
    """With `df` degrees of freedom."""

    arg_constraints = {"df": positive, "loc": real, "scale": positive}
    _log_density, _batched = ops.standard_student_log_prob, ("loc", "scale", "df")
    _entropy = property(lambda self: record(ops.standard_student_entropy, self.df))
    mean = property(lambda self: self.loc.masked_fill(self.df <= 1, math.nan))

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def variance(self) -> Any:
        finite = self.scale.square() * self.df / (self.df - 2).where(self.df > 2, 1)
        return finite.where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    def _standard(self, blank: Tensor) -> Any:
        half = self.df.expand(blank.shape) / 2
        return torch.randn_like(blank) * Gamma(half, half, validate_args=False).rsample().rsqrt()


class GeneralizedPareto(_LocationScale):
    """The limit of excesses over `loc`. A `concentration` of 0 gives an exponential tail."""

    arg_constraints = {"loc": real, "scale": positive, "concentration": real}
    _batched = "loc", "scale", "concentration"
    _entropy = property(lambda self: self.concentration + 1)

    def __init__(
        self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None
    ) -> None:
        self.concentration, loc, scale = broadcast_all(concentration, loc, scale)
        super().__init__(loc, scale, validate_args)

    @dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.where(self.concentration < 0, math.inf))

    @property
    def mean(self) -> Any:
        is_finite = self.concentration < 1
        return (self.loc + self.scale / (1 - self.concentration)).where(is_finite, math.nan)

    @property
    def variance(self) -> Any:
        shape = self.concentration
        return ((self.scale / (1 - shape)).square() / (1 - 2 * shape)).where(shape < 0.5, math.nan)

    def _bent(self, function: Any, x: Any, curvature: float) -> Any:
        """`function(concentration * x) / concentration`, or its expansion about 0."""
        shape = self.concentration
        safe = shape.where(shape != 0, 1)
        return (function(shape * x) / safe).where(shape != 0, x + curvature * shape * x * x)

    def _standard(self, blank: Tensor) -> Any:
        return self._bent(torch.expm1, blank.exponential_(), 0.5)

    def log_survival_function(self, value: Tensor) -> Any:
        """The logarithm of `1 - cdf(value)`."""
        return -self._bent(torch.log1p, self._score(value), -0.5)

    def log_prob(self, value: Tensor) -> Any:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Any:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Any:
        """The logarithm of `cdf`."""
        return self.cdf(value).log()

    def icdf(self, value: Tensor) -> Any:
        return self.loc + self.scale * self._bent(torch.expm1, -(-value).log1p(), 0.5)
