"""Invertible functions, with the log-determinants of their Jacobians."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.ops.activations import log_sigmoid
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.recording import record
from jitloom.torch.distributions import constraints
from jitloom.torch.distributions._base import Shape, as_tensor, summed_over_last


class Transform:
    """Define `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1`, inverting the last result gives back its argument exactly.
    """

    bijective = False
    domain: constraints.Constraint = constraints.real
    codomain: constraints.Constraint = constraints.real

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size is 0 or 1, but got {cache_size}.")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        return self.codomain.event_dim

    @property
    def inv(self) -> Transform:
        return _Inverse(self)

    def forward_shape(self, shape: Shape) -> Shape:
        """That of the result, for an argument of `shape`."""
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


class _Inverse(Transform):
    def __init__(self, forward: Transform) -> None:
        super().__init__()
        self._forward, self.bijective = forward, forward.bijective
        self.domain, self.codomain = forward.codomain, forward.domain

    def forward_shape(self, shape: Shape) -> Shape:
        return self._forward.forward_shape(shape)  # broadcasting is the same both ways

    def _call(self, x: Any) -> Any:
        return self._forward._inv_call(x)

    def _inverse(self, y: Any) -> Any:
        return self._forward(y)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return -self._forward.log_abs_det_jacobian(y, x)


class ComposeTransform(Transform):
    """Each of `parts` in turn."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts, self.bijective = list(parts), all(part.bijective for part in parts)
        rank = max((part.event_dim for part in parts), default=0)
        self.domain = self.codomain = constraints.independent(constraints.real, rank)

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def _call(self, x: Any) -> Any:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Any) -> Any:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        total = 0
        for part in self.parts:
            before, x = x, part(x)
            log_det = part.log_abs_det_jacobian(before, x)
            total = total + summed_over_last(log_det, self.event_dim - part.event_dim)
        return total if self.parts else torch.zeros_like(x)


class AffineTransform(Transform):
    bijective = True

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def forward_shape(self, shape: Shape) -> Any:
        own = [getattr(each, "shape", ()) for each in (self.loc, self.scale)]
        return torch.broadcast_shapes(shape, *own)

    def _call(self, x: Any) -> Any:
        return self.loc + self.scale * x

    def _inverse(self, y: Any) -> Any:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        log_det = as_tensor(self.scale, x.dtype).abs().log()
        return summed_over_last(log_det.expand_as(y), self.event_dim)


class ExpTransform(Transform):
    bijective, codomain = True, constraints.positive

    def _call(self, x: Any) -> Any:
        return x.exp()

    def _inverse(self, y: Any) -> Any:
        return y.log()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return x


def _log_slope_of_sigmoid(x: Any) -> Any:
    return record(log_sigmoid, x) + record(log_sigmoid, -x)


class SigmoidTransform(Transform):
    """It stays off 0 and 1, so that it can be inverted."""

    bijective, codomain = True, constraints.unit_interval

    def _call(self, x: Any) -> Any:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Any) -> Any:
        return self._inside(y).logit()

    def _inside(self, y: Any) -> Any:
        limits = torch.finfo(y.dtype)
        return y.clamp(limits.tiny, 1 - limits.eps)

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return _log_slope_of_sigmoid(x)


class TanhTransform(Transform):
    bijective, codomain = True, constraints.interval(-1, 1)

    def _call(self, x: Any) -> Any:
        return x.tanh()

    def _inverse(self, y: Any) -> Any:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Any, y: Any) -> Any:
        return _log_slope_of_sigmoid(2 * x) + math.log(4)


publish_module(globals())
