"""Attention, with one head or with several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.attention import AttentionLayer, attend, multi_head_attention
from jitloom._engine.purity import pure
from jitloom.torch._ops.autocast import FUSED
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional._common import check_same_dtype
from jitloom.torch.nn.functional._convolution import linear

__all__ = ["multi_head_attention_forward", "scaled_dot_product_attention"]

MaybeTensor: TypeAlias = Tensor | None


@FUSED
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: MaybeTensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value. A boolean mask is true where a key is seen.

    With `enable_gqa`, each head of keys and values serves a run of the query's heads.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    return attend(Tensor, query, key, value, attn_mask, p=dropout_p, causal=is_causal, scale=scale)


@pure
def checked_attention(
    layer: AttentionLayer,
    inputs: Sequence[Tensor],
    padding: MaybeTensor,
    mask: MaybeTensor,
    *,
    causal: bool,
    **how: Any,
) -> tuple[Tensor, MaybeTensor]:
    """`multi_head_attention` by PyTorch's rules: one dtype, and `causal` a hint about `mask`."""
    separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    weights = separate if layer.in_proj_weight is None else [layer.in_proj_weight] * 3
    for x, weight in zip(inputs, weights, strict=True):
        check_same_dtype("attention", x, weight)
    if causal and mask is None:
        raise RuntimeError("is_causal only describes attn_mask, so that must be given too.")
    if causal and layer.can_skip_mask(padding, how["need_weights"]):
        mask = None
    return multi_head_attention(Tensor, layer, inputs, padding, mask, causal=causal, **how)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: MaybeTensor,
    in_proj_bias: MaybeTensor,
    bias_k: MaybeTensor,
    bias_v: MaybeTensor,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: MaybeTensor,
    training: bool = True,
    key_padding_mask: MaybeTensor = None,
    need_weights: bool = True,
    attn_mask: MaybeTensor = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: MaybeTensor = None,
    k_proj_weight: MaybeTensor = None,
    v_proj_weight: MaybeTensor = None,
    static_k: MaybeTensor = None,
    static_v: MaybeTensor = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, MaybeTensor]:
    """`nn.MultiheadAttention` as a function of [length, batch, width]."""
    if query.shape[-1] != embed_dim_to_check:
        raise ShapeError(f"Expected a width of {embed_dim_to_check}, not {list(query.shape)}.")
    packed = None if use_separate_proj_weight else in_proj_weight
    projections = packed, in_proj_bias, q_proj_weight, k_proj_weight, v_proj_weight
    layer = AttentionLayer(num_heads, *projections, bias_k, bias_v, add_zero_attn)
    context, weights = checked_attention(
        layer,
        (query, key, value),
        key_padding_mask,
        attn_mask,
        static=(static_k, static_v),
        p=dropout_p if training else 0.0,
        causal=is_causal,
        need_weights=need_weights,
        averaged=average_attn_weights,
    )
    return linear(context, out_proj_weight, out_proj_bias), weights
