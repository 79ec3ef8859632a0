"""Sets of values, each of which can `check` a tensor.

The classes have PyTorch's private names, which libraries extend and register transforms for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.ops.distributions import on_simplex
from jitloom.torch import linalg
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor


class Constraint:
    """Define `check`. An event is the last `event_dim` axes of a value."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Any) -> Any:
        """A boolean for each event in `value`."""
        raise NotImplementedError(f"{type(self).__name__} does not define check.")

    def __repr__(self) -> str:
        bounds = [
            f"{name}={'...' if isinstance(x, Tensor) else x}"  # printing would compute it
            for name, x in vars(self).items()
            if name.endswith(("_bound", "_constraint"))
        ]
        return f"{type(self).__name__.lstrip('_')}({', '.join(bounds)})"


def _all_over_last(holds: Any, count: int) -> Any:
    if holds.ndim < count:
        raise ValueError(f"An event has {count} axes here, but the value has {holds.ndim}.")
    return holds.flatten(-count).all(-1) if count else holds


class _Dependent(Constraint):
    """A set that depends on other values, of which at most the kind and the rank are known."""

    def __init__(self, *, is_discrete: Any = NotImplemented, event_dim: Any = NotImplemented):
        self._is_discrete, self._event_dim = is_discrete, event_dim

    def _known(self, name: str) -> Any:
        if (fact := getattr(self, f"_{name}")) is NotImplemented:
            raise NotImplementedError(f"The {name} of this constraint depends on an instance.")
        return fact

    is_discrete: Any = property(lambda self: self._known("is_discrete"))
    event_dim: Any = property(lambda self: self._known("event_dim"))

    def __call__(self, **facts: Any) -> _Dependent:
        return _Dependent(
            **{"is_discrete": self._is_discrete, "event_dim": self._event_dim} | facts
        )

    def check(self, value: Any) -> Any:
        raise ValueError("A dependent constraint cannot check a value.")


