"""Distributions of real numbers and vectors, and of points on a simplex."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import distributions as ops
from jitloom._engine.ops.special import STANDARD_GAMMA
from jitloom.torch import linalg, special
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._ops.random import stream
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor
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
    _formulas = Formulas(ops.normal_log_prob, ops.normal_entropy, ops.normal_kl)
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
    _formulas = Formulas(ops.uniform_log_prob, ops.uniform_entropy, ops.uniform_kl)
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
    return call_host_op(STANDARD_GAMMA, shapes, stream=stream(1), least=least)[0]


class Gamma(ByFormula):
    """With a density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    has_rsample, _parameter_names = True, ("concentration", "rate")
    _formulas = Formulas(ops.gamma_log_prob, ops.gamma_entropy, ops.gamma_kl)
    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: record(ops.gamma_mode, self.concentration, self.rate))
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


def _sample_dirichlet(concentration: Tensor) -> Any:
    """Drawn in float64, since small concentrations give parts that vanish in float32."""
    parts, limits = _standard_gamma(concentration.double()), torch.finfo(concentration.dtype)
    shares = (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)
    return shares.to(concentration.dtype)


class Chi2(Gamma):
    """The sum of the squares of `df` standard Gaussians."""

    df = property(lambda self: self.concentration * 2)

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)


class Dirichlet(ByFormula):
    """Shares on the last axis that sum to 1, whose means are in proportion to `concentration`."""

    has_rsample, _parameter_names = True, ("concentration",)
    _formulas = Formulas(ops.dirichlet_log_prob, ops.dirichlet_entropy, ops.dirichlet_kl)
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
        return _sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))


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


class _LocationScale(Distribution):
    """A standard distribution, shifted by `loc` and stretched by `scale`."""

    has_rsample = True
    mode = property(lambda self: self.loc)
    _log_density: ClassVar[Composite[..., Any]]
    _entropy: ClassVar[float]

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require("a positive scale and no NaN", lambda: (self.scale > 0) & ~self.loc.isnan())

    def _standard(self, blank: Tensor) -> Any:
        """Fill `blank` with draws for a `loc` of 0 and a `scale` of 1."""
        raise NotImplementedError

    def _shape_parameters(self) -> tuple[Tensor, ...]:
        return ()

    def rsample(self, sample_shape: Shape = ()) -> Any:
        blank = self.loc.new_empty(self._extended_shape(sample_shape))
        return self.loc + self.scale * self._standard(blank)

    def log_prob(self, value: Tensor) -> Any:
        score = (value - self.loc) / self.scale
        return record(self._log_density, score, *self._shape_parameters()) - self.scale.log()

    def entropy(self) -> Any:
        return self.scale.log() + self._entropy


class Laplace(_LocationScale):
    """With a density in proportion to `exp(-abs(x - loc) / scale)`."""

    _log_density, _entropy = ops.standard_laplace_log_prob, 1 + math.log(2)
    mean = property(lambda self: self.loc)
    variance = property(lambda self: 2 * self.scale.square())

    def _standard(self, blank: Tensor) -> Any:
        return blank.clone().exponential_() - blank.exponential_()

    def _divergence_from(self, other: Any) -> Any:
        return record(ops.laplace_kl, self.loc, self.scale, other.loc, other.scale)


class Cauchy(_LocationScale):
    """The ratio of two standard Gaussians. It has no mean."""

    _log_density, _entropy = ops.standard_cauchy_log_prob, math.log(4 * math.pi)

    def _standard(self, blank: Tensor) -> Any:
        return blank.cauchy_()

    def cdf(self, value: Tensor) -> Any:
        return ((value - self.loc) / self.scale).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Any:
        return self.loc + self.scale * ((value - 0.5) * math.pi).tan()


class Gumbel(_LocationScale):
    """The limit of the greatest of many draws."""

    _log_density, _entropy = ops.standard_gumbel_log_prob, 1 + np.euler_gamma
    mean = property(lambda self: self.loc + self.scale * np.euler_gamma)
    variance = property(lambda self: (self.scale * math.pi).square() / 6)

    def _standard(self, blank: Tensor) -> Any:
        return -blank.exponential_().log()


