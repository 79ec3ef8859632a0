"""Making a module without initial weights."""

from __future__ import annotations

from typing import Any

__all__ = ["skip_init"]


def skip_init(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """It is built on the meta device, so it draws no random numbers."""
    device = kwargs.pop("device", None) or "cpu"
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)
