"""Jittor's other path to `nn.DepthwiseConv`."""

from jitloom._jittor.nn import DepthwiseConv as DepthwiseConv
