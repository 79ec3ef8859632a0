"""Invertible functions, with the log-determinants of their Jacobians."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from typing import Any, ClassVar

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.activations import log_sigmoid
from jitloom.torch import linalg
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import Distribution, Shape
from jitloom.torch.distributions.utils import (
    _as_tensor,
    _side_of_triangle,
    _sum_rightmost,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from jitloom.torch.nn import functional


def _are_equal(a: Any, b: Any) -> bool:
    same = a is b or a == b
    return bool(same.all() if isinstance(same, Tensor) else same)


class Transform:
    """Define `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1`, inverting the last result gives back its argument exactly.
    """

    bijective: Any = False
    domain: Any = constraints.real
    codomain: Any = constraints.real
    _settings: ClassVar[tuple[str, ...] | None] = None
    """The attributes that make two of a class equal. With None, one equals only itself."""

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size is 0 or 1, but got {cache_size}.")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None
        super().__init__()  # it may be a Module too

    @property
    def event_dim(self) -> int:
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{self!r} has one event_dim in its domain, and one in its codomain.")
        return int(self.domain.event_dim)

    @property
    def inv(self) -> Transform:
        return _InverseTransform(self)

    @property
    def sign(self) -> Any:
        """1 where a function of one number rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} does not define sign.")

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same function, with this `cache_size`."""
        if cache_size == self._cache_size:
            return self
        other = copy(self)
        other._cache_size, other._cached_x_y = cache_size, (None, None)
        return other

    def forward_shape(self, shape: Shape) -> Any:
        """That of the result, for an argument of `shape`."""
        return shape

    def inverse_shape(self, shape: Shape) -> Any:
        """That of the argument, for a result of `shape`."""
        return shape

    def __call__(self, x: Any) -> Any:
        last_x, last_y = self._cached_x_y
        y = last_y if x is last_x else self._call(x)
        self._remember(x, y)
        return y

    def _inv_call(self, y: Any) -> Any:
        last_x, last_y = self._cached_x_y
        x = last_x if y is last_y else self._inverse(y)
        self._remember(x, y)
        return x

    def _remember(self, x: Any, y: Any) -> None:
        if self._cache_size:
            self._cached_x_y = x, y

    def _call(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define _call.")

    def _inverse(self, y: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define _inverse.")

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define log_abs_det_jacobian.")

    def __eq__(self, other: object) -> bool:
        if self._settings is None or type(other) is not type(self):
            return self is other
        return all(_are_equal(getattr(self, key), getattr(other, key)) for key in self._settings)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


# Made of others


class _InverseTransform(Transform):
    _settings = ("_inv",)
    bijective = property(lambda self: self._inv.bijective)
    domain = property(lambda self: self._inv.codomain)
    codomain = property(lambda self: self._inv.domain)
    sign = property(lambda self: self._inv.sign)
    inv: Any = property(lambda self: self._inv)

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._inv = transform

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._inv.with_cache(cache_size).inv

    def forward_shape(self, shape: Shape) -> Any:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Any:
        return self._inv.forward_shape(shape)

    def __call__(self, x: Any) -> Any:
        return self._inv._inv_call(x)

    def _inv_call(self, y: Any) -> Any:
        return self._inv(y)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return -self._inv.log_abs_det_jacobian(y, x)


def _rank_change(transform: Transform) -> int:
    return int(transform.codomain.event_dim - transform.domain.event_dim)


def _of_rank(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra else constraint


class ComposeTransform(Transform):
    """Each of `parts` in turn."""

    _settings = ("parts",)
    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]

    def _argument_rank(self) -> int:
        """The least that leaves each part the axes of its event."""
        rank = 0
        for part in reversed(self.parts):
            rank = max(rank - _rank_change(part), part.domain.event_dim)
        return rank

    @property
    def domain(self) -> Any:
        if not self.parts:
            return constraints.real
        return _of_rank(self.parts[0].domain, self._argument_rank())

    @property
    def codomain(self) -> Any:
        if not self.parts:
            return constraints.real
        rank = self._argument_rank() + sum(map(_rank_change, self.parts))
        return _of_rank(self.parts[-1].codomain, rank)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def forward_shape(self, shape: Shape) -> Any:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Any:
        return self.inv.forward_shape(shape)

    def __call__(self, x: Any) -> Any:
        for part in self.parts:
            x = part(x)
        return x

    def _inv_call(self, y: Any) -> Any:
        return self.inv(y)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        total, rank = 0, self._argument_rank()
        for place, part in enumerate(self.parts, 1):
            before, x = x, y if place == len(self.parts) else part(x)
            log_det = part.log_abs_det_jacobian(before, x)
            total = total + _sum_rightmost(log_det, rank - part.domain.event_dim)
            rank += _rank_change(part)
        return total if self.parts else torch.zeros_like(x)


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """`base_transform`, with `reinterpreted_batch_ndims` more axes in each event."""

    _settings = "base_transform", "reinterpreted_batch_ndims"
    bijective = property(lambda self: self.base_transform.bijective)
    sign = property(lambda self: self.base_transform.sign)
    domain = property(lambda self: self._widened(self.base_transform.domain))
    codomain = property(lambda self: self._widened(self.base_transform.codomain))

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    def _widened(self, constraint: constraints.Constraint) -> constraints.Constraint:
        return constraints.independent(constraint, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Any:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Any:
        return self.base_transform.inverse_shape(shape)

    def _call(self, x: Any) -> Any:
        _check_rank(self, x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Any) -> Any:
        _check_rank(self, y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        log_det = self.base_transform.log_abs_det_jacobian(x, y)
        return _sum_rightmost(log_det, self.reinterpreted_batch_ndims)


def _check_rank(who: Transform, shape: Shape, rank: int) -> None:
    if len(shape) < rank:
        raise ShapeError(f"{who!r} needs {rank} axes, but got the shape {list(shape)}.")


class _BySlices(Transform):
    """One of `transforms` for each slice along `dim`."""

    bijective = property(lambda self: all(each.bijective for each in self.transforms))
    domain = property(lambda self: self._constraint([each.domain for each in self.transforms]))
    codomain = property(lambda self: self._constraint([each.codomain for each in self.transforms]))
    _slices: Any
    _join: Any

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = list(tseq), dim

    def _each(self, *values: Any) -> Any:
        return zip(self.transforms, *map(self._slices, values), strict=True)

    def _call(self, x: Any) -> Any:
        return self._join([each(part) for each, part in self._each(x)], self.dim)

    def _inverse(self, y: Any) -> Any:
        return self._join([each.inv(part) for each, part in self._each(y)], self.dim)


class CatTransform(_BySlices):
    """Each of `tseq` on its own run of `lengths` along `dim`."""

    _join = staticmethod(torch.cat)
    length = property(lambda self: sum(self.lengths))

    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)

    def _constraint(self, parts: Sequence[constraints.Constraint]) -> constraints.Constraint:
        return constraints.cat(parts, self.dim, self.lengths)

    def _slices(self, x: Any) -> Any:
        return x.split(self.lengths, self.dim)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        rank, axis = self.event_dim, self.dim % x.ndim
        parts = [
            _sum_rightmost(each.log_abs_det_jacobian(*pair), rank - each.event_dim)
            for each, *pair in self._each(x, y)
        ]
        return torch.cat(parts, axis) if axis < x.ndim - rank else sum(parts)


class StackTransform(_BySlices):
    """Each of `tseq` at its own position along `dim`."""

    _join = staticmethod(torch.stack)

    def _constraint(self, parts: Sequence[constraints.Constraint]) -> constraints.Constraint:
        return constraints.stack(parts, self.dim)

    def _slices(self, x: Any) -> Any:
        return x.unbind(self.dim)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        parts = [each.log_abs_det_jacobian(*pair) for each, *pair in self._each(x, y)]
        return torch.stack(parts, self.dim)


# Element-wise


class _Rising(Transform):
    bijective, sign = True, 1
    _settings: ClassVar[tuple[str, ...]] = ()


class _Broadcasting(Transform):
    bijective = True

    def forward_shape(self, shape: Shape) -> Any:
        own = [getattr(getattr(self, key), "shape", ()) for key in self._settings or ()]
        return torch.broadcast_shapes(shape, *own)

    inverse_shape = forward_shape


class AffineTransform(_Broadcasting):
    """`loc + scale * x`."""

    _settings = "loc", "scale"
    domain = codomain = property(lambda self: _of_rank(constraints.real, self._event_dim))

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim

    @property
    def sign(self) -> Any:
        scale = self.scale
        return scale.sign() if isinstance(scale, Tensor) else int(scale > 0) - int(scale < 0)

    def _call(self, x: Any) -> Any:
        return self.loc + self.scale * x

    def _inverse(self, y: Any) -> Any:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        log_det = _as_tensor(self.scale, x.dtype).abs().log()
        return _sum_rightmost(log_det.expand(self.forward_shape(x.shape)), self._event_dim)


class PowerTransform(_Broadcasting):
    """`x ** exponent`."""

    _settings, domain, codomain = ("exponent",), constraints.positive, constraints.positive
    sign = property(lambda self: self.exponent.sign())

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = _as_tensor(exponent, torch.get_default_dtype())

    def _call(self, x: Any) -> Any:
        return x**self.exponent

    def _inverse(self, y: Any) -> Any:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return (self.exponent * y / x).abs().log()


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Any) -> Any:
        return x.exp()

    def _inverse(self, y: Any) -> Any:
        return y.log()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return x


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Any) -> Any:
        return functional.softplus(x)

    def _inverse(self, y: Any) -> Any:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return record(log_sigmoid, x)


def _log_slope_of_sigmoid(x: Any) -> Any:
    return record(log_sigmoid, x) + record(log_sigmoid, -x)


def _inside_unit_interval(y: Any) -> Any:
    limits = torch.finfo(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


class SigmoidTransform(_Rising):
    """It stays off 0 and 1, so that it can be inverted."""

    codomain = constraints.unit_interval

    def _call(self, x: Any) -> Any:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Any) -> Any:
        return _inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return _log_slope_of_sigmoid(x)


class TanhTransform(_Rising):
    """`tanh(x)`, which rounds to 1 for a large `x`; `cache_size=1` inverts that too."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Any) -> Any:
        return x.tanh()

    def _inverse(self, y: Any) -> Any:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return _log_slope_of_sigmoid(2 * x) + math.log(4)


