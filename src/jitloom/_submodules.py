"""Imports a public submodule when it is first named, as in `jt.dataset`."""

import importlib
import importlib.util
from typing import Any


def submodule(name: str) -> Any:
    is_public = name.isidentifier() and not name.startswith("_")
    if not is_public or importlib.util.find_spec(f"jitloom.{name}") is None:
        raise AttributeError(f"module 'jitloom' has no attribute {name!r}")
    return importlib.import_module(f"jitloom.{name}")
