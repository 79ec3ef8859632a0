"""Random draws and in-place writes inside `vmap`, which calls its function once for each slice."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from jitloom._engine.errors import JitloomError
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.tensor.generator import Generator


class _Innermost(threading.local):
    mapping: SliceLoop | None = None


_INNERMOST = _Innermost()


@intrinsic
def draw(generator: Generator, count: int) -> tuple[int, int]:
    """`generator.take(count)`, as the enclosing mappings allow."""
    mapping = _INNERMOST.mapping
    return generator.take(count) if mapping is None else mapping.draw(generator, count)


def before_write(storage: object) -> None:
    mapping = _INNERMOST.mapping
    if mapping is not None:
        mapping.before_write(storage)


@opaque
@intrinsic
class SliceLoop:
    """With `randomness` "same", each slice gets the numbers of the first; "error" refuses any."""

    def __init__(self, randomness: str, mapped_storages: Iterable[object]) -> None:
        self._randomness, self._outer = randomness, _INNERMOST.mapping
        self._positions: list[tuple[int, int]] = []
        self._used = 0
        self._slice = -1
        self._mapped, self._written_by_first = set(mapped_storages), set[object]()

    @contextmanager
    def next_slice(self) -> Iterator[None]:
        self._slice += 1
        self._used, _INNERMOST.mapping = 0, self
        try:
            yield
        finally:
            _INNERMOST.mapping = self._outer

    def before_write(self, storage: object) -> None:
        """What two slices write was there before them, and a batched call would write it once."""
        if self._slice and storage in self._written_by_first:
            raise JitloomError(
                "vmap met an in-place write to a tensor that it does not map over.",
                hint="Write outside the function. For a batch norm, call eval() first.",
            )
        if not self._slice and storage not in self._mapped:
            self._written_by_first.add(storage)
        if self._outer is not None:
            self._outer.before_write(storage)

    def draw(self, generator: Generator, count: int) -> tuple[int, int]:
        if self._randomness == "error":
            raise JitloomError(
                "vmap met a random operation while its randomness is 'error'.",
                hint="Pass randomness='different' or 'same', or draw outside the function.",
            )
        if self._randomness == "different" or self._used == len(self._positions):
            outer = self._outer
            self._positions.append(
                generator.take(count) if outer is None else outer.draw(generator, count)
            )
            self._used = len(self._positions) - 1
        self._used += 1
        return self._positions[self._used - 1]
