"""The tuples with named fields that `max`, `sort`, `topk` and others return."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

__all__ = ["named"]


class _Result(tuple[Any, ...]):
    __slots__ = ()
    _fields: tuple[str, ...] = ()

    def __new__(cls, *items: Any) -> _Result:
        return super().__new__(cls, items[0] if len(items) == 1 else items)

    def __repr__(self) -> str:
        fields = ",\n".join(f"{k}={v!r}" for k, v in zip(self._fields, self, strict=True))
        return f"torch.return_types.{type(self).__name__}(\n{fields})"


@cache
def named(name: str, fields: str = "values indices") -> Any:
    """The type of tuple that the function `name` returns. It is also a name in this module."""
    getters = {field: property(operator.itemgetter(n)) for n, field in enumerate(fields.split())}
    members = {"__slots__": (), "__module__": __name__, "_fields": tuple(getters), **getters}
    return globals().setdefault(name, type(name, (_Result,), members))
