"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Normal

__all__ = ["Normal"]
