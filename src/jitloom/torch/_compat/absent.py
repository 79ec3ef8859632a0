"""Errors and placeholders for the parts of PyTorch that jitloom does not have."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from inspect import isfunction
from typing import Any

from jitloom._pickle_paths import set_public_module


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jitloom does not have {what} yet.")


def absent_name(name: str) -> AttributeError:
    return AttributeError(f"jitloom does not have {name} yet.")


def absent(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a public module: it imports submodules, and explains other names."""

    def look_up(name: str) -> Any:
        is_package = "__path__" in vars(importlib.import_module(module))
        is_name = name.isidentifier() and not name.startswith("__")
        if is_package and is_name and importlib.util.find_spec(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        raise absent_name(f"{module.removeprefix('jitloom.')}.{name}")

    return look_up


def publish_module(namespace: dict[str, Any], *others: str) -> None:
    """End a public module: set its `__getattr__` to `absent`, and its `__all__`.

    That is `others`, the functions and classes that it defines, and the ops that it re-exports.
    Type checkers see neither, so they follow the definitions and report a misspelt name.
    """

    def is_public(value: Any) -> bool:
        home = getattr(value, "__module__", None)
        return home == namespace["__name__"] or (home == "jitloom.torch" and isfunction(value))

    names = [name for name, value in namespace.items() if name[0] != "_" and is_public(value)]
    namespace.update(__all__=[*names, *others], __getattr__=absent(namespace["__name__"]))
    set_public_module(namespace)


class _AbsentMember:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        raise absent_name(self._name)


def declare_absent(owner: type, names: str) -> None:
    """Have `owner` say that it lacks these members of PyTorch's class."""
    for name in names.split():
        setattr(owner, name, _AbsentMember(f"{owner.__name__}.{name}"))


def placeholder_class(name: str) -> type[Any]:
    """A class for libraries to annotate with, test for and extend. It has no instances."""

    def refuse(*args: Any, **keywords: Any) -> None:
        raise unsupported(f"torch.{name}")

    module, _, title = f"jitloom.torch.{name}".rpartition(".")
    return type(title, (), {"__init__": refuse, "__module__": module})
