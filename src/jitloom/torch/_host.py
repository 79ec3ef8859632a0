"""Cells whose elements lie in a NumPy array that the program can also read and write."""

from __future__ import annotations

from sys import getrefcount
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.handles.handle import Cell, compute
from jitloom._engine.handles.mode import PLACEMENT
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.transfer import from_numpy, to_numpy
from jitloom._engine.runtime.value import Value

SLOT = Cell.__dict__["value"]
"""Reaches what a cell stores, past the property of a special one."""

_ONE_OWNER = getrefcount([object()][0]) + 1


def stand_in(type: ArrayType) -> Value:
    """What a special cell stores: it tells the type, and has no elements."""
    return Value(None, (), type, PLACEMENT.device, None)


class HostCell(Cell):
    """Each read takes a snapshot, and each write is computed at once."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        snapshot = from_numpy(self.shared, SLOT.__get__(self).type.dtype, PLACEMENT.device)
        if self._is_alone():
            del self.shared
            self.__class__ = Cell  # type: ignore[assignment]
            self.value = snapshot
        return snapshot

    @value.setter
    def value(self, value: Value) -> None:
        write_into(self.shared, value)

    def _is_alone(self) -> bool:
        """Whether nothing else reaches the elements. Any NumPy view refers to their owner."""
        if getrefcount(self.shared) > _ONE_OWNER:
            return False
        if not isinstance(self.shared.base, np.ndarray):
            return self.shared.base is None
        return self.shared.base.base is None and getrefcount(self.shared.base) <= _ONE_OWNER


def share(cell: Cell, array: NDArray[Any]) -> None:
    """From now on the cell's elements are those of `array`."""
    SLOT.__set__(cell, stand_in(SLOT.__get__(cell).type))
    cell.shared = array
    cell.__class__ = HostCell


def write_into(array: NDArray[Any], value: Value) -> None:
    if not array.flags.writeable:
        raise RuntimeError("This tensor shares read-only memory, so write to its clone() instead.")
    compute([value])
    array[...] = to_numpy(value)
