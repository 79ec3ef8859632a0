"""Building a module whose weights are about to be loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
M = TypeVar("M")


def skip_init(module_cls: Callable[P, M], *args: P.args, **kw: P.kwargs) -> M:
    """Just builds the module: initial values are lazy, so those that are replaced cost nothing."""
    return module_cls(*args, **kw)
