"""The host, with the functions that code for any device calls."""

from __future__ import annotations

from typing import Any

from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom.torch._compat.absent import publish_module


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> str:
    return "cpu"


def set_device(device: Any) -> None:
    """There is only one."""


def synchronize(device: Any = None) -> None:
    """Flush all live tensors."""
    LIVE_TENSORS.flush_all()


publish_module(globals())
