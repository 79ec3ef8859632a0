"""einops's layers as modules, under the path that Jittor's programs import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops.layers import RearrangeMixin, ReduceMixin
from einops.layers._einmix import _EinmixMixin

from jitloom._jittor import init, nn
from jitloom._jittor.array_ops import einsum
from jitloom._jittor.var import Var

__all__ = ["EinMix", "Rearrange", "Reduce"]


class Rearrange(RearrangeMixin, nn.Module):
    """`Rearrange(pattern, **axes_lengths)` applies `einops.rearrange`."""

    execute = RearrangeMixin._apply_recipe


class Reduce(ReduceMixin, nn.Module):
    """`Reduce(pattern, reduction, **axes_lengths)` applies `einops.reduce`."""

    execute = ReduceMixin._apply_recipe


class EinMix(_EinmixMixin, nn.Module):
    """`EinMix(pattern, weight_shape, bias_shape=None, **axes_lengths)` is a linear layer."""

    def _create_parameters(
        self,
        weight_shape: Sequence[int],
        weight_bound: float,
        bias_shape: Sequence[int] | None,
        bias_bound: float,
    ) -> None:
        self.weight = init.uniform(weight_shape, low=-weight_bound, high=weight_bound)
        self.bias = None
        if bias_shape is not None:
            self.bias = init.uniform(bias_shape, low=-bias_bound, high=bias_bound)

    def _create_rearrange_layers(
        self,
        pre_reshape_pattern: str | None,
        pre_reshape_lengths: Any,
        post_reshape_pattern: str | None,
        post_reshape_lengths: Any,
    ) -> None:
        self.pre_rearrange = _rearranging(pre_reshape_pattern, pre_reshape_lengths)
        self.post_rearrange = _rearranging(post_reshape_pattern, post_reshape_lengths)

    def execute(self, x: Var) -> Any:
        mixed = einsum(self.einsum_pattern, self.pre_rearrange(x), self.weight)
        return self.post_rearrange(mixed if self.bias is None else mixed + self.bias)


def _rearranging(pattern: str | None, lengths: Any) -> nn.Module:
    return nn.Identity() if pattern is None else Rearrange(pattern, **lengths)
