"""Normalising each channel of each sample."""

from __future__ import annotations

from typing import Any

from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules.batchnorm import _NormBase

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Any:
        self._check_input_dim(input)
        is_unbatched = input.ndim in self._ranks[:1]
        state = self.running_mean, self.running_var, self.weight, self.bias
        options = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        output = functional.instance_norm(input[None] if is_unbatched else input, *state, *options)
        return output[0] if is_unbatched else output


class InstanceNorm1d(_InstanceNorm):
    _ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    _ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    _ranks = 4, 5
