"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Bernoulli

__all__ = ["Bernoulli"]
