"""Automatic differentiation, by PyTorch's names."""

from importlib import import_module as _import

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._ops.dispatch import overridable as _overridable
from jitloom.torch._tensor.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from jitloom.torch.autograd import _backward, _methods, forward_ad, functional, graph
from jitloom.torch.autograd._backward import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from jitloom.torch.autograd._gradcheck import gradcheck, gradgradcheck
from jitloom.torch.autograd.function import Function
from jitloom.torch.autograd.variable import Variable

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_anomaly_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

backward = _overridable(_backward.backward, __name__, optional_by_keyword=True)
grad = _overridable(_backward.grad, __name__, optional_by_keyword=True)


def _profiler_enabled() -> bool:
    return bool(_import("jitloom.torch.profiler.profiler").RECORDING)


_set_public_module(globals())
__getattr__ = _absent(__name__)
