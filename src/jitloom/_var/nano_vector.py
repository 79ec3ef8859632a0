"""The type of `Var.shape`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, SupportsIndex, overload

from jitloom._engine.purity import pure


@pure
class NanoVector(tuple[int, ...]):
    """A tuple of ints that also equals, and concatenates with, a list."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return tuple.__ne__(self, tuple(other) if isinstance(other, list) else other)

    __hash__ = tuple.__hash__

    def __add__(self, other: Iterable[int]) -> NanoVector:  # type: ignore[override]
        return NanoVector((*self, *other))

    def __radd__(self, other: Iterable[int]) -> NanoVector:
        return NanoVector((*other, *self))

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> NanoVector: ...
    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return NanoVector(item) if type(item) is tuple else item

    def __repr__(self) -> str:
        return str(list(self))

    def numel(self) -> int:
        return math.prod(self)
