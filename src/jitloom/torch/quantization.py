"""The older path of `torch.ao.quantization`."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.ao.quantization import (
    default_dynamic_qconfig,
    per_channel_dynamic_qconfig,
    quantize_dynamic,
)

__all__ = ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "quantize_dynamic"]

__getattr__ = absent(__name__)
