"""Automatic differentiation, by PyTorch's names."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._grad_modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from jitloom.torch._ops.dispatch import overridable as _overridable
from jitloom.torch.autograd import _backward, _methods, _nodes, functional
from jitloom.torch.autograd._anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from jitloom.torch.autograd._checking import gradcheck
from jitloom.torch.autograd._function import Function
from jitloom.torch.autograd._variable import Variable

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "inference_mode",
    "is_anomaly_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

backward = _overridable(_backward.backward, __name__, optional_by_keyword=True)
grad = _overridable(_backward.grad, __name__, optional_by_keyword=True)

__getattr__ = _absent(__name__)
