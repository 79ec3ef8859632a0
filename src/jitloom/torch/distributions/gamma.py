"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Gamma

__all__ = ["Gamma"]
