"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import OneHotCategorical

__all__ = ["OneHotCategorical"]
