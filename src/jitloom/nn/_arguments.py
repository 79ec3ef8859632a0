"""Arguments that several layers take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def pair(x: Any) -> tuple[Any, ...]:
    """`(x, x)`, unless `x` is a sequence already."""
    return tuple(x) if isinstance(x, Iterable) else (x, x)
