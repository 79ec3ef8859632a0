"""PyTorch's tools for making models smaller, of which there is dynamic quantisation."""

from jitloom.torch._compat.absent import absent as _absent

__all__: list[str] = []
__getattr__ = _absent(__name__)
