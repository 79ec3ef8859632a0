"""Attention, as a function and as a layer with several heads."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.attention import AttentionLayer, attend, multi_head_attention
from jitloom._engine.ops.checks import check_probability
from jitloom._jittor import init
from jitloom._jittor.arguments import DTypeLike
from jitloom._jittor.nn.dense import Linear, linear
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var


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
    return attend(Var, query, key, value, attn_mask, p=dropout_p, causal=is_causal, scale=scale)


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
        context, weights = multi_head_attention(
            Var,
            AttentionLayer.of(self),
            (query, key, value),
            key_padding_mask,
            attn_mask,
            p=self.dropout if self.is_train else 0,
            causal=is_causal,
            need_weights=need_weights,
            averaged=average_attn_weights,
        )
        return self.out_proj(context), weights


def multi_head_attention_forward(
    query: Var,
    key: Var,
    value: Var,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Var | None,
    in_proj_bias: Var | None,
    bias_k: Var | None,
    bias_v: Var | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Var,
    out_proj_bias: Var | None,
    training: bool = True,
    key_padding_mask: Var | None = None,
    need_weights: bool = True,
    attn_mask: Var | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Var | None = None,
    k_proj_weight: Var | None = None,
    v_proj_weight: Var | None = None,
    static_k: Var | None = None,
    static_v: Var | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Var, Var | None]:
    """`MultiheadAttention` as a function, of inputs that are [length, batch, width].

    `static_k` and `static_v`, [batch * heads, length, head width], replace the projected ones.
    """
    who, width = "multi_head_attention_forward", query.shape[-1]
    if width != embed_dim_to_check or num_heads < 1 or width % num_heads:
        raise ShapeError(
            f"{who} expects a width of {embed_dim_to_check} that splits into {num_heads} heads, "
            f"but the query has shape {query.shape}."
        )
    check_probability(who, dropout_p)
    packed = None if use_separate_proj_weight else in_proj_weight
    projections = packed, in_proj_bias, q_proj_weight, k_proj_weight, v_proj_weight
    layer = AttentionLayer(num_heads, *projections, bias_k, bias_v, add_zero_attn)
    context, weights = multi_head_attention(
        Var,
        layer,
        (query, key, value),
        key_padding_mask,
        attn_mask,
        static=(static_k, static_v),
        p=dropout_p if training else 0,
        causal=is_causal,
        need_weights=need_weights,
        averaged=average_attn_weights,
    )
    return linear(context, out_proj_weight, out_proj_bias), weights
