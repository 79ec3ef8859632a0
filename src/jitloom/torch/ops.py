"""The ops of `torch.library`, as `torch.ops.namespace.name`. `aten` has only names."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from jitloom.torch._compat.absent import absent_name, unsupported

__all__ = ["load_library"]

DEFINED: dict[str, Any] = {}
"""By "namespace::name"."""

_PROVIDERS = {
    ("torchvision", "_C"): "jitloom.torch._compat.torchvision_ops",
    ("torchvision", "image"): "jitloom.torch._compat.torchvision_io",
}
"""By a binary's folder and name, the module that defines its ops instead."""


def load_library(path: str | os.PathLike[str]) -> None:
    """No binary that links to PyTorch can load. For torchvision's, jitloom has ops of its own."""
    file = Path(path)
    provider = _PROVIDERS.get((file.parent.name, file.name.partition(".")[0]))
    if provider is None:
        raise OSError(f"jitloom cannot load {file}, which is built against PyTorch's C++ library.")
    importlib.import_module(provider)


class _AtenName:
    """An op or an overload, as a key in the tables of a `__torch_dispatch__`. Calling it raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._path.count(".") == 2:
            raise absent_name(f"torch.ops.aten's attribute {name}")
        return vars(self).setdefault(name, _AtenName(f"{self._path}.{name}"))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise unsupported(f"torch.ops.{self._path}")

    def __repr__(self) -> str:
        return self._path


aten = _AtenName("aten")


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
