"""Hugging Face's masks enter this context, which only PyTorch's own `vmap` needs."""

from contextlib import nullcontext as TransformGetItemToIndex  # noqa: N812

__all__ = ["TransformGetItemToIndex"]
