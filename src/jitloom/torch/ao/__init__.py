"""PyTorch's tools for making models smaller, of which there is dynamic quantisation."""

from jitloom.torch._compat.absent import absent

__getattr__ = absent(__name__)