class AbsTransform(Transform):
    """`abs(x)`, whose inverse is taken to be the positive argument."""

    codomain, _settings = constraints.positive, ()

    def _call(self, x: Any) -> Any:
        return x.abs()

    def _inverse(self, y: Any) -> Any:
        return y


class CumulativeDistributionTransform(_Rising):
    """The `cdf` of `distribution`."""

    _settings = ("distribution",)
    domain, codomain = property(lambda self: self.distribution.support), constraints.unit_interval

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    def _call(self, x: Any) -> Any:
        return self.distribution.cdf(x)

    def _inverse(self, y: Any) -> Any:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return self.distribution.log_prob(x)


# Of vectors and matrices


class ReshapeTransform(Transform):
    """From events of `in_shape` to events of `out_shape`."""

    bijective, _settings = True, ("in_shape", "out_shape")
    domain = property(lambda self: constraints.independent(constraints.real, len(self.in_shape)))
    codomain = property(lambda self: constraints.independent(constraints.real, len(self.out_shape)))

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise ShapeError(f"{list(in_shape)} cannot be reshaped to {list(out_shape)}.")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)

    def _batch_of(self, shape: Shape, event: Size) -> Size:
        cut = len(shape) - len(event)
        if cut < 0 or tuple(shape[cut:]) != event:
            raise ShapeError(f"{self!r} needs events of {list(event)}, but got {list(shape)}.")
        return Size(shape[:cut])

    def forward_shape(self, shape: Shape) -> Any:
        return self._batch_of(shape, self.in_shape) + self.out_shape

    def inverse_shape(self, shape: Shape) -> Any:
        return self._batch_of(shape, self.out_shape) + self.in_shape

    def _call(self, x: Any) -> Any:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Any) -> Any:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return x.new_zeros(self._batch_of(x.shape, self.in_shape))