class _DependentProperty(property, _Dependent):
    """A property that is a dependent constraint on its class."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, **facts: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **facts)

    def __call__(self, fn: Callable[[Any], Any]) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, is_discrete=self._is_discrete, event_dim=self._event_dim)


def is_dependent(constraint: Constraint) -> bool:
    """Whether it is `dependent` or a `dependent_property`."""
    return isinstance(constraint, _Dependent)


# Numbers


class _Real(Constraint):
    def check(self, value: Any) -> Any:
        return value == value


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Any) -> Any:
        return (value == 0) | (value == 1)


class _BoundedBelow(Constraint):
    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound


class _BoundedAbove(Constraint):
    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound


class _Bounded(Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound


class _GreaterThan(_BoundedBelow):
    def check(self, value: Any) -> Any:
        return value > self.lower_bound


class _GreaterThanEq(_BoundedBelow):
    def check(self, value: Any) -> Any:
        return value >= self.lower_bound


class _LessThan(_BoundedAbove):
    def check(self, value: Any) -> Any:
        return value < self.upper_bound


class _Interval(_Bounded):
    def check(self, value: Any) -> Any:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class _HalfOpenInterval(_Bounded):
    def check(self, value: Any) -> Any:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class _IntegerInterval(_Bounded):
    is_discrete = True

    def check(self, value: Any) -> Any:
        return (value % 1 == 0) & (value >= self.lower_bound) & (value <= self.upper_bound)


class _IntegerGreaterThan(_BoundedBelow):
    is_discrete = True

    def check(self, value: Any) -> Any:
        return (value % 1 == 0) & (value >= self.lower_bound)


class _IntegerLessThan(_BoundedAbove):
    is_discrete = True

    def check(self, value: Any) -> Any:
        return (value % 1 == 0) & (value <= self.upper_bound)


# Vectors


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Any) -> Any:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Any) -> Any:
        rounding = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        return record(on_simplex, value if value.ndim else value[None], max(1e-6, 2 * rounding))


class _Multinomial(_BoundedAbove):
    is_discrete, event_dim = True, 1

    def check(self, value: Any) -> Any:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


# Matrices


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Any:
        return _all_over_last(value.tril() == value, 2)


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Any:
        return lower_triangular.check(value) & (linalg.diagonal(value) > 0).all(-1)


class _CorrCholesky(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Any:
        rounding = 10 * value.shape[-1] * torch.finfo(value.dtype).eps
        lengths = linalg.vector_norm(value.detach(), dim=-1)
        return lower_cholesky.check(value) & ((lengths - 1).abs() <= rounding).all(-1)


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Any) -> Any:
        return torch.full(value.shape[:-2], value.shape[-2] == value.shape[-1])


class _Symmetric(_Square):
    def check(self, value: Any) -> Any:
        if value.shape[-2] != value.shape[-1]:
            return super().check(value)
        return _all_over_last(value.isclose(value.mT, atol=1e-6), 2)


class _PositiveSemidefinite(_Symmetric):
    def check(self, value: Any) -> Any:
        holds = super().check(value)
        return (linalg.eigvalsh(value.detach()) >= 0).all(-1) if holds.all() else holds


class _PositiveDefinite(_Symmetric):
    def check(self, value: Any) -> Any:
        holds = super().check(value)
        return linalg.cholesky_ex(value.detach()).info == 0 if holds.all() else holds


# Made of others


class _IndependentConstraint(Constraint):
    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(
        lambda self: self.base_constraint.event_dim + self.reinterpreted_batch_ndims
    )

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    def check(self, value: Any) -> Any:
        return _all_over_last(self.base_constraint.check(value), self.reinterpreted_batch_ndims)


class MixtureSameFamilyConstraint(Constraint):
    """What each component takes, where `base_constraint` has a last batch axis of components."""

    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(lambda self: self.base_constraint.event_dim)

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint

    def check(self, value: Any) -> Any:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)


class _Cat(Constraint):
    is_discrete: Any = property(lambda self: any(each.is_discrete for each in self.cseq))
    event_dim: Any = property(lambda self: max(each.event_dim for each in self.cseq))

    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)

    def check(self, value: Any) -> Any:
        pairs = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return torch.cat([each.check(part) for each, part in pairs], self.dim)


class _Stack(Constraint):
    is_discrete: Any = property(lambda self: any(each.is_discrete for each in self.cseq))

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        rank = max(each.event_dim for each in self.cseq)
        self.event_dim = rank + (self.dim + rank < 0)

    def check(self, value: Any) -> Any:
        pairs = zip(self.cseq, value.unbind(self.dim), strict=True)
        return torch.stack([each.check(part) for each, part in pairs], self.dim)


_WITHOUT_GAPS = (
    _Real,
    _GreaterThan,
    _GreaterThanEq,
    _Interval,
    _IntegerInterval,
    _IntegerGreaterThan,
)


def _range_of(constraint: Any, value: Any) -> tuple[float, float] | None:
    """Two numbers such that `value` passes if all its elements lie from one to the other."""
    rank = 0
    while type(constraint) is _IndependentConstraint:
        rank, constraint = rank + constraint.reinterpreted_batch_ndims, constraint.base_constraint
    if type(constraint) not in _WITHOUT_GAPS or not isinstance(value, Tensor) or value._parts:
        return None
    is_open, own = type(constraint) is _GreaterThan, value._storage.stored.type
    low = getattr(constraint, "lower_bound", -math.inf)
    high = getattr(constraint, "upper_bound", math.inf)
    if type(low) not in (int, float) or type(high) not in (int, float) or len(own.shape) < rank:
        return None
    if constraint.is_discrete and not own.dtype.is_integer:
        return None
    if is_open and low != 0:  # another bound may round to an element
        return None
    return math.ulp(0) if is_open else low, high


dependent, dependent_property = _Dependent(), _DependentProperty
independent, cat, stack = _IndependentConstraint, _Cat, _Stack
greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
real, boolean = _Real(), _Boolean()
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
nonnegative_integer, positive_integer = _IntegerGreaterThan(0), _IntegerGreaterThan(1)
real_vector, one_hot, simplex, multinomial = (
    independent(real, 1),
    _OneHot(),
    _Simplex(),
    _Multinomial,
)
lower_triangular, lower_cholesky = _LowerTriangular(), _LowerCholesky()
corr_cholesky, square, symmetric = _CorrCholesky(), _Square(), _Symmetric()
positive_semidefinite, positive_definite = _PositiveSemidefinite(), _PositiveDefinite()

publish_module(globals())
