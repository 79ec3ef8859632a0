"""The ops of `torch.library`, as `torch.ops.namespace.name`. There is no `aten`."""

from __future__ import annotations

from typing import Any

from jitloom.torch._compat.absent import absent_name

__all__: list[str] = []

DEFINED: dict[str, Any] = {}


class _Namespace:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if f"{self._name}::{name}" not in DEFINED:
            raise absent_name(f"torch.ops.{self._name}.{name}")
        return DEFINED[f"{self._name}::{name}"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Namespace(name)
