"""Jittor's path to the attention of `nn`."""

from jitloom.nn import MultiheadAttention, scaled_dot_product_attention

__all__ = ["MultiheadAttention", "scaled_dot_product_attention"]
