"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Categorical

__all__ = ["Categorical"]
