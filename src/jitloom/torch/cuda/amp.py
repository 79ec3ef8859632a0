"""The older spelling of `torch.amp`, which implies the GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

from jitloom import torch
from jitloom.torch._compat.absent import absent

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


def autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> Any:
    return torch.autocast("cuda", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.GradScaler):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__("cuda", *args, **keywords)


custom_fwd = partial(torch.amp.custom_fwd, device_type="cuda")
custom_bwd = partial(torch.amp.custom_bwd, device_type="cuda")

__getattr__ = absent(__name__)
