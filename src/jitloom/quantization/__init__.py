"""Models whose weights are stored in 8 or 4 bits, for any front end."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.quantization._models import quantize
from jitloom.quantization._tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "quantize"]
_set_public_module(globals())
