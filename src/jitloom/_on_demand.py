"""The names of `jitloom` that are found when first asked for, so that importing stays quick."""

import importlib
import importlib.util
from typing import Any

from jitloom._var.placement import has_cuda


def attribute(name: str) -> Any:
    """`has_cuda`, or a public submodule, as in `jt.dataset`."""
    if name == "has_cuda":
        return has_cuda()
    is_public = name.isidentifier() and not name.startswith("_")
    if not is_public or importlib.util.find_spec(f"jitloom.{name}") is None:
        raise AttributeError(f"module 'jitloom' has no attribute {name!r}")
    return importlib.import_module(f"jitloom.{name}")
