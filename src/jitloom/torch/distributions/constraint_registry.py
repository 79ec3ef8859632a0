"""Transforms from unconstrained numbers onto a constraint.

Those of `biject_to` are bijections with a Jacobian. Those of `transform_to` may have more inputs
than they need, which suits an optimiser.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.distributions import constraints, transforms
from jitloom.torch.distributions.constraints import Constraint
from jitloom.torch.distributions.transforms import AffineTransform, ComposeTransform, Transform


class ConstraintRegistry:
    """Call it with a constraint to get the transform."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Callable[[Any], Transform] | None = None) -> Any:
        """Have `factory` serve a class of constraints, or an instance's. It also decorates."""
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, Constraint):
            raise TypeError(f"register takes a Constraint or its class, not {constraint!r}.")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"No transform is registered for {constraint!r}.")
        return self._registry[type(constraint)](constraint)


def _then_affine(first: Transform, loc: Any, scale: Any) -> Transform:
    return ComposeTransform([first, AffineTransform(loc, scale)])


def _above(bounded: Any) -> Transform:
    return _then_affine(transforms.ExpTransform(), bounded.lower_bound, 1)


def _below(bounded: Any) -> Transform:
    return _then_affine(transforms.ExpTransform(), bounded.upper_bound, -1)


def _between(bounded: Any) -> Transform:
    low, high = bounded.lower_bound, bounded.upper_bound
    if all(isinstance(x, int | float) for x in (low, high)) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return _then_affine(transforms.SigmoidTransform(), low, high - low)


def _registry(own: dict[Any, Callable[[Any], Transform]]) -> ConstraintRegistry:
    registry = ConstraintRegistry()
    factories: dict[Any, Callable[[Any], Transform]] = {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: _above,
        constraints.greater_than_eq: _above,
        constraints.less_than: _below,
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.corr_cholesky: lambda _: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda whole: transforms.IndependentTransform(
            registry(whole.base_constraint), whole.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda whole: transforms.CatTransform(
            [registry(each) for each in whole.cseq], whole.dim, whole.lengths
        ),
        constraints.stack: lambda whole: transforms.StackTransform(
            [registry(each) for each in whole.cseq], whole.dim
        ),
    }
    for constraint, factory in (factories | own).items():
        registry.register(constraint, factory)
    return registry


biject_to = _registry({constraints.simplex: lambda _: transforms.StickBreakingTransform()})
transform_to = _registry(
    {
        constraints.simplex: lambda _: transforms.SoftmaxTransform(),
        constraints.lower_cholesky: lambda _: transforms.LowerCholeskyTransform(),
        constraints.positive_definite: lambda _: transforms.PositiveDefiniteTransform(),
        constraints.positive_semidefinite: lambda _: transforms.PositiveDefiniteTransform(),
    }
)

publish_module(globals())
