"""Python's values as C's."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jitloom._engine.ir.dtypes import DType


def string(text: str) -> str:
    """With no question mark, which could start a trigraph."""
    codes = text.encode(errors="backslashreplace")
    escaped = (chr(c) if 32 <= c < 127 and c not in b'"\\?' else f"\\{c:03o}" for c in codes)
    return f'"{"".join(escaped)}"'


def number(value: object) -> str:
    """A `number_t`."""
    if isinstance(value, bool):
        return f"boolean({int(value)})"
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise OverflowError(f"the number {value} does not fit in 64 bits")
        return f"integer({value}LL)"
    if isinstance(value, float):
        text = value.hex() if math.isfinite(value) else repr(value).upper()
        return f"real({text.replace('INF', 'INFINITY')})"
    return "NO_NUMBER"


def dtype_code(dtype: DType | str) -> str:
    return f"JITLOOM_{str(dtype).upper()}"


def initializer(items: Iterable[object]) -> str:
    """C has no empty array."""
    return f"{{{', '.join(map(str, items)) or 0}}}"


def integers(items: Iterable[object]) -> str:
    return f"(const int64_t[]){initializer(items)}"
