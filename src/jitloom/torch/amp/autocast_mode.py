"""Regions in which matrix products and convolutions take 16-bit operands."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from typing import Any, Self

from jitloom import torch
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import DEFAULT_DTYPES, set_regions, setting
from jitloom.torch._tensor import devices
from jitloom.torch._tensor.tensor import Tensor


def is_autocast_available(device_type: str) -> bool:
    return device_type in DEFAULT_DTYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return setting(device_type)[0]


def get_autocast_dtype(device_type: str) -> Any:
    return setting(device_type)[1]


def _change(device_type: str, enabled: bool, dtype: Any) -> None:
    """Until the innermost region of this device ends, or for good outside any."""
    regions = list(CONTEXT.autocast_regions)
    places = [n for n, region in enumerate(regions) if region[0] == device_type]
    replaced = slice(places[-1], places[-1] + 1) if places else slice(0)
    regions[replaced] = [(device_type, enabled, dtype)]
    set_regions(tuple(regions))


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """With one argument, it is the GPU's."""
    if not isinstance(device_type, str):
        set_autocast_enabled("cuda", bool(device_type))
    else:
        _change(device_type, bool(enabled), get_autocast_dtype(device_type))


def set_autocast_dtype(device_type: str, dtype: Any) -> None:
    _change(device_type, is_autocast_enabled(device_type), dtype)


def is_autocast_cache_enabled() -> bool:
    """Casts are fused, so there is no cache."""
    return False


def clear_autocast_cache() -> None:
    """Casts are fused, so there is no cache."""


is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")


def _is_usable(who: str, device_type: str) -> bool:
    if device_type == "cuda" and not torch.cuda.is_available():
        warnings.warn(f"{who} is turned off, since there is no CUDA device.", stacklevel=3)
        return False
    return True


class autocast(ContextDecorator):  # noqa: N801
    """A context or a decorator. Casts are fused, so `cache_enabled` has nothing to keep."""

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"autocast takes a device's type as a string, not {device_type!r}.")
        self.device = devices.device(device_type).type
        usual = get_autocast_dtype(self.device)
        self.fast_dtype = usual if dtype is None else dtype
        self._enabled = bool(enabled) and _is_usable("autocast", self.device)
        if self._enabled and self.fast_dtype not in (torch.float16, torch.bfloat16):
            warnings.warn(f"autocast is turned off, since {dtype} is not 16-bit.", stacklevel=2)
            self._enabled = False

    def __enter__(self) -> Self:
        if self._enabled and self.device == "cuda":
            devices.use("cuda")
        set_regions((*CONTEXT.autocast_regions, (self.device, self._enabled, self.fast_dtype)))
        return self

    def __exit__(self, *error: object) -> None:
        set_regions(CONTEXT.autocast_regions[:-1])


def _cast(value: Any, device_type: str, dtype: Any) -> Any:
    """Cast the floats of under 64 bits on this type of device, also within containers."""
    if isinstance(value, Tensor):
        is_eligible = value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible and value.device.type == device_type else value
    if isinstance(value, Mapping):
        return {key: _cast(each, device_type, dtype) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast(each, device_type, dtype) for each in value)
    return value


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: Any = None
) -> Any:
    """For a `Function.forward`. Given `cast_inputs`, it runs in that dtype and not in autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, ctx._dtype = setting(device_type)
        ctx._fwd_used_autocast = enabled and cast_inputs is None
        if not enabled or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        with autocast(device_type, enabled=False):
            args, kwargs = _cast((args, kwargs), device_type, cast_inputs)
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """For a `Function.backward`, which then runs as its `forward` did."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *grads)

    return backward


publish_module(
    globals(), "get_autocast_cpu_dtype", "get_autocast_gpu_dtype", "is_autocast_cpu_enabled"
)
