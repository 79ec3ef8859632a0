"""Attention, with one head or with several."""

from __future__ import annotations

from typing import Any, TypeAlias

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.maths import attention
from jitloom._engine.maths.attention_masks import joint_mask
from jitloom.torch._absent import lacks
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.functional._convolution import linear
from jitloom.torch.nn.functional._dropout import dropout
from jitloom.torch.nn.functional._resampling import pad

__all__ = ["multi_head_attention_forward", "scaled_dot_product_attention"]

Optional: TypeAlias = Tensor | None


def _weights(
    query: Tensor, key: Tensor, mask: Optional, p: float, causal: bool, scale: float | None
) -> Tensor:
    scale = attention.scale_for(query.shape[-1], scale)
    weights = record(attention.attention_weights, query, key, mask, scale, causal=bool(causal))
    return dropout(weights, p) if p else weights


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Optional = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """softmax(query @ key.T * scale + mask) @ value. A boolean mask is true where a key is seen.

    With `enable_gqa`, each head of keys and values serves a run of the query's heads.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    if attn_mask is None and not dropout_p:
        operands = query, key, value, attention.scale_for(query.shape[-1], scale)
        return record(attention.attention, *operands, causal=bool(is_causal))
    weights = _weights(query, key, attn_mask, dropout_p, is_causal, scale)
    return record(attention.attend, weights, value)


def _projected(inputs: list[Tensor], packed: Optional, weights: Any, bias: Optional) -> Any:
    if packed is not None and inputs[0] is inputs[1] is inputs[2]:
        return linear(inputs[0], packed, bias).chunk(3, -1)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return list(map(linear, inputs, weights if packed is None else packed.chunk(3), biases))


def attend_with_heads(
    inputs: list[Tensor], batch_axis: int, heads: int, packed: Optional, separate: Any,
    bias: Optional, learnt: Any, add_zero: bool, p: float, out: Any, padding: Optional,
    mask: Optional, need_weights: bool, averaged: bool, is_causal: bool,
) -> tuple[Tensor, Optional]:  # fmt: skip
    """The work of `multi_head_attention_forward`, with the batch on either of the first axes."""
    ranks, width = {x.ndim for x in inputs}, inputs[0].shape[-1]
    if ranks not in ({2}, {3}) or inputs[1].shape[:-1] != inputs[2].shape[:-1] or width % heads:
        shapes = ", ".join(str(list(x.shape)) for x in inputs)
        raise ShapeError(f"{heads} heads cannot match a query, key and value of {shapes}.")
    if is_causal and mask is None:
        raise RuntimeError("is_causal only describes attn_mask, so that must be given too.")
    parts = _projected(inputs, packed, separate, bias)
    if ranks == {2}:
        parts, batch_axis = [x[None] for x in parts], 0
        padding = None if padding is None else padding[None]
    order = (1, 2, 0, 3) if batch_axis else (0, 2, 1, 3)
    q, k, v = (x.unflatten(-1, (heads, width // heads)).permute(order) for x in parts)
    if mask is not None or padding is not None:
        mask = record(joint_mask, mask, padding, scores=(*q.shape[:3], k.shape[2]))

    extras = [learnt] * (learnt[0] is not None) + [[q.new_zeros(width)] * 2] * add_zero
    for pair in extras:
        more = [x.reshape(1, heads, 1, -1).expand(len(q), -1, -1, -1) for x in pair]
        k, v = torch.cat([k, more[0]], 2), torch.cat([v, more[1]], 2)
        mask = None if mask is None else pad(mask, (0, 1))

    weights = _weights(q, k, mask, p, False, None)
    mixed = record(attention.attend, weights, v).permute((2, 0, 1, 3) if batch_axis else order)
    output = linear(mixed.flatten(2), *out)
    if not need_weights:
        return output[0] if ranks == {2} else output, None
    weights = (weights.mean(1) if averaged else weights).to(output.dtype)
    return (output[0], weights[0]) if ranks == {2} else (output, weights)


def multi_head_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, embed_dim_to_check: int, num_heads: int,
    in_proj_weight: Optional, in_proj_bias: Optional, bias_k: Optional, bias_v: Optional,
    add_zero_attn: bool, dropout_p: float, out_proj_weight: Tensor, out_proj_bias: Optional,
    training: bool = True, key_padding_mask: Optional = None, need_weights: bool = True,
    attn_mask: Optional = None, use_separate_proj_weight: bool = False,
    q_proj_weight: Optional = None, k_proj_weight: Optional = None, v_proj_weight: Optional = None,
    static_k: Optional = None, static_v: Optional = None, average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Optional]:  # fmt: skip
    """`nn.MultiheadAttention` as a function of [length, batch, width]."""
    if static_k is not None or static_v is not None:
        raise lacks("static_k and static_v in multi_head_attention_forward")
    if query.shape[-1] != embed_dim_to_check:
        raise ShapeError(f"Expected a width of {embed_dim_to_check}, not {list(query.shape)}.")
    return attend_with_heads(
        [query, key, value], 1, num_heads, None if use_separate_proj_weight else in_proj_weight,
        (q_proj_weight, k_proj_weight, v_proj_weight), in_proj_bias, (bias_k, bias_v),
        add_zero_attn, dropout_p if training else 0.0, (out_proj_weight, out_proj_bias),
        key_padding_mask, attn_mask, need_weights, average_attn_weights, is_causal,
    )  # fmt: skip
