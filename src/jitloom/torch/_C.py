"""PyTorch's native module, which libraries probe for features. It has few of them."""

# ruff: noqa: N999

from jitloom.torch._compat.absent import absent
from jitloom.torch._ops import dispatch
from jitloom.torch._ops.dispatch import DisableTorchFunction, DisableTorchFunctionSubclass
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["DisableTorchFunction", "DisableTorchFunctionSubclass"]

TensorBase = _TensorBase = Tensor
_TensorMeta = type
_disabled_torch_function_impl = dispatch.disabled_torch_function
_disabled_torch_dispatch_impl = dispatch.disabled_torch_dispatch
_is_torch_function_mode_enabled = dispatch.is_mode_enabled


def _is_torch_function_enabled() -> bool:
    return dispatch.STATE.disabled == dispatch.NOTHING


def _is_torch_function_all_disabled() -> bool:
    return dispatch.STATE.disabled == dispatch.EVERYTHING


def _len_torch_function_stack() -> int:
    return len(dispatch.STATE.modes)


def _log_api_usage_once(event: str) -> None:
    """Libraries report what they use to a logger that nobody has installed."""


__getattr__ = absent(__name__)
