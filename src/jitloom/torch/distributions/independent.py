"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Independent

__all__ = ["Independent"]
