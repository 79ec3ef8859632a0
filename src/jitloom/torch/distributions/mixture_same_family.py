"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import MixtureSameFamily

__all__ = ["MixtureSameFamily"]
