"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import TransformedDistribution

__all__ = ["TransformedDistribution"]
