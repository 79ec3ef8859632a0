"""Automatic differentiation, by PyTorch's names."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch._grad_modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from jitloom.torch.autograd import _methods
from jitloom.torch.autograd._backward import backward, grad
from jitloom.torch.autograd._function import Function

__getattr__ = _absent(__name__)
