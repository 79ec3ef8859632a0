"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Gumbel

__all__ = ["Gumbel"]
