"""Errors and placeholders for the parts of PyTorch that jitloom does not have."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from inspect import isfunction
from types import GenericAlias, ModuleType
from typing import Any

from jitloom._pickle_paths import set_public_module
from jitloom.torch._compat.placeholders import PLACEHOLDERS

_ROWS = {f"jitloom.torch.{path}".rstrip("."): names for path, names in PLACEHOLDERS.items()}
_PARENTS = {row.rsplit(".", n)[0] for row in _ROWS for n in range(1, row.count("."))}


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jitloom does not have {what} yet.")


def absent_name(name: str) -> AttributeError:
    return AttributeError(f"jitloom does not have {name} yet.")


def absent(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a public module: submodules, placeholders, and errors for the rest."""

    def look_up(name: str) -> Any:
        if name == "__path__" and module in _PARENTS:
            return []  # a plain file, whose submodules are all placeholders
        if name == "__config__" or (name.isidentifier() and not name.startswith("__")):
            namespace = vars(importlib.import_module(module))
            is_package = "__path__" in namespace or module in _PARENTS
            if is_package and importlib.util.find_spec(f"{module}.{name}"):
                return importlib.import_module(f"{module}.{name}")
            if (found := _placeholder(module, name)) is not NotImplemented:
                return namespace.setdefault(name, found)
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


# Placeholders


def _refusal(path: str) -> Callable[..., Any]:
    def refuse(*args: Any, **keywords: Any) -> Any:
        raise unsupported(path.removeprefix("jitloom."))

    return refuse


def _placeholder(module: str, name: str) -> Any:
    """What the table makes of this name, or `NotImplemented`."""
    words = _ROWS.get(module, "").split()
    members = [word.partition(".")[2] for word in words if word.startswith(f"{name}.")]
    refuse = _refusal(f"{module}.{name}")
    if f"@{name}" in words:
        return lambda target, *args, **keywords: target
    if f"@{name}()" in words:
        return lambda *args, **keywords: lambda target: target
    if f"{name}?" in words:
        return lambda *args, **keywords: False
    if values := [word.partition("=")[2] for word in words if word.startswith(f"{name}=")]:
        return ast.literal_eval(values[0])
    if name not in words and not members:
        return NotImplemented
    if name.endswith(("Error", "Exception", "Warning")):
        base = Warning if name.endswith("Warning") else RuntimeError
        return type(name, (base,), {"__module__": module})
    if not name.lstrip("_")[0].isupper():
        refuse.__module__, refuse.__name__, refuse.__qualname__ = module, name, name
        return refuse
    namespace: dict[str, Any] = {each: _refusal(f"{module}.{name}.{each}") for each in members}
    generic: Any = classmethod(GenericAlias)
    namespace.update(__new__=refuse, __class_getitem__=generic, __module__=module)
    return type(name, (), namespace)


class _PlaceholderModules:
    """The last finder, and a loader: it makes those modules of the table that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _ROWS and name not in _PARENTS:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__all__=[], __getattr__=absent(module.__name__))


sys.meta_path.append(_PlaceholderModules())
