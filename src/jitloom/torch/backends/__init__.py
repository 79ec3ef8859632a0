"""Settings of the libraries behind the devices."""

from jitloom.torch._absent import absent as _absent

__all__ = ["cuda", "cudnn", "mps"]

__getattr__ = _absent(__name__)
