"""Gaussians of vectors, and distributions of their covariances."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import distributions as ops
from jitloom.torch import linalg, special
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import Distribution, Shape
from jitloom.torch.distributions._reals import Beta, Chi2, log_beta
from jitloom.torch.distributions.transforms import _from_partial_correlations
from jitloom.torch.distributions.utils import _as_tensor, broadcast_all, lazy_property

_MATRIX_FORMS = {
    "covariance_matrix": constraints.positive_definite,
    "precision_matrix": constraints.positive_definite,
    "scale_tril": constraints.lower_cholesky,
}


def _batch_mv(bmat: Any, bvec: Any) -> Any:
    return (bmat @ bvec.unsqueeze(-1)).squeeze(-1)


def _batch_mahalanobis(bL: Any, bx: Any) -> Any:  # noqa: N803
    """The squared length of `bx` under the covariance whose Cholesky factor is `bL`."""
    return _batch_mv(linalg.inv(bL.tril()), bx).square().sum(-1)


def _precision_to_scale_tril(P: Any) -> Any:  # noqa: N803
    """With both axes reversed, the inverse of a Cholesky factor is the inverse's, transposed."""
    return linalg.inv(linalg.cholesky(P.flip(-2, -1)).flip(-2, -1).mT).tril()


class MultivariateNormal(Distribution):
    """Takes the covariance, its inverse, or its Cholesky factor `scale_tril`."""

    arg_constraints = {"loc": constraints.real_vector, **_MATRIX_FORMS}
    support, has_rsample, _batched = constraints.real_vector, True, ("loc", *_MATRIX_FORMS)
    mean = mode = property(lambda self: self.loc)
    variance = property(lambda self: self._root.square().sum(-1).expand(self._extended_shape()))
    scale_tril = lazy_property(lambda self: self._over_each(self._root))
    covariance_matrix = lazy_property(lambda self: self._over_each(self._root @ self._root.mT))
    _root = property(lambda self: self._unbroadcasted_scale_tril)
    _scales = property(lambda self: self._root.diagonal(0, -2, -1).expand(self._extended_shape()))
    # Older pickles hold the factor under another name.
    _unbroadcasted_scale_tril = lazy_property(lambda self: self._stored("_factor")[0])

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = zip(_MATRIX_FORMS, (covariance_matrix, precision_matrix, scale_tril), strict=True)
        given = [(name, x) for name, x in forms if x is not None]
        if len(given) != 1 or loc.ndim < 1 or given[0][1].shape[-2:] != (loc.shape[-1],) * 2:
            raise ShapeError(
                f"MultivariateNormal needs one square matrix for a loc of {list(loc.shape)}, "
                f"but got shapes {[list(x.shape) for _, x in given]}."
            )
        ((name, matrix),) = given
        batch = torch.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch, -1)
        setattr(self, name, matrix)  # checked and factored before it is broadcast
        super().__init__(batch, loc.shape[-1:], validate_args)
        setattr(self, name, self._over_each(matrix))
        if scale_tril is None:
            factor = linalg.cholesky if precision_matrix is None else _precision_to_scale_tril
            scale_tril = factor(matrix)
        self._unbroadcasted_scale_tril = scale_tril

    def _over_each(self, matrix: Any) -> Any:
        return matrix.expand(*self._batch_shape, -1, -1)

    @lazy_property
    def precision_matrix(self) -> Any:
        """The inverse of the covariance."""
        return self._over_each(torch.cholesky_inverse(self._root))

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Any:
        larger = super().expand(batch_shape, _instance)
        larger._unbroadcasted_scale_tril = self._root
        return larger

    def rsample(self, sample_shape: Shape = ()) -> Any:
        noise = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype)
        return self.loc + _batch_mv(self._root, noise)

    def _squared_norm(self, columns: Tensor) -> Any:
        """The sum of the squared Mahalanobis lengths."""
        return (linalg.inv(self._root.tril()) @ columns).square().sum((-2, -1))

    def log_prob(self, value: Tensor) -> Any:
        return _gaussian_log_prob(self, self._checked(value))

    def entropy(self) -> Any:
        return record(ops.normal_entropy, 0.0, self._scales).sum(-1)


def _gaussian_log_prob(gaussian: Any, value: Tensor) -> Any:
    distance = gaussian._squared_norm((value - gaussian.loc).unsqueeze(-1))
    return (value.shape[-1] - distance) / 2 - gaussian.entropy()


