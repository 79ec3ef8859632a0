"""The exports of a public package, and PyTorch's module paths that have no file here."""

from __future__ import annotations

import sys
from inspect import ismodule
from types import ModuleType
from typing import Any


def export_all(namespace: dict[str, Any], *submodules: str) -> list[str]:
    """Set a package's `__all__` to `submodules` and the public names that it has imported.

    Editors and type checkers follow the star imports instead, since they see no `__all__`.
    """
    names = [name for name, value in namespace.items() if name[0] != "_" and not ismodule(value)]
    namespace["__all__"] = [*names, *submodules]
    return names


def alias_submodules(package: str, home: ModuleType, **members: str) -> None:
    """Make `home` importable as each of these submodules of `package`.

    Each value names what PyTorch defines in that submodule. It becomes their `__module__`, so that
    PyTorch finds them in a pickle.
    """
    for submodule, names in members.items():
        path = f"{package}.{submodule}"
        sys.modules[path] = home
        vars(sys.modules[package]).setdefault(submodule, home)  # a function may have its name
        for name in names.split():
            getattr(home, name).__module__ = path
