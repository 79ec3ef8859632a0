"""The gamma function and its relatives."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from jitloom._engine.ops import special
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._var import tensor
from jitloom._var.recording import VarLike, as_var, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


class _AlsoAClass:
    """Jittor has `Function`s here, so `f.apply(x)` and `f()(x)` work beside `f(x)`."""

    apply: Any

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        return cls.apply(*args, **keywords) if args or keywords else cls.apply


class lgamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`lgamma(x)` is the logarithm of the gamma function's absolute value."""

    @staticmethod
    def apply(x: VarLike) -> Var:
        """The same as `lgamma(x)`."""
        return record(special.lgamma, as_var(x))


class digamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`digamma(x)` is the derivative of `lgamma`."""

    @staticmethod
    def apply(x: VarLike) -> Var:
        """The same as `digamma(x)`."""
        return polygamma.apply(x, 0)


class polygamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`polygamma(x, n)` is derivative number `n` of `digamma`."""

    @staticmethod
    def apply(x: VarLike, n: int) -> Var:
        """The same as `polygamma(x, n)`."""
        return record(special.polygamma, as_var(x), order=operator.index(n))


def igamma(alpha: VarLike, x: VarLike) -> Var:
    """The regularised lower incomplete gamma function. It is computed at once, on the host."""
    lower: Var = run_host_op(tensor.Var, special.IGAMMA, as_var(alpha), as_var(x))[0]
    return lower
