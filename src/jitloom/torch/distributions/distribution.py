"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Distribution

__all__ = ["Distribution"]
