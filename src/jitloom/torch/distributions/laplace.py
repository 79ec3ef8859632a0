"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Laplace

__all__ = ["Laplace"]
