"""The Transformer and its parts."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from jitloom import torch
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.modules.activation import GELU, MultiheadAttention, ReLU
from jitloom.torch.nn.modules.container import ModuleList
from jitloom.torch.nn.modules.dropout import Dropout
from jitloom.torch.nn.modules.linear import Linear
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.normalization import LayerNorm

Mask: TypeAlias = Tensor | None


def _get_activation_fn(activation: str) -> Callable[[Tensor], Tensor]:
    if activation not in ("relu", "gelu"):
        raise RuntimeError(f"Got activation={activation!r}; use 'relu', 'gelu' or a function.")
    return functional.relu if activation == "relu" else functional.gelu


def _get_clones(module: Module, count: int) -> ModuleList:
    return ModuleList(copy.deepcopy(module) for _ in range(count))


def _attend(
    layer: Module, x: Tensor, memory: Tensor, mask: Mask, padding: Mask, causal: bool
) -> Any:
    options = {"key_padding_mask": padding, "need_weights": False, "is_causal": causal}
    return layer(x, memory, memory, attn_mask=mask, **options)[0]


class _TransformerLayer(Module):
    """Some attention layers and a feed-forward one, each around a residual connection."""

    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        options = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options)
            setattr(self, name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        self.norm_first = norm_first
        numbers = range(1, len(self._attentions) + 2)
        for number in numbers:
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, **options))
        for number in numbers:
            setattr(self, f"dropout{number}", Dropout(dropout))
        is_named = isinstance(activation, str)
        self.activation = _get_activation_fn(activation) if is_named else activation

    def _residual(self, x: Tensor, norm: Module, block: Callable[..., Any], *args: Any) -> Any:
        return x + block(norm(x), *args) if self.norm_first else norm(x + block(x, *args))

    def _sa_block(
        self, x: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> Any:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_TransformerLayer):
    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Any:
        x = self._residual(
            src, self.norm1, self._sa_block, src_mask, src_key_padding_mask, is_causal
        )
        return self._residual(x, self.norm2, self._ff_block)

    def _ff_block(self, x: Tensor) -> Any:
        return self.dropout2(self._feed_forward(x))


class TransformerDecoderLayer(_TransformerLayer):
    _attentions = "self_attn", "multihead_attn"

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        own = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        across = memory, memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(tgt, self.norm1, self._sa_block, *own)
        x = self._residual(x, self.norm2, self._mha_block, *across)
        return self._residual(x, self.norm3, self._ff_block)

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Mask,
        key_padding_mask: Mask,
        is_causal: bool = False,
    ) -> Any:
        masks = attn_mask, key_padding_mask
        return self.dropout2(_attend(self.multihead_attn, x, mem, *masks, is_causal))

    def _ff_block(self, x: Tensor) -> Any:
        return self.dropout3(self._feed_forward(x))


def _can_be_nested(layer: Module) -> bool:
    if not isinstance(layer, TransformerEncoderLayer):
        return False
    attention, activation = layer.self_attn, layer.activation
    return (
        attention.batch_first
        and not layer.norm_first
        and attention.in_proj_weight is not None
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.norm1.eps == layer.norm2.eps
        and (
            activation in (functional.relu, functional.gelu) or isinstance(activation, ReLU | GELU)
        )
    )


class TransformerEncoder(Module):
    """Copies of `encoder_layer`.

    In inference the padded positions come out as zeros wherever PyTorch would leave them out of a
    nested tensor. Without `mask_check`, the padding is then taken to lie at each sequence's end.
    """

    use_nested_tensor = False

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__()
        self.layers = _get_clones(encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _can_be_nested(encoder_layer)

    def forward(
        self,
        src: Tensor,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, dropped = src_key_padding_mask, None
        if padding is not None and mask is None and self._would_nest(src):
            padding, dropped = self._nested_padding(padding)
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
        src = src if dropped is None else src.masked_fill(dropped[..., None], 0)
        return src if self.norm is None else self.norm(src)

    def _would_nest(self, src: Tensor) -> bool:
        if not self.use_nested_tensor or src.ndim != 3 or self.layers[0].training:
            return False
        tensors = src, *self.layers[0].parameters()
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return not is_tracked and not torch.is_autocast_enabled()

    def _nested_padding(self, padding: Tensor) -> tuple[Tensor, Tensor]:
        """The mask for the layers, and the positions that a nested tensor would leave out."""
        is_padded = padding.bool()
        lengths = (~is_padded).sum(-1, keepdim=True)
        trailing = torch.arange(padding.shape[-1]) >= lengths
        if not self.mask_check:
            return trailing, trailing
        dropped = trailing & (trailing == is_padded).all()
        hidden = -math.inf if padding.is_floating_point() else True
        return padding.masked_fill(dropped, hidden), dropped


class TransformerDecoder(Module):
    """Copies of `decoder_layer`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = _get_clones(decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = functional.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        options = bias, device, dtype
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps

        def stack(custom: Module | None, kind: Any, layer: Any, count: int) -> Any:
            if custom is not None:
                return custom
            norm = LayerNorm(d_model, layer_norm_eps, True, *options)
            return kind(layer(*settings, batch_first, norm_first, *options), count, norm)

        self.encoder = stack(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = stack(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        batch_axis = 0 if self.batch_first else 1
        if src.ndim == 3 and src.shape[batch_axis] != tgt.shape[batch_axis]:
            raise RuntimeError(f"The batches of {list(src.shape)} and {list(tgt.shape)} differ.")
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """Minus infinity where a position would see a later one, and zero elsewhere."""
        return torch.full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)


publish_module(globals())