class StudentT(_LocationScale):
    """With `df` degrees of freedom."""

    _log_density = ops.standard_student_log_prob
    mean = property(lambda self: self.loc.masked_fill(self.df <= 1, math.nan))

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)
        self._require("a positive df", lambda: self.df > 0)

    def _shape_parameters(self) -> tuple[Tensor, ...]:
        return (self.df,)

    def _standard(self, blank: Tensor) -> Any:
        half = self.df.expand(blank.shape) / 2
        return torch.randn_like(blank) * Gamma(half, half, validate_args=False).rsample().rsqrt()

    def entropy(self) -> Any:
        return self.scale.log() + record(ops.standard_student_entropy, self.df)


class MultivariateNormal(Distribution):
    """Takes the covariance, its inverse, or its Cholesky factor `scale_tril`."""

    has_rsample = True
    mean = mode = property(lambda self: self.loc)
    variance = property(lambda self: self.scale_tril.square().sum(-1))
    covariance_matrix = property(lambda self: self.scale_tril @ self.scale_tril.mT)
    precision_matrix = property(lambda self: linalg.inv(self.covariance_matrix))
    _scales = property(lambda self: linalg.diagonal(self.scale_tril))

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1 or loc.ndim < 1 or given[0].shape[-2:] != (loc.shape[-1],) * 2:
            raise ShapeError(
                f"MultivariateNormal needs one square matrix for a loc of {list(loc.shape)}, "
                f"but got shapes {[list(x.shape) for x in given]}."
            )
        (matrix,) = given
        batch = torch.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch, loc.shape[-1:], validate_args)
        if scale_tril is None:
            self._require("a symmetric matrix", lambda: matrix.isclose(matrix.mT, atol=1e-6))
            matrix = linalg.cholesky(matrix if precision_matrix is None else linalg.inv(matrix))
        # Not broadcast, so that one matrix is inverted only once. The tuple hides it from `expand`.
        self._factor = (matrix,)
        self.loc, self.scale_tril = loc.expand(*batch, -1), matrix.expand(*batch, -1, -1)
        self._require("a lower triangular scale_tril", lambda: matrix.triu(1) == 0)
        self._require("a positive diagonal", lambda: self._scales > 0)

    def _whitened(self, columns: Tensor) -> Any:
        return linalg.inv(self._factor[0].tril()) @ columns

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = torch.randn((*self._extended_shape(sample_shape), 1), dtype=self.loc.dtype)
        return self.loc + (self.scale_tril @ noise).squeeze(-1)

    def log_prob(self, value: Tensor) -> Any:
        scores = self._whitened((value - self.loc).unsqueeze(-1)).squeeze(-1)
        standard = record(ops.normal_log_prob, scores, 0.0, 1.0)
        return (standard - self._scales.log()).sum(-1)

    def entropy(self) -> Any:
        return record(ops.normal_entropy, 0.0, self._scales).sum(-1)

    def _divergence_from(self, other: Any) -> Any:
        factor = other._whitened(self.scale_tril)
        shift = other._whitened((self.loc - other.loc).unsqueeze(-1)).squeeze(-1)
        along_axes = record(ops.normal_kl, shift, linalg.diagonal(factor), 0.0, 1.0)
        return along_axes.sum(-1) + factor.tril(-1).square().sum((-2, -1)) / 2


