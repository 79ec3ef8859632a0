"""PyTorch's native module, which libraries probe for features. It has few of them."""

# ruff: noqa: N999

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from jitloom._engine.runtime.batched import Batched
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.vmap import is_transforming
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops import autocast, dispatch
from jitloom.torch._ops.conversion import parse_to
from jitloom.torch._ops.dispatch import DisableTorchFunction, DisableTorchFunctionSubclass
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["DisableTorchFunction", "DisableTorchFunctionSubclass"]

TensorBase = _TensorBase = Tensor
_TensorMeta = type
_disabled_torch_function_impl = dispatch.disabled_torch_function
_disabled_torch_dispatch_impl = dispatch.disabled_torch_dispatch
_is_torch_function_mode_enabled = dispatch.is_mode_enabled


def _parse_to(*args: Any, **keywords: Any) -> tuple[Any, Any, bool, Any]:
    device, dtype, memory_format = parse_to(*args, **keywords)
    flags = [each for each in args if isinstance(each, bool)]
    return device, dtype, keywords.get("non_blocking", flags[:1] == [True]), memory_format


_nn = SimpleNamespace(_parse_to=_parse_to)


def _is_torch_function_enabled() -> bool:
    return dispatch.STATE.disabled == dispatch.NOTHING


def _is_torch_function_all_disabled() -> bool:
    return dispatch.STATE.disabled == dispatch.EVERYTHING


def _len_torch_function_stack() -> int:
    return len(dispatch.STATE.modes)


def _len_torch_dispatch_stack() -> int:
    return 0


def _are_functorch_transforms_active() -> bool:
    return is_transforming()


_functorch = SimpleNamespace(is_functorch_wrapped_tensor=lambda x: isinstance(x._stored, Batched))


def _log_api_usage_once(event: str) -> None:
    """Libraries report what they use to a logger that nobody has installed."""


def _get_tracing_state() -> None:
    """`jit.trace` only runs the Python code."""


class DispatchKey(enum.Enum):
    """The keys that a kernel of `torch.library` can exclude."""

    AutocastCPU = "cpu"
    AutocastCUDA = "cuda"
    AutocastXPU = "xpu"


def DispatchKeySet(key: DispatchKey) -> frozenset[DispatchKey]:  # noqa: N802
    return frozenset([key])


@contextmanager
def _ExcludeDispatchKeyGuard(keys: frozenset[DispatchKey]) -> Iterator[None]:  # noqa: N802
    outer = CONTEXT.autocast_regions
    excluded = {key.value for key in keys}
    autocast.set_regions(tuple([region for region in outer if region[0] not in excluded]))
    try:
        yield
    finally:
        autocast.set_regions(outer)


__getattr__ = absent(__name__)
