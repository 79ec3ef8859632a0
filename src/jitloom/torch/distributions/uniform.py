"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Uniform

__all__ = ["Uniform"]
