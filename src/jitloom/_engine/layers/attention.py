"""Scaled dot-product attention with dropout, and multi-head attention.

`kind` is the front end's tensor class. These are no composites, since dropout reserves a count of
random numbers that depends on the sequence lengths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitloom._engine.ops import attention
from jitloom._engine.ops.checks import check_probability
from jitloom._engine.ops.products import linear
from jitloom._engine.ops.random import dropout
from jitloom._engine.tensor.base import TensorT, apply
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.vmap import draw


class AttentionLayer(NamedTuple):
    """What a `MultiheadAttention` of either front end holds, under the same names."""

    num_heads: int
    in_proj_weight: Any
    """All three projections, or None if they are separate."""
    in_proj_bias: Any
    q_proj_weight: Any
    k_proj_weight: Any
    v_proj_weight: Any
    bias_k: Any
    bias_v: Any
    add_zero_attn: bool
    batch_first: bool = False

    @classmethod
    def of(cls, module: object) -> AttentionLayer:
        return cls(*[getattr(module, name) for name in cls._fields])

    def can_skip_mask(self, padding: object, need_weights: bool) -> bool:
        """Whether causal attention can skip the later keys, so that it needs no mask tensor."""
        return padding is self.bias_k is None and not (need_weights or self.add_zero_attn)

    def projections(self, kind: type[TensorT], inputs: Sequence[TensorT]) -> Sequence[TensorT]:
        query, key, value = inputs
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return _split_qkv(kind, apply(kind, linear, (query, packed, bias)), -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if packed is None and any(each is None for each in separate):
            raise TypeError("Attention needs in_proj_weight, or all three separate weights.")
        weights = separate if packed is None else _split_qkv(kind, packed, 0)
        biases = [None] * 3 if bias is None else _split_qkv(kind, bias, 0)
        return [apply(kind, linear, each) for each in zip(inputs, weights, biases, strict=True)]


def _split_qkv(kind: type[TensorT], x: TensorT, axis: int) -> Sequence[TensorT]:
    parts: Sequence[TensorT] = apply(kind, attention.split_qkv, (x,), (("axis", axis),))
    return parts


def _softmax_weights(
    kind: type[TensorT], operands: Sequence[Any], p: float, causal: bool
) -> TensorT:
    check_probability("dropout", p)
    weights: TensorT = apply(kind, attention.attention_weights, operands, (("causal", causal),))
    if p:
        shape = weights._stored.type.shape
        drawn = weights, *draw(kind, GENERATOR, math.prod(shape)), float(p)
        weights = apply(kind, dropout, drawn, (("independent", len(shape)),))
    return weights


def attend(
    kind: type[TensorT],
    query: Any,
    key: TensorT,
    value: TensorT,
    mask: TensorT | None,
    *,
    p: float,
    causal: bool,
    scale: float | None = None,
) -> TensorT:
    """`p` is the probability with which a weight is dropped."""
    scale, causal = attention.scale_for(query.shape[-1], scale), bool(causal)
    if p:
        weights = _softmax_weights(kind, (query, key, mask, scale), p, causal)
        result: TensorT = apply(kind, attention.attend, (weights, value))
    else:
        operands = query, key, value, mask, scale
        attributes = ("causal", causal), ("fused", key._stored.device.fuses_attention)
        result = apply(kind, attention.attention, operands, attributes)
    return result


def multi_head_attention(
    kind: type[TensorT],
    layer: AttentionLayer,
    inputs: Sequence[TensorT],
    padding: TensorT | None,
    mask: TensorT | None,
    *,
    p: float,
    causal: bool,
    need_weights: bool,
    averaged: bool,
    static: Sequence[TensorT | None] = (None, None),
) -> tuple[TensorT, TensorT | None]:
    """The output projection's input, and the weights. `causal` makes a mask if none is given."""
    rank = len(inputs[0]._stored.type.shape)
    axis = "batch_axis", attention.batch_axis_of(rank, layer.batch_first)
    only_causal = bool(causal) and mask is None and layer.can_skip_mask(padding, need_weights)
    operands = *layer.projections(kind, inputs), layer.bias_k, layer.bias_v, *static, mask, padding
    split = ("heads", layer.num_heads), ("add_zero", bool(layer.add_zero_attn)), axis
    makes_mask = "causal", bool(causal) and not only_causal
    q, k, v, bias = apply(kind, attention.split_heads, operands, (*split, makes_mask))
    if need_weights:
        scale = attention.scale_for(q.shape[-1], None)
        weights = _softmax_weights(kind, (q, k, bias, scale), p, False)
        context = apply(kind, attention.attend, (weights, v))
        attributes = ("averaged", bool(averaged)), axis
        returned = apply(kind, attention.returned_weights, (weights, context), attributes)
    else:
        context, returned = attend(kind, q, k, v, bias, p=p, causal=only_causal), None
    return apply(kind, attention.merge_heads, (context,), (axis,)), returned
