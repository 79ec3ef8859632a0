"""`sym_int` and its kin: Python's own arithmetic, which a capture follows on sizes too."""

from __future__ import annotations

import math
from typing import Any


def sym_int(a: Any) -> int:
    return int(a)


def sym_float(a: Any) -> float:
    return float(a)


def sym_not(a: Any) -> bool:
    return not a


def sym_ite(b: Any, t: Any, f: Any) -> Any:
    return t if b else f


def _promoted(chosen: Any, a: Any, b: Any) -> Any:
    return float(chosen) if isinstance(a, float) or isinstance(b, float) else chosen


def sym_max(a: Any, b: Any) -> Any:
    """A float if either is one."""
    return _promoted(max(a, b), a, b)


def sym_min(a: Any, b: Any) -> Any:
    """A float if either is one."""
    return _promoted(min(a, b), a, b)


def sym_sum(*args: Any) -> Any:
    """Of the arguments, or of one list."""
    return sum(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)


def sym_sqrt(a: Any) -> float:
    return math.sqrt(a)


def sym_fresh_size(expr: Any) -> int:
    return int(expr)
