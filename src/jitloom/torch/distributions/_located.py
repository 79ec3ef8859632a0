"""Distributions that are a standard one, shifted by `loc` and stretched by `scale`."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from jitloom import torch
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import distributions
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.distributions._base import Distribution, Shape, broadcast_all
from jitloom.torch.distributions._continuous import Gamma


class _Located(Distribution):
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


class Laplace(_Located):
    """With a density in proportion to `exp(-abs(x - loc) / scale)`."""

    _log_density, _entropy = distributions.standard_laplace_log_prob, 1 + math.log(2)
    mean = property(lambda self: self.loc)
    variance = property(lambda self: 2 * self.scale.square())

    def _standard(self, blank: Tensor) -> Any:
        return blank.clone().exponential_() - blank.exponential_()

    def _divergence_from(self, other: Any) -> Any:
        return record(distributions.laplace_kl, self.loc, self.scale, other.loc, other.scale)


class Cauchy(_Located):
    """The ratio of two standard Gaussians. It has no mean."""

    _log_density, _entropy = distributions.standard_cauchy_log_prob, math.log(4 * math.pi)

    def _standard(self, blank: Tensor) -> Any:
        return blank.cauchy_()


class Gumbel(_Located):
    """The limit of the greatest of many draws."""

    _log_density, _entropy = distributions.standard_gumbel_log_prob, 1 + np.euler_gamma
    mean = property(lambda self: self.loc + self.scale * np.euler_gamma)
    variance = property(lambda self: (self.scale * math.pi).square() / 6)

    def _standard(self, blank: Tensor) -> Any:
        return -blank.exponential_().log()


class StudentT(_Located):
    """With `df` degrees of freedom."""

    _log_density = distributions.standard_student_log_prob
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
        return self.scale.log() + record(distributions.standard_student_entropy, self.df)
