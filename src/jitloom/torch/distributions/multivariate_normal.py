"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import MultivariateNormal

__all__ = ["MultivariateNormal"]
