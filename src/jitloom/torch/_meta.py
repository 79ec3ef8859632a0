"""While the meta device is in use, a function's temporaries must be on its operands' device.

So for the length of a call, the default device is meta if and only if the call is on meta.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitloom._engine.backends.meta import META
from jitloom._engine.ir.capture import capturing
from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch import _device
from jitloom.torch._autocast import tensors_among


class _MetaCall(_device.MetaDefault):
    """The default that a call has set, rather than the program."""


def is_on_meta() -> bool:
    """Whether the running call gives meta tensors, and so needs no random numbers."""
    return type(CONTEXT.default_devices[-1]) is _MetaCall


def default_for_call(args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The default device that a call needs, or None if it has that already."""
    has_default = META.is_in_use and _device.get_default_device() is _device.META
    if keywords.get("device") is not None:
        wants_meta = _device.use(keywords["device"]) is _device.META
    elif not has_default and capturing():  # which takes no meta tensor in
        return None
    elif tensors := tensors_among((*args, *keywords.values())):
        wants_meta = True in [x.is_meta for x in tensors]
    else:
        wants_meta = has_default
    if wants_meta:
        return None if is_on_meta() else _MetaCall()
    return _device.CPU if has_default else None


def with_default(
    device: Any, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    outer = CONTEXT.default_devices
    try:
        CONTEXT.default_devices = (*outer, device)
        return function(*args, **keywords)
    finally:
        CONTEXT.default_devices = outer
