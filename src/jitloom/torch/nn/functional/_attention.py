"""Attention, with one head or with several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.maths import attention, heads
from jitloom.torch._recording import record, record_all
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.functional._convolution import linear
from jitloom.torch.nn.functional._dropout import dropout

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
    if not dropout_p:
        operands = query, key, value, attn_mask, attention.scale_for(query.shape[-1], scale)
        return record(attention.attention, *operands, causal=bool(is_causal))
    weights = _weights(query, key, attn_mask, dropout_p, is_causal, scale)
    return record(attention.attend, weights, value)


def projected(
    query: Tensor, key: Tensor, value: Tensor, packed: Optional, separate: Sequence[Any],
    bias: Optional,
) -> list[Tensor]:  # fmt: skip
    """By the thirds of `packed` or, without that, by the three `separate` weights."""
    if packed is not None and query is key is value:
        return list(linear(query, packed, bias).chunk(3, -1))
    weights = separate if packed is None else packed.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return list(map(linear, (query, key, value), weights, biases))


def attend_with_heads(
    inputs: Sequence[Tensor], *, count: int, batch_first: bool, biases: Sequence[Optional],
    static: Sequence[Optional] = (None, None), add_zero: bool, p: float, mask: Optional,
    padding: Optional, is_causal: bool, need_weights: bool, averaged: bool,
) -> tuple[Tensor, Optional]:  # fmt: skip
    """All that lies between the projection of the `inputs` and that of the output."""
    if is_causal and mask is None:
        raise RuntimeError("is_causal only describes attn_mask, so that must be given too.")
    has_more_keys = add_zero or biases[0] is not None
    only_causal = is_causal and padding is None and not (need_weights or has_more_keys)
    axis = heads.batch_axis_of(inputs[0].ndim, batch_first)
    q, k, v, term = record_all(
        heads.split, *inputs, *biases, *static, None if only_causal else mask, padding,
        heads=count, batch_axis=axis, add_zero=bool(add_zero),
    )  # fmt: skip
    if need_weights:
        weights = _weights(q, k, term, p, causal=False, scale=None)
        mixed = record(attention.attend, weights, v)
        shown = record(
            heads.shown_weights, weights, mixed, averaged=bool(averaged), batch_axis=axis
        )
    else:
        mixed, shown = scaled_dot_product_attention(q, k, v, term, p, only_causal), None
    return record(heads.join, mixed, batch_axis=axis), shown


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
    if query.shape[-1] != embed_dim_to_check:
        raise ShapeError(f"Expected a width of {embed_dim_to_check}, not {list(query.shape)}.")
    packed = None if use_separate_proj_weight else in_proj_weight
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    mixed, weights = attend_with_heads(
        projected(query, key, value, packed, separate, in_proj_bias), count=num_heads,
        batch_first=False, biases=(bias_k, bias_v), static=(static_k, static_v),
        add_zero=add_zero_attn, p=dropout_p if training else 0.0, mask=attn_mask,
        padding=key_padding_mask, is_causal=is_causal, need_weights=need_weights,
        averaged=average_attn_weights,
    )  # fmt: skip
    return linear(mixed, out_proj_weight, out_proj_bias), weights
