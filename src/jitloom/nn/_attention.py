"""Attention, as a function and as a layer with several heads."""

from __future__ import annotations

from jitloom import init
from jitloom._engine.errors import ShapeError
from jitloom._engine.maths import attention
from jitloom._engine.maths.attention_masks import joint_mask
from jitloom._engine.maths.settings import check_probability
from jitloom._var.creation import index, zeros
from jitloom._var.dtypes import DTypeLike
from jitloom._var.joining import chunk, concat
from jitloom._var.recording import record
from jitloom._var.tensor import Var
from jitloom.nn._dropout import dropout
from jitloom.nn._linear import Linear, linear
from jitloom.nn._module import Module
from jitloom.nn._padding import pad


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
    if attn_mask is None and not dropout_p:
        operands = query, key, value, attention.scale_for(query.shape[-1], scale)
        return record(attention.attention, *operands, causal=bool(is_causal))
    weights = _weights(query, key, attn_mask, dropout_p, is_causal, scale)
    return record(attention.attend, weights, value)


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
        if not 2 <= query.ndim == key.ndim == value.ndim <= 3:
            raise self._misfit(query, key, value)
        is_batched = query.ndim == 3
        inputs = [query, key, value]
        if not is_batched:
            inputs = [x.unsqueeze(0) for x in inputs]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask.unsqueeze(0)
        elif not self.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]
        (batch, queries, _), keys = inputs[0].shape, inputs[1].shape[1]
        if any(x.shape[:2] != (batch, keys) for x in inputs[1:]):
            raise self._misfit(query, key, value)

        q, k, v = self._projected(inputs)
        keys = k.shape[1]
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        mask = self._mask((batch, queries, keys), attn_mask, key_padding_mask, is_causal)
        if mask is not None and k.shape[1] > keys:
            mask = pad(mask, (0, k.shape[1] - keys))
        q, k, v = (
            x.reshape(*x.shape[:2], self.num_heads, self.head_dim).transpose(1, 2)
            for x in (q, k, v)
        )
        weights = _weights(q, k, mask, self.dropout if self.is_train else 0, causal=False)
        heads = record(attention.attend, weights, v).transpose(1, 2)
        output = self.out_proj(heads.reshape(batch, queries, self.embed_dim))
        weights = (weights.mean(1) if average_attn_weights else weights).cast(output.dtype)
        if not is_batched:
            output, weights = output.squeeze(0), weights.squeeze(0)
        elif not self.batch_first:
            output = output.transpose(0, 1)
        return output, weights if need_weights else None

    def _misfit(self, *inputs: Var) -> ShapeError:
        shapes = ", ".join(str(x.shape) for x in inputs)
        return ShapeError(f"MultiheadAttention cannot match a query, key and value of {shapes}.")

    def _projected(self, inputs: list[Var]) -> list[Var]:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else chunk(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else chunk(self.in_proj_bias, 3)
        return [linear(*each) for each in zip(inputs, weights, biases, strict=True)]

    def _extended(self, x: Var, learnt: Var | None) -> Var:
        """Keys or values, with those that every query also sees."""
        shape = x.shape[0], 1, self.embed_dim
        extra = [] if learnt is None else [learnt.broadcast(shape)]
        extra += [zeros(shape, x.dtype)] if self.add_zero_attn else []
        return concat([x, *extra], 1) if extra else x

    def _mask(
        self, sizes: tuple[int, int, int], mask: Var | None, padding: Var | None, causal: bool
    ) -> Var | None:
        batch, queries, keys = sizes
        if mask is None and causal:  # beside a mask, `is_causal` only describes it
            mask = index((queries, keys), 0) < index((queries, keys), 1)
        given = [each for each in (mask, padding) if each is not None]
        if not given:
            return None
        term = record(joint_mask, mask, padding, scores=(batch, self.num_heads, queries, keys))
        return term if any(each.dtype.is_float() for each in given) else term.stop_grad()


class _Borrowing(MultiheadAttention):
    """The layer's work on the caller's weights, perhaps with keys and values already in heads."""

    def __init__(self, static: tuple[Var | None, Var | None], **attributes: object) -> None:
        self._static = static
        vars(self).update(attributes)

    def _projected(self, inputs: list[Var]) -> list[Var]:
        query, *others = super()._projected(inputs)
        return [query, *map(self._joined, self._static, others)]

    def _joined(self, heads: Var | None, projected: Var) -> Var:
        if heads is None:
            return projected
        if self.bias_k is not None:
            raise ValueError("bias_k and bias_v cannot be added to static_k or static_v.")
        batch = projected.shape[0]
        if heads.ndim != 3 or heads.shape[::2] != (batch * self.num_heads, self.head_dim):
            raise ShapeError(
                f"static_k and static_v must be [{batch * self.num_heads}, length, "
                f"{self.head_dim}], but got shape {heads.shape}."
            )
        return heads.reshape(batch, self.num_heads, *heads.shape[1:]).transpose(1, 2).flatten(2)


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
    if (bias_k is None) != (bias_v is None):
        raise TypeError(f"{who} needs both of bias_k and bias_v, or neither.")
    check_probability(who, dropout_p)
    layer = _Borrowing(
        (static_k, static_v), embed_dim=width, num_heads=num_heads, head_dim=width // num_heads,
        in_proj_weight=None if use_separate_proj_weight else in_proj_weight,
        q_proj_weight=q_proj_weight, k_proj_weight=k_proj_weight, v_proj_weight=v_proj_weight,
        in_proj_bias=in_proj_bias, bias_k=bias_k, bias_v=bias_v, add_zero_attn=add_zero_attn,
        out_proj=lambda heads: linear(heads, out_proj_weight, out_proj_bias),
        dropout=dropout_p, is_train=training, batch_first=False,
    )  # fmt: skip
    return layer.execute(
        query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights,
        is_causal,
    )  # fmt: skip
