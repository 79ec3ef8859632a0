"""Attention with several heads."""

from __future__ import annotations

from typing import Any

from jitloom._attending import AttentionLayer
from jitloom.torch._ops.dispatch import overridable
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.functional._attention import checked_attention
from jitloom.torch.nn.modules._layer import empty_parameter
from jitloom.torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from jitloom.torch.nn.modules.module import Module

_checked_attention = overridable(checked_attention)


class MultiheadAttention(Module):
    """Of [length, batch, width], [batch, length, width] with `batch_first`, or [length, width]."""

    __module__ = "jitloom.torch.nn.modules.activation"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if embed_dim < 1 or num_heads < 1:
            raise ValueError(f"embed_dim={embed_dim} and num_heads={num_heads} must be positive.")
        if embed_dim % num_heads:
            raise AssertionError(f"embed_dim={embed_dim} does not split into {num_heads} heads.")
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = is_packed = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), is_packed),
            ("q_proj_weight", (embed_dim, embed_dim), not is_packed),
            ("k_proj_weight", (embed_dim, self.kdim), not is_packed),
            ("v_proj_weight", (embed_dim, self.vdim), not is_packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, empty_parameter(shape, device, dtype, wanted))
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, *separate)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the weights. Here a boolean mask is true where a key is hidden."""
        context, weights = _checked_attention(
            AttentionLayer.of(self),
            (query, key, value),
            key_padding_mask,
            attn_mask,
            p=self.dropout if self.training else 0.0,
            causal=is_causal,
            need_weights=need_weights,
            averaged=average_attn_weights,
        )
        return functional.linear(context, self.out_proj.weight, self.out_proj.bias), weights