class SoftmaxTransform(Transform):
    """Onto the simplex, with one more input than it needs."""

    domain, codomain, _settings = constraints.real_vector, constraints.simplex, ()

    def _call(self, x: Any) -> Any:
        return x.softmax(-1)

    def _inverse(self, y: Any) -> Any:
        return y.log()


def _left_before(kept: Any) -> Any:
    """Of a stick of length 1, before each break and after the last, where each keeps a share."""
    return functional.pad(kept.cumprod(-1), (1, 0), value=1.0)


class StickBreakingTransform(Transform):
    """From n numbers onto the simplex of n + 1. Zeros give equal shares."""

    bijective, _settings = True, ()
    domain, codomain = constraints.real_vector, constraints.simplex

    def _even_odds(self, x: Any) -> Any:
        return -torch.arange(x.shape[-1], 0, -1, dtype=x.dtype).log()

    def forward_shape(self, shape: Shape) -> Any:
        _check_rank(self, shape, 1)
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Any:
        _check_rank(self, shape, 1)
        return Size((*shape[:-1], shape[-1] - 1))

    def _call(self, x: Any) -> Any:
        taken = _inside_unit_interval((x + self._even_odds(x)).sigmoid())
        return functional.pad(taken, (0, 1), value=1.0) * _left_before(1 - taken)

    def _inverse(self, y: Any) -> Any:
        shares = y[..., :-1]
        left = (1 - shares.cumsum(-1)).clamp(torch.finfo(y.dtype).tiny)
        return shares.log() - left.log() - self._even_odds(shares)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return (record(log_sigmoid, -x - self._even_odds(x)) + y[..., :-1].log()).sum(-1)


