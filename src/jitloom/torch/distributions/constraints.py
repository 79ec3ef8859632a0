"""Sets of values, each of which can `check` a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jitloom.torch import linalg
from jitloom.torch._compat.absent import publish_module


class Constraint:
    is_discrete = False
    event_dim = 0

    def check(self, value: Any) -> Any:
        """A boolean for each event in `value`."""
        raise NotImplementedError(f"{type(self).__name__} does not define check.")


class _Holds(Constraint):
    def __init__(self, test: Callable[[Any], Any], **facts: Any) -> None:
        self._test = test
        vars(self).update(facts)

    def check(self, value: Any) -> Any:
        return self._test(value)


def interval(lower_bound: Any, upper_bound: Any) -> Constraint:
    bounds = {"lower_bound": lower_bound, "upper_bound": upper_bound}
    return _Holds(lambda x: (lower_bound <= x) & (x <= upper_bound), **bounds)


def greater_than(lower_bound: Any) -> Constraint:
    return _Holds(lambda x: x > lower_bound, lower_bound=lower_bound)


def greater_than_eq(lower_bound: Any) -> Constraint:
    return interval(lower_bound, math.inf)


def less_than(upper_bound: Any) -> Constraint:
    return _Holds(lambda x: x < upper_bound, upper_bound=upper_bound)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    def test(x: Any) -> Any:
        holds = base_constraint.check(x)
        return holds.reshape(*holds.shape[: holds.ndim - reinterpreted_batch_ndims], -1).all(-1)

    rank = base_constraint.event_dim + reinterpreted_batch_ndims
    return _Holds(test, event_dim=rank, is_discrete=base_constraint.is_discrete)


def _is_positive_definite(x: Any) -> Any:
    is_symmetric = x.isclose(x.mT, atol=1e-6).flatten(-2).all(-1)
    return is_symmetric & (linalg.eigvalsh(x.detach())[..., 0] > 0)


real = _Holds(lambda x: x == x)
real_vector = independent(real, 1)
positive, nonnegative, unit_interval = greater_than(0), greater_than_eq(0), interval(0, 1)
boolean = _Holds(lambda x: (x == 0) | (x == 1), is_discrete=True)
nonnegative_integer = _Holds(lambda x: (x % 1 == 0) & (x >= 0), is_discrete=True)
simplex = _Holds(lambda x: (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-6), event_dim=1)
positive_definite = _Holds(_is_positive_definite, event_dim=2)

publish_module(globals())
