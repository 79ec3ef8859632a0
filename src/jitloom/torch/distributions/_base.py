"""What all distributions share, and the divergence between two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, ClassVar, NamedTuple, Self

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.recording import Op, record
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

Shape = Sequence[int]


def broadcast_all(*values: Any) -> tuple[Any, ...]:
    """Tensors of one shape. Numbers take the dtype of the first tensor."""
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), torch.get_default_dtype())
    return tuple(torch.broadcast_tensors(*[as_tensor(x, dtype) for x in values]))


def as_tensor(x: Any, dtype: Any) -> Any:
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype)


def summed_over_last(x: Any, count: int) -> Any:
    return x.sum(list(range(-count, 0))) if count else x


class Distribution:
    """The base class. Parameters and values are checked at once, unless `validate_args=False`."""

    has_rsample = False
    _validate_args = True

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off for all. They read elements, and so make the program wait."""
        Distribution._validate_args = bool(value)

    def _require(self, what: str, holds: Callable[[], Tensor]) -> None:
        if self._validate_args and not holds().all():
            raise ValueError(f"{type(self).__name__} needs {what}.")

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _lacks(self, what: str) -> NotImplementedError:
        return unsupported(f"{type(self).__name__}.{what}")

    def sample(self, sample_shape: Shape = ()) -> Any:
        """Draws of `sample_shape + batch_shape + event_shape`, with no gradient."""
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        """`sample`, through which gradients reach the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Any:
        """The logarithm of the density or the probability at `value`."""
        raise self._lacks("log_prob")

    def entropy(self) -> Any:
        """The mean of `-log_prob`."""
        raise self._lacks("entropy")

    def cdf(self, value: Tensor) -> Any:
        """The probability of at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Any:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def perplexity(self) -> Any:
        """The exponential of the entropy."""
        return self.entropy().exp()

    @property
    def variance(self) -> Any:
        """The expected squared distance from the mean."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Any:
        """The root of the variance."""
        return self.variance.sqrt()

    def expand(self, batch_shape: Shape) -> Self:
        """The same distribution, repeated to a larger batch."""
        larger, rank = copy(self), len(self.batch_shape)
        for name, x in vars(self).items():
            if isinstance(x, Tensor):
                setattr(larger, name, x.expand(*batch_shape, *x.shape[rank:]))
            elif isinstance(x, Distribution):
                setattr(larger, name, x.expand((*batch_shape, *x.batch_shape[rank:])))
        larger.batch_shape = Size(batch_shape)
        return larger

    def _divergence_from(self, other: Any) -> Any:
        raise self._lacks("kl_divergence")

    def __repr__(self) -> str:
        shapes = f"batch_shape={list(self.batch_shape)}, event_shape={list(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"


class Formulas(NamedTuple):
    log_prob: Op
    entropy: Op | None = None
    divergence: Op | None = None


class ByFormula(Distribution):
    """One whose measures are composites of the attributes in `_parameter_names`."""

    _parameter_names: ClassVar[tuple[str, ...]]
    _formulas: ClassVar[Formulas]

    def _parameters(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._parameter_names]

    def _supports(self, value: Any) -> Any:
        return ~value.isnan()

    def _checked(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            raise ValueError(f"{type(self).__name__} takes a Tensor, not {type(value).__name__}.")
        if value.shape[value.ndim - len(self.event_shape) :] != self.event_shape:
            raise ShapeError(f"{self!r} cannot take a value of shape {list(value.shape)}.")
        self._require("values within its support", lambda: self._supports(value))
        return value

    def log_prob(self, value: Tensor) -> Any:
        return record(self._formulas.log_prob, self._checked(value), *self._parameters())

    def entropy(self) -> Any:
        if self._formulas.entropy is None:
            raise self._lacks("entropy")
        return record(self._formulas.entropy, *self._parameters())

    def _divergence_from(self, other: Any) -> Any:
        if self._formulas.divergence is None:
            raise self._lacks("kl_divergence")
        return record(self._formulas.divergence, *self._parameters(), *other._parameters())


class Independent(Distribution):
    """`base_distribution`, with its last `reinterpreted_batch_ndims` batch axes as one event."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        base, batch = base_distribution, base_distribution.batch_shape
        kept = len(batch) - reinterpreted_batch_ndims
        if not 0 <= kept <= len(batch):
            raise ShapeError(f"{base!r} has no {reinterpreted_batch_ndims} batch axes.")
        super().__init__(batch[:kept], batch[kept:] + base.event_shape, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base, reinterpreted_batch_ndims
        self.has_rsample = base.has_rsample

    def _summed(self, x: Any) -> Any:
        return summed_over_last(x, self.reinterpreted_batch_ndims)

    mean = property(lambda self: self.base_dist.mean)
    mode = property(lambda self: self.base_dist.mode)
    variance = property(lambda self: self.base_dist.variance)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Any:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Any:
        return self._summed(self.base_dist.entropy())

    def _divergence_from(self, other: Any) -> Any:
        if self.reinterpreted_batch_ndims != other.reinterpreted_batch_ndims:
            raise unsupported(f"kl_divergence from {self!r} to {other!r}")
        return self._summed(kl_divergence(self.base_dist, other.base_dist))


_REGISTERED: dict[tuple[type, type], Callable[..., Any]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Any], Any]:
    """A decorator for the function that gives `kl_divergence` for these two kinds."""

    def register(function: Any) -> Any:
        _REGISTERED[type_p, type_q] = function
        return function

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Any:
    """KL(p || q), for two of one kind or for kinds given to `register_kl`."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if (first, second) in _REGISTERED:
                return _REGISTERED[first, second](p, q)
    # The nearest class that defines the divergence says what counts as the same kind.
    own = next(k for k in type(p).__mro__ if {"_formulas", "_divergence_from"} & vars(k).keys())
    if own is Distribution or not isinstance(q, own):
        raise unsupported(f"kl_divergence from {type(p).__name__} to {type(q).__name__}")
    return p._divergence_from(q)