class LowRankMultivariateNormal(Distribution):
    """With the covariance `cov_factor @ cov_factor.mT + diag(cov_diag)`, which is not formed."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    support, has_rsample = constraints.real_vector, True
    _batched = "loc", "cov_factor", "cov_diag", "_root"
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
        self.loc, self.cov_diag = loc.expand(shape), cov_diag.expand(shape)
        self.cov_factor = cov_factor.expand(*shape, -1)
        super().__init__(shape[:-1], shape[-1:], validate_args)
        inner = cov_factor.mT @ (cov_factor / cov_diag[..., None])
        capacitance = inner + torch.eye(inner.shape[-1], dtype=inner.dtype)
        self._root = linalg.cholesky(capacitance).expand(*shape[:-1], -1, -1)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        shape, dtype = self._extended_shape(sample_shape), self.loc.dtype
        shared = torch.randn((*shape[:-1], self.cov_factor.shape[-1]), dtype=dtype)
        own = torch.randn(shape, dtype=dtype) * self.cov_diag.sqrt()
        return self.loc + _batch_mv(self.cov_factor, shared) + own

    def _correction(self) -> Any:
        """By the Woodbury identity, the precision is `diag(1 / cov_diag)` less this, squared."""
        return linalg.inv(self._root) @ (self.cov_factor / self.cov_diag[..., None]).mT

    def _squared_norm(self, columns: Tensor) -> Any:
        own = (columns.square() / self.cov_diag[..., None]).sum((-2, -1))
        return own - (self._correction() @ columns).square().sum((-2, -1))

    def log_prob(self, value: Tensor) -> Any:
        return _gaussian_log_prob(self, self._checked(value))

    def entropy(self) -> Any:
        own = record(ops.normal_entropy, 0.0, self.cov_diag.sqrt()).sum(-1)
        return own + linalg.diagonal(self._root).log().sum(-1)


class Wishart(Distribution):
    """The sum of the outer products of `df` draws from a `MultivariateNormal` with mean 0."""

    support, has_rsample, _batched = constraints.positive_definite, True, ("df", "_normal")
    scale_tril = lazy_property(lambda self: self._normal.scale_tril)
    covariance_matrix = lazy_property(lambda self: self._normal.covariance_matrix)
    precision_matrix = lazy_property(lambda self: self._normal.precision_matrix)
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
        df, side = _as_tensor(df, matrix.dtype), matrix.shape[-1]
        self._normal = MultivariateNormal(matrix.new_zeros(*df.shape, side), *forms, validate_args)
        self.df = df.expand(self._normal.batch_shape)
        super().__init__(self._normal.batch_shape, (side, side), validate_args)

    @property
    def arg_constraints(self) -> Any:
        return {**_MATRIX_FORMS, "df": constraints.greater_than(self.event_shape[0] - 1)}

    @property
    def mode(self) -> Any:
        excess = self.df - self.event_shape[0] - 1
        return excess.where(excess > 0, torch.nan)[..., None, None] * self.covariance_matrix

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
        side, log_det = self.event_shape[0], linalg.slogdet(self._checked(value))[1]
        powers = (self.df - side - 1) * log_det - self.df * self._log_det_of_twice_scale()
        trace = (self.precision_matrix * value).sum((-2, -1))
        return (powers - trace) / 2 - special.multigammaln(self.df / 2, side)

    def entropy(self) -> Any:
        side, half = self.event_shape[0], self.df / 2
        slope = (half[..., None] - torch.arange(side) / 2).digamma().sum(-1)
        spread = (side + 1) / 2 * (self._log_det_of_twice_scale() + slope)
        return spread + special.multigammaln(half, side) + half * (side - slope)


class LKJCholesky(Distribution):
    """The Cholesky factor of a correlation matrix (Lewandowski, Kurowicka and Joe, 2009).

    The matrix has a density in proportion to `det ** (concentration - 1)`. Its partial correlations
    on a C-vine are independent symmetric Betas, which gives the draws and the normaliser.
    """

    arg_constraints = {"concentration": constraints.positive}
    support, _batched = constraints.corr_cholesky, ("concentration",)

    def __init__(
        self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky needs a dim of at least 2, but got {dim}.")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _by_column(self) -> tuple[Any, Any]:
        """How many partial correlations each column but the last has, and their Beta's shape."""
        counts = torch.arange(self.dim - 1, 0, -1, dtype=self.concentration.dtype)
        return counts, self.concentration[..., None] + (counts - 1) / 2

    def sample(self, sample_shape: Shape = ()) -> Any:
        shapes = self._by_column()[1].detach()[..., None, :].expand(*self.batch_shape, self.dim, -1)
        limit = 1 - torch.finfo(shapes.dtype).eps
        partial = (2 * Beta(shapes, shapes, False).sample(sample_shape) - 1).clamp(-limit, limit)
        return _from_partial_correlations(torch.nn.functional.pad(partial, (0, 1)).tril(-1))

    def log_prob(self, value: Tensor) -> Any:
        counts, shapes = self._by_column()
        logs = linalg.diagonal(self._checked(value))[..., 1:].log()
        normalisers = counts * log_beta(shapes, torch.full_like(shapes, 0.5))
        return (2 * (shapes - 1) * logs - normalisers).sum(-1)
