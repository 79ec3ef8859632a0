"""What is said about the parts of PyTorch that jitloom does not have."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any


def lacks(what: str) -> NotImplementedError:
    return NotImplementedError(f"jitloom does not have {what} yet.")


def no_such_name(name: str) -> AttributeError:
    return AttributeError(f"jitloom does not have {name} yet.")


def absent(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a public module: it imports submodules, and explains other names."""

    def look_up(name: str) -> Any:
        is_package = "__path__" in vars(importlib.import_module(module))
        is_public = name.isidentifier() and not name.startswith("_")
        if is_package and is_public and importlib.util.find_spec(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        raise no_such_name(f"{module.removeprefix('jitloom.')}.{name}")

    return look_up
