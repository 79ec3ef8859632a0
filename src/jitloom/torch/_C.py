"""PyTorch's native module, which libraries probe for features. It has none of them."""

# ruff: noqa: N999

from jitloom.torch._absent import absent

__getattr__ = absent(__name__)
