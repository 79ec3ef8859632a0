"""The Gaussian in several dimensions, as a linear image of independent standard ones."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import distributions
from jitloom.torch import linalg
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.distributions._base import Distribution, Shape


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
        return (record(distributions.normal_log_prob, scores, 0.0, 1.0) - self._scales.log()).sum(
            -1
        )

    def entropy(self) -> Any:
        return record(distributions.normal_entropy, 0.0, self._scales).sum(-1)

    def _divergence_from(self, other: Any) -> Any:
        factor = other._whitened(self.scale_tril)
        shift = other._whitened((self.loc - other.loc).unsqueeze(-1)).squeeze(-1)
        along_axes = record(distributions.normal_kl, shift, linalg.diagonal(factor), 0.0, 1.0)
        return along_axes.sum(-1) + factor.tril(-1).square().sum((-2, -1)) / 2
