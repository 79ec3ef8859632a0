"""Distributions that are made of others: by a function, or as a mixture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributions._base import Distribution, Shape, broadcast_all, summed_over_last
from jitloom.torch.distributions._continuous import Exponential
from jitloom.torch.distributions._discrete import Categorical
from jitloom.torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    Transform,
)


class TransformedDistribution(Distribution):
    """That of a draw from `base_distribution` after `transforms`, which may broadcast it."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        self._whole = ComposeTransform(self.transforms)
        base, event_rank = base_distribution, len(base_distribution.event_shape)
        shape = self._whole.forward_shape(base._extended_shape())
        if shape != base._extended_shape():  # each element of the batch needs its own draw
            base = base.expand(shape[: len(shape) - event_rank])
        self.base_dist, self.has_rsample = base, base.has_rsample
        cut = len(shape) - max(event_rank, self._whole.event_dim)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    def sample(self, sample_shape: Shape = ()) -> Any:
        with torch.no_grad():
            return self._whole(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Any:
        return self._whole(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        rank, y, log_det = len(self.event_shape), value, 0
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            own = transform.log_abs_det_jacobian(x, y)
            y, log_det = x, log_det + summed_over_last(own, rank - transform.event_dim)
        base = self.base_dist.log_prob(y)
        return summed_over_last(base, rank - len(self.base_dist.event_shape)) - log_det


class Pareto(TransformedDistribution):
    """With a density from `scale` on in proportion to `x ** -(alpha + 1)`."""

    alpha = property(lambda self: self.base_dist.rate)

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, alpha = broadcast_all(scale, alpha)
        steps = ExpTransform(), AffineTransform(0, self.scale)
        super().__init__(Exponential(alpha, validate_args), steps, validate_args)


class MixtureSameFamily(Distribution):
    """`mixture_distribution` picks along the last batch axis of `component_distribution`."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        choice, parts = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical) or choice.probs.shape[-1:] != parts.batch_shape[-1:]:
            raise ShapeError(f"A mixture needs a Categorical over the last batch axis of {parts}.")
        self.mixture_distribution = choice
        self.component_distribution: Any = parts
        super().__init__(parts.batch_shape[:-1], parts.event_shape, validate_args)
        self._axis = -1 - len(self.event_shape)

    def _averaged(self, each: Tensor) -> Any:
        weights = self.mixture_distribution.probs[..., *[None] * len(self.event_shape)]
        return (weights * each).sum(self._axis)

    @property
    def mean(self) -> Any:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Any:
        parts = self.component_distribution
        return self._averaged(parts.variance + (parts.mean - self.mean.unsqueeze(self._axis)) ** 2)

    def sample(self, sample_shape: Shape = ()) -> Any:
        chosen = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        draws = self.component_distribution.sample(sample_shape)
        places = chosen[..., *[None] * -self._axis]
        return draws.take_along_dim(places, self._axis).squeeze(self._axis)

    def log_prob(self, value: Tensor) -> Any:
        each = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits).logsumexp(-1)
