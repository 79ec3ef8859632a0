"""What all distributions share, and the divergence between two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.tensor.host_indexing import bounds_on_host
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.recording import Op, record, shape_of
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions.utils import _sum_rightmost, lazy_property
from jitloom.torch.distributions.utils import broadcast_all as broadcast_all

Shape = Sequence[int]


class Distribution:
    """The base class. Parameters and values are checked, unless `validate_args=False`.

    A subclass names the constraints of its parameters in `arg_constraints`, and that of its values
    in `support`.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    _validate_args = True
    _batched: ClassVar[tuple[str, ...]] = ()
    """The tensors and distributions that `expand` repeats. Their axes begin with the batch's."""

    batch_shape = property(lambda self: self._batch_shape)
    event_shape = property(lambda self: self._event_shape)
    # Older pickles hold the shapes under the public names.
    _batch_shape = lazy_property(lambda self: self._stored("batch_shape"))
    _event_shape = lazy_property(lambda self: self._stored("event_shape"))

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super().__init__()  # it may be a Module too

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off for all."""
        Distribution._validate_args = bool(value)

    def _stored(self, name: str) -> Any:
        if name not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no {name} yet.")
        return vars(self)[name]

    def _declared(self, name: str) -> Any:
        """`arg_constraints` or `support`, which a subclass may leave out."""
        try:
            return getattr(self, name)
        except NotImplementedError:
            return None

    def _is_lazy(self, name: str) -> bool:
        return isinstance(getattr(type(self), name, None), lazy_property)

    def _require(self, what: str, holds: Callable[[], Tensor]) -> None:
        if self._validate_args and not holds().all():
            raise ValueError(f"{type(self).__name__} needs {what}.")

    def _require_in(self, checks: Sequence[tuple[str, constraints.Constraint, Any]]) -> None:
        """Most pass by their least and greatest elements, which takes one flush and no op."""
        ranges = [constraints._range_of(constraint, value) for _, constraint, value in checks]
        found = iter(bounds_on_host([x[2] for n, x in enumerate(checks) if ranges[n]]))
        for (name, constraint, value), allowed in zip(checks, ranges, strict=True):
            bounds = allowed and next(found)
            if not (allowed and bounds and allowed[0] <= bounds[0] and bounds[1] <= allowed[1]):
                self._require(f"its {name} within {constraint!r}", partial(constraint.check, value))

    def _validate_parameters(self) -> None:
        checks = []
        for name, constraint in (self._declared("arg_constraints") or {}).items():
            is_given = name in vars(self) or not self._is_lazy(name)
            if is_given and not constraints.is_dependent(constraint):
                checks.append((name, constraint, getattr(self, name)))
        self._require_in(checks)

    def _validate_sample(self, value: Any) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"{type(self).__name__} takes a Tensor, not {type(value).__name__}.")
        shape, event = shape_of(value), self._event_shape
        own = *self._batch_shape, *event
        is_event = shape[len(shape) - len(event) :] == event
        pairs = zip(reversed(shape), reversed(own), strict=False)
        if shape != own and (not is_event or any(a != b and 1 not in (a, b) for a, b in pairs)):
            raise ShapeError(
                f"{type(self).__name__} of batch_shape {list(self.batch_shape)} and event_shape "
                f"{list(self.event_shape)} cannot take a value of shape {list(shape)}."
            )
        if (support := self._declared("support")) is not None:
            self._require_in([("values", support, value)])

    def _checked(self, value: Any) -> Any:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}.")

    @property
    def arg_constraints(self) -> Any:
        """A constraint for each parameter, by its name."""
        raise self._lacks("arg_constraints")

    @property
    def support(self) -> Any:
        """The constraint that each draw meets."""
        raise self._lacks("support")

    def sample(self, sample_shape: Shape = ()) -> Any:
        """Draws of `sample_shape + batch_shape + event_shape`, with no gradient."""
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        """`sample`, through which gradients reach the parameters."""
        raise self._lacks("rsample")

    def sample_n(self, n: int) -> Any:
        """An older way to write `sample((n,))`."""
        return self.sample((n,))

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

    def enumerate_support(self, expand: bool = True) -> Any:
        """Each value along a first axis. The batch's axes follow, of size 1 unless `expand`."""
        raise self._lacks("enumerate_support")

    def _over_batch(self, values: Tensor, expand: bool) -> Any:
        values = values.reshape(len(values), *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(self._extended_shape([len(values)])) if expand else values

    def perplexity(self) -> Any:
        """The exponential of the entropy."""
        return self.entropy().exp()

    @property
    def mean(self) -> Any:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Any:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Any:
        """The expected squared distance from the mean."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Any:
        """The root of the variance."""
        return self.variance.sqrt()

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """The blank instance that the `expand` of `cls` fills."""
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise self._lacks(f"expand, though it has another __init__ than {cls.__name__}")
        return self.__new__(type(self)) if _instance is None else _instance

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """The same distribution, repeated to a larger batch."""
        if not self._batched:
            raise self._lacks("expand")
        larger: Self = self._get_checked_instance(type(self), _instance)
        rank = len(self.batch_shape)
        for name, x in vars(self).items():
            if name in self._batched:
                shape = x.batch_shape if isinstance(x, Distribution) else x.shape
                vars(larger)[name] = x.expand(Size((*batch_shape, *shape[rank:])))
            elif not self._is_lazy(name):
                vars(larger).setdefault(name, x)
        larger._batch_shape, larger._event_shape = Size(batch_shape), self._event_shape
        return larger

    def __repr__(self) -> str:
        given = [(k, vars(self).get(k)) for k in self._declared("arg_constraints") or ()]
        shown = [f"{k}: {x if x.numel() == 1 else x.shape}" for k, x in given if x is not None]
        return f"{type(self).__name__}({', '.join(shown)})"


class ExponentialFamily(Distribution):
    """Define `_natural_params` and `_log_normalizer`, whose gradient gives the divergence.

    `_mean_carrier_measure` gives the entropy too.
    """

    _natural_params: Any
    _log_normalizer: Any
    _mean_carrier_measure: Any

    def _tangent_plane(self, at: Sequence[Any]) -> Any:
        """The tangent plane of the log-normaliser at these parameters, taken `at` others."""
        with torch.enable_grad():
            own = [
                x if x.requires_grad else x.detach().requires_grad_() for x in self._natural_params
            ]
            own = [x.clone() for x in own]  # one may be computed from another
            height = self._log_normalizer(*own)
            slopes = torch.autograd.grad(height.sum(), own, create_graph=True)
        for slope, x, y in zip(slopes, own, at, strict=True):
            height = height + _sum_rightmost(slope * (y - x), x.ndim - len(self.batch_shape))
        return height

    def entropy(self) -> Any:
        return self._tangent_plane([0] * len(self._natural_params)) - self._mean_carrier_measure


class Formulas(NamedTuple):
    log_prob: Op
    entropy: Op | None = None
    divergence: Op | None = None


class ByFormula(Distribution):
    """One whose measures are composites of `_operands`."""

    _formulas: ClassVar[Formulas]

    def _operands(self) -> Sequence[Tensor]:
        return [getattr(self, name) for name in self._batched]

    def log_prob(self, value: Tensor) -> Any:
        return record(self._formulas.log_prob, self._checked(value), *self._operands())

    def entropy(self) -> Any:
        if self._formulas.entropy is None:
            raise self._lacks("entropy")
        return record(self._formulas.entropy, *self._operands())


class Independent(Distribution):
    """`base_distribution`, with its last `reinterpreted_batch_ndims` batch axes as one event."""

    arg_constraints, _batched = {}, ("base_dist",)
    has_rsample = lazy_property(lambda self: self.base_dist.has_rsample)
    mean = property(lambda self: self.base_dist.mean)
    mode = property(lambda self: self.base_dist.mode)
    variance = property(lambda self: self.base_dist.variance)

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
        self.base_dist, self.reinterpreted_batch_ndims = base, reinterpreted_batch_ndims
        super().__init__(batch[:kept], batch[kept:] + base.event_shape, validate_args)

    @constraints.dependent_property
    def support(self) -> Any:
        base, rank = self.base_dist.support, self.reinterpreted_batch_ndims
        return constraints.independent(base, rank) if rank else base

    @property
    def has_enumerate_support(self) -> bool:
        return not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> Any:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support")
        return self.base_dist.enumerate_support(expand)

    def sample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Any:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Any:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r}, {self.reinterpreted_batch_ndims})"


_REGISTERED: dict[tuple[type, type], Callable[..., Any]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Any], Any]:
    """A decorator for the function that gives `kl_divergence` for these two kinds."""

    def register(function: Any) -> Any:
        _REGISTERED[type_p, type_q] = function
        return function

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Any:
    """KL(p || q), by the function of `register_kl` for their nearest classes."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if (first, second) in _REGISTERED:
                return _REGISTERED[first, second](p, q)
    raise unsupported(f"kl_divergence from {type(p).__name__} to {type(q).__name__}")