def _from_partial_correlations(below: Any) -> Any:
    """The Cholesky factor of a correlation matrix. Each row breaks a stick of squared length 1."""
    eye = torch.eye(below.shape[-1], dtype=below.dtype)
    return (below + eye) * _left_before((1 - below.square()).sqrt())[..., :-1]


class CorrCholeskyTransform(Transform):
    """From n (n - 1) / 2 numbers onto the Cholesky factors of correlation matrices of side n."""

    bijective, _settings = True, ()
    domain, codomain = constraints.real_vector, constraints.corr_cholesky

    def forward_shape(self, shape: Shape) -> Any:
        _check_rank(self, shape, 1)
        return Size((*shape[:-1], *[_side_of_triangle(shape[-1], -1)] * 2))

    def inverse_shape(self, shape: Shape) -> Any:
        _check_rank(self, shape, 2)
        return Size((*shape[:-2], math.comb(shape[-1], 2)))

    def _squared_length_left(self, y: Any) -> Any:
        return tril_matrix_to_vec(1 - functional.pad(y.square().cumsum(-1), (1, -1)), -1)

    def _call(self, x: Any) -> Any:
        limit = 1 - torch.finfo(x.dtype).eps
        return _from_partial_correlations(vec_to_tril_matrix(x.tanh().clamp(-limit, limit), -1))

    def _inverse(self, y: Any) -> Any:
        return (tril_matrix_to_vec(y, -1) * self._squared_length_left(y).rsqrt()).atanh()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        by_tanh = TanhTransform().log_abs_det_jacobian(x, None)
        return (by_tanh + self._squared_length_left(y).log() / 2).sum(-1)


class LowerCholeskyTransform(Transform):
    """Keeps the lower triangle, and takes the exponential of the diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky
    _settings = ()

    def _call(self, x: Any) -> Any:
        return x.tril(-1) + linalg.diagonal(x).exp().diag_embed()

    def _inverse(self, y: Any) -> Any:
        return y.tril(-1) + linalg.diagonal(y).log().diag_embed()


class PositiveDefiniteTransform(Transform):
    """The matrix whose Cholesky factor `LowerCholeskyTransform` gives."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.positive_definite
    _settings = ()

    def _call(self, x: Any) -> Any:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Any) -> Any:
        return LowerCholeskyTransform().inv(linalg.cholesky(y))


publish_module(globals())
