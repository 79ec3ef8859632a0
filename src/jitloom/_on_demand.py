"""The names of `jitloom` that are found when first asked for, so that importing stays quick."""

import importlib
import importlib.util
import sys
from typing import Any

from jitloom._var.placement import has_cuda

_FROM_MODULE = ("Module", "make_module")


def names() -> list[str]:
    return sorted({*vars(sys.modules["jitloom"]), "init", "nn", "optim", *_FROM_MODULE})


def attribute(name: str) -> Any:
    """`has_cuda`, `Module`, or a public submodule, as in `jt.nn`."""
    if name == "has_cuda":
        return has_cuda()
    if name == "__all__":
        return [each for each in names() if not each.startswith("_")]
    if name in _FROM_MODULE:
        return getattr(importlib.import_module("jitloom.nn._module"), name)
    is_public = name.isidentifier() and not name.startswith("_")
    if not is_public or importlib.util.find_spec(f"jitloom.{name}") is None:
        raise AttributeError(f"module 'jitloom' has no attribute {name!r}")
    return importlib.import_module(f"jitloom.{name}")
