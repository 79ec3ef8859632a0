"""The grad modes, at the path where PyTorch defines them."""

from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = ["enable_grad", "inference_mode", "no_grad", "set_grad_enabled"]

__getattr__ = absent(__name__)
