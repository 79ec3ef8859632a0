"""Attention, as a function and as a layer with several heads."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom import init
from jitloom._engine.errors import ShapeError
from jitloom._engine.maths import attention, heads
from jitloom._engine.maths.settings import check_probability
from jitloom._var.dtypes import DTypeLike
from jitloom._var.joining import chunk
from jitloom._var.recording import record, record_all
from jitloom._var.tensor import Var
from jitloom.nn._dropout import dropout
from jitloom.nn._linear import Linear, linear
from jitloom.nn._module import Module


def _weights(
    query: Var, key: Var, mask: Var | None, p: float, causal: bool, scale: float | None = None
) -> Var:
    scale = attention.scale_for(query.shape[-1], scale)
    weights = record(attention.attention_weights, query, key, mask, scale, causal=bool(causal))
    return dropout(weights, p, is_train=True) if p else weights


def scaled_dot_product_attention(
    query: Var,
    key: Var,
    value: Var,
    attn_mask: Var | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Var:
    """softmax(query @ key.T * scale + mask) @ value, over the last two axes.

    A boolean mask is true where a key may be seen, and a query that sees none gets zeros.
    `scale` is 1 / sqrt(width) by default. Dropout applies in every mode.
    """
    if not dropout_p:
        operands = query, key, value, attn_mask, attention.scale_for(query.shape[-1], scale)
        return record(attention.attention, *operands, causal=bool(is_causal))
    weights = _weights(query, key, attn_mask, dropout_p, is_causal, scale)
    return record(attention.attend, weights, value)


def _projected(
    query: Var, key: Var, value: Var, packed: Var | None, separate: Sequence[Var | None],
    bias: Var | None,
) -> list[Var]:  # fmt: skip
    """By the thirds of `packed` or, without that, by the three `separate` weights."""
    if packed is not None and query is key is value:
        return list(chunk(linear(query, packed, bias), 3, -1))
    weights = separate if packed is None else chunk(packed, 3)
    biases = [None] * 3 if bias is None else chunk(bias, 3)
    return [linear(*each) for each in zip((query, key, value), weights, biases, strict=True)]


def _attend_with_heads(
    inputs: Sequence[Var], *, count: int, batch_first: bool, biases: Sequence[Var | None],
    static: Sequence[Var | None] = (None, None), add_zero: bool, p: float, mask: Var | None,
    padding: Var | None, is_causal: bool, need_weights: bool, averaged: bool,
) -> tuple[Var, Var | None]:  # fmt: skip
    """Between the projections. `is_causal` makes a mask, or else only describes the given one."""
    axis = heads.batch_axis_of(inputs[0].ndim, batch_first)
    q, k, v, term = record_all(
        heads.split, *inputs, *biases, *static, mask, padding, heads=count, batch_axis=axis,
        add_zero=bool(add_zero), causal=bool(is_causal),
    )  # fmt: skip
    if need_weights:
        weights = _weights(q, k, term, p, causal=False)
        mixed = record(attention.attend, weights, v)
        shown = record(
            heads.shown_weights, weights, mixed, averaged=bool(averaged), batch_axis=axis
        )
    else:
        mixed, shown = scaled_dot_product_attention(q, k, v, term, p), None
    return record(heads.join, mixed, batch_axis=axis), shown


class MultiheadAttention(Module):
    """Attention with `num_heads` heads, whose parameters have PyTorch's names.

    Inputs are [length, batch, width], [batch, length, width] with `batch_first`, or
    [length, width].
    """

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
        dtype: DTypeLike = "float32",
    ) -> None:
        if num_heads < 1 or embed_dim < 1 or embed_dim % num_heads:
            raise ShapeError(f"MultiheadAttention cannot split {embed_dim} into {num_heads} heads.")
        check_probability("MultiheadAttention", dropout)
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout = dropout
        self.add_zero_attn = add_zero_attn
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.batch_first = batch_first

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = (
            init.xavier_uniform((3 * embed_dim, embed_dim), dtype) if is_packed else None
        )
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else init.xavier_uniform((embed_dim, width), dtype)
            for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = init.zero((3 * embed_dim,), dtype) if bias else None
        self.bias_k, self.bias_v = (
            init.xavier_gauss((1, 1, embed_dim), dtype) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias=False)
        self.out_proj.weight = init.invariant_uniform((embed_dim, embed_dim), dtype)
        self.out_proj.bias = init.zero((embed_dim,), dtype) if bias else None

    def execute(
        self,
        query: Var,
        key: Var,
        value: Var,
        key_padding_mask: Var | None = None,
        need_weights: bool = True,
        attn_mask: Var | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Var, Var | None]:
        """The output and the weights. Here a boolean mask is true where a key is hidden."""
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        mixed, weights = _attend_with_heads(
            _projected(query, key, value, self.in_proj_weight, separate, self.in_proj_bias),
            count=self.num_heads, batch_first=self.batch_first, biases=(self.bias_k, self.bias_v),
            add_zero=self.add_zero_attn, p=self.dropout if self.is_train else 0, mask=attn_mask,
            padding=key_padding_mask, is_causal=is_causal, need_weights=need_weights,
            averaged=average_attn_weights,
        )  # fmt: skip
        return self.out_proj(mixed), weights


def multi_head_attention_forward(
    query: Var, key: Var, value: Var, embed_dim_to_check: int, num_heads: int,
    in_proj_weight: Var | None, in_proj_bias: Var | None, bias_k: Var | None, bias_v: Var | None,
    add_zero_attn: bool, dropout_p: float, out_proj_weight: Var, out_proj_bias: Var | None,
    training: bool = True, key_padding_mask: Var | None = None, need_weights: bool = True,
    attn_mask: Var | None = None, use_separate_proj_weight: bool = False,
    q_proj_weight: Var | None = None, k_proj_weight: Var | None = None,
    v_proj_weight: Var | None = None, static_k: Var | None = None, static_v: Var | None = None,
    average_attn_weights: bool = True, is_causal: bool = False,
) -> tuple[Var, Var | None]:  # fmt: skip
    """`MultiheadAttention` as a function, of inputs that are [length, batch, width].

    `static_k` and `static_v`, [batch * heads, length, head width], replace the projected ones.
    """
    who, width = "multi_head_attention_forward", query.shape[-1]
    if width != embed_dim_to_check or num_heads < 1 or width % num_heads:
        raise ShapeError(
            f"{who} expects a width of {embed_dim_to_check} that splits into {num_heads} heads, "
            f"but the query has shape {query.shape}."
        )
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    if any(each is None for each in (separate if use_separate_proj_weight else [in_proj_weight])):
        raise TypeError(f"{who} needs in_proj_weight, or use_separate_proj_weight and all three.")
    check_probability(who, dropout_p)
    packed = None if use_separate_proj_weight else in_proj_weight
    mixed, weights = _attend_with_heads(
        _projected(query, key, value, packed, separate, in_proj_bias), count=num_heads,
        batch_first=False, biases=(bias_k, bias_v), static=(static_k, static_v),
        add_zero=add_zero_attn, p=dropout_p if training else 0, mask=attn_mask,
        padding=key_padding_mask, is_causal=is_causal, need_weights=need_weights,
        averaged=average_attn_weights,
    )  # fmt: skip
    return linear(mixed, out_proj_weight, out_proj_bias), weights
