"""PyTorch's longer path to the same."""

from jitloom.torch.distributions import kl_divergence, register_kl

__all__ = ["kl_divergence", "register_kl"]
