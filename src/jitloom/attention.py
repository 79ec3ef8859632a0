"""Jittor's path to the attention of `nn`."""

from jitloom._jittor.nn import MultiheadAttention as MultiheadAttention
from jitloom._jittor.nn import baddbmm as baddbmm
from jitloom._jittor.nn import multi_head_attention_forward as multi_head_attention_forward
from jitloom._jittor.nn import scaled_dot_product_attention as scaled_dot_product_attention
