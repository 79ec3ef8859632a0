"""Making a module without initial weights."""

from __future__ import annotations

from typing import Any

__all__ = ["skip_init"]


def skip_init(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """The initial weights are only recorded, and are dropped before anything computes them."""
    return module_cls(*args, **kwargs).to_empty(device=kwargs.get("device"))