class LowRankMultivariateNormal(Distribution):
    """With the covariance `cov_factor @ cov_factor.mT + diag(cov_diag)`, which is not formed."""

    has_rsample = True
    mean = mode = property(lambda self: self.loc)
    variance = property(lambda self: self.cov_factor.square().sum(-1) + self.cov_diag)
    covariance_matrix = property(
        lambda self: self.cov_factor @ self.cov_factor.mT + self.cov_diag.diag_embed()
    )
    precision_matrix = property(lambda self: linalg.inv(self.covariance_matrix))
    scale_tril = property(lambda self: linalg.cholesky(self.covariance_matrix))

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        if loc.ndim < 1 or not loc.shape[-1:] == cov_factor.shape[-2:-1] == cov_diag.shape[-1:]:
            shapes = [list(x.shape) for x in (loc, cov_factor, cov_diag)]
            raise ShapeError(
                f"LowRankMultivariateNormal needs [n], [n, rank] and [n], not {shapes}."
            )
        shape = torch.broadcast_shapes(loc.shape, cov_factor.shape[:-1], cov_diag.shape)
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self.loc, self.cov_diag = loc.expand(shape), cov_diag.expand(shape)
        self.cov_factor = cov_factor.expand(*shape, -1)
        self._require("a positive cov_diag", lambda: cov_diag > 0)
        inner = cov_factor.mT @ (cov_factor / cov_diag[..., None])
        capacitance = inner + torch.eye(inner.shape[-1], dtype=inner.dtype)
        self._root = linalg.cholesky(capacitance).expand(*shape[:-1], -1, -1)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        shape, dtype = self._extended_shape(sample_shape), self.loc.dtype
        shared = torch.randn((*shape[:-1], self.cov_factor.shape[-1], 1), dtype=dtype)
        own = torch.randn(shape, dtype=dtype) * self.cov_diag.sqrt()
        return self.loc + (self.cov_factor @ shared).squeeze(-1) + own

    def log_prob(self, value: Tensor) -> Any:
        """By the Woodbury identity."""
        gap = value - self.loc
        scaled = gap / self.cov_diag
        shared = linalg.inv(self._root) @ (self.cov_factor.mT @ scaled[..., None])
        distance = (gap * scaled).sum(-1) - shared.square().sum((-2, -1))
        return (self.event_shape[0] - distance) / 2 - self.entropy()

    def entropy(self) -> Any:
        own = record(ops.normal_entropy, 0.0, self.cov_diag.sqrt()).sum(-1)
        return own + linalg.diagonal(self._root).log().sum(-1)


class Wishart(Distribution):
    """The sum of the outer products of `df` draws from a `MultivariateNormal` with mean 0."""

    has_rsample = True
    scale_tril = property(lambda self: self._normal.scale_tril)
    covariance_matrix = property(lambda self: self._normal.covariance_matrix)
    precision_matrix = property(lambda self: self._normal.precision_matrix)
    mean = property(lambda self: self.df[..., None, None] * self.covariance_matrix)

    def __init__(
        self,
        df: Any,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = covariance_matrix, precision_matrix, scale_tril
        matrix = next((x for x in forms if x is not None), None)
        if matrix is None or matrix.ndim < 2:
            raise ValueError("Wishart needs a covariance_matrix, precision_matrix or scale_tril.")
        df, side = as_tensor(df, matrix.dtype), matrix.shape[-1]
        self._normal = MultivariateNormal(matrix.new_zeros(*df.shape, side), *forms, validate_args)
        super().__init__(self._normal.batch_shape, (side, side), validate_args)
        self.df = df.expand(self.batch_shape)
        self._require(f"a df above {side - 1}", lambda: df > side - 1)

    @property
    def variance(self) -> Any:
        own = self._normal.variance
        products = own[..., None] * own[..., None, :]
        return self.df[..., None, None] * (self.covariance_matrix.square() + products)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        """By Bartlett's decomposition."""
        degrees = self.df[..., None] - torch.arange(self.event_shape[0])
        lengths = Chi2(degrees, validate_args=False).rsample(sample_shape).sqrt()
        below = torch.randn(self._extended_shape(sample_shape), dtype=lengths.dtype).tril(-1)
        root = self.scale_tril @ (below + lengths.diag_embed())
        return root @ root.mT

    def _log_det_of_twice_scale(self) -> Any:
        return (2 * self._normal._scales.square()).log().sum(-1)

    def log_prob(self, value: Tensor) -> Any:
        self._require(
            "positive definite values", lambda: constraints.positive_definite.check(value)
        )
        side = self.event_shape[0]
        powers = (self.df - side - 1) * linalg.slogdet(value)[
            1
        ] - self.df * self._log_det_of_twice_scale()
        trace = (self.precision_matrix * value).sum((-2, -1))
        return (powers - trace) / 2 - special.multigammaln(self.df / 2, side)

    def entropy(self) -> Any:
        side, half = self.event_shape[0], self.df / 2
        slope = (half[..., None] - torch.arange(side) / 2).digamma().sum(-1)
        spread = (side + 1) / 2 * (self._log_det_of_twice_scale() + slope)
        return spread + special.multigammaln(half, side) + half * (side - slope)
