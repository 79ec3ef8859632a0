"""einops's operations as layers."""

from jitloom._jittor.einops.layers.jittor import EinMix, Rearrange, Reduce

__all__ = ["EinMix", "Rearrange", "Reduce"]
