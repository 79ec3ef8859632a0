"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import Beta

__all__ = ["Beta"]
