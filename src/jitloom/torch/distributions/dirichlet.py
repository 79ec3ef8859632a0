"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Dirichlet

__all__ = ["Dirichlet"]
