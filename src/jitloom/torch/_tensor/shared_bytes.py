"""Which storages `view(dtype)` has made of one another.

In PyTorch they are one storage. Here each borrows the same bytes, so whatever copies, saves or
moves one of them has to know of the others.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from jitloom._engine.tensor.storage import Borrowed, RawBytes
from jitloom.torch._tensor.tensor import Tensor


class SharedBytes:
    """It holds none of its members, so that the last of them can adopt the memory."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        starts, stops = zip(*map(byte_bounds, arrays), strict=True)
        self.start, self.stop = min(starts), max(stops)
        self.members: WeakSet[Borrowed] = WeakSet()

    def add(self, x: Tensor) -> None:
        for borrowed in _backings(x):
            self.members.add(borrowed)
            _groups[borrowed] = self

    def read(self) -> NDArray[np.uint8]:
        """Valid while a member lives."""
        return np.asarray(RawBytes(self.start, self.stop - self.start))

    def same_view(self, array: NDArray[Any], copy: NDArray[np.uint8]) -> NDArray[Any]:
        """What a member's `array` is of these bytes, of a copy of them."""
        offset = array.ctypes.data - self.start
        return np.ndarray(array.shape, array.dtype, copy, offset, array.strides)

    def move_to(self, buffer: NDArray[np.uint8]) -> None:
        buffer[...] = self.read()
        for member in list(self.members):
            member.array = self.same_view(member.array, buffer)
        self.start, self.stop = byte_bounds(buffer)


_groups: WeakKeyDictionary[Borrowed, SharedBytes] = WeakKeyDictionary()


def _backings(x: Tensor) -> list[Borrowed]:
    backings = [base._storage.backing for base in x._bases()]
    return [each for each in backings if type(each) is Borrowed and each.array.size]


def shared_bytes(x: Tensor) -> SharedBytes | None:
    return next((_groups[each] for each in _backings(x) if each in _groups), None)


def join(x: Tensor, reinterpreted: Tensor) -> None:
    if backings := _backings(x):
        group = shared_bytes(x) or SharedBytes(each.array for each in backings)
        group.add(x)
        group.add(reinterpreted)
