"""TorchScript's annotations. All code is compiled anyway, so marked code runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

from jitloom.torch._absent import absent

__all__ = [
    "Final", "annotate", "export", "ignore", "interface", "is_scripting", "is_tracing", "script",
    "script_if_tracing", "unused",
]  # fmt: skip

T = TypeVar("T")


def script(obj: T) -> T:
    return obj


_overload = _overload_method = export = unused = interface = script_if_tracing = script


def ignore(drop: Any = False) -> Callable[..., Any]:
    """A decorator, with or without parentheses."""
    return script if isinstance(drop, bool) else drop


def annotate(the_type: Any, the_value: T) -> T:
    return the_value


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False


__getattr__ = absent(__name__)
