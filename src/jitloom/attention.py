"""Jittor's path to the attention of `nn`."""

from jitloom.nn import (
    MultiheadAttention,
    baddbmm,
    multi_head_attention_forward,
    scaled_dot_product_attention,
)

__all__ = [
    "MultiheadAttention",
    "baddbmm",
    "multi_head_attention_forward",
    "scaled_dot_product_attention",
]
