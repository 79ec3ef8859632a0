"""Drawing from a generator inside a function that is mapped over slices."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jitloom._engine.errors import JitloomError
from jitloom._engine.handles.generator import Generator


class _Innermost(threading.local):
    mapping: MappedDraws | None = None


_INNERMOST = _Innermost()


def draw(generator: Generator, count: int) -> tuple[int, int]:
    """`generator.take(count)`, as the enclosing mappings allow."""
    mapping = _INNERMOST.mapping
    return generator.take(count) if mapping is None else mapping.draw(generator, count)


class MappedDraws:
    """With `randomness` "same", each slice gets the numbers of the first; "error" refuses any."""

    def __init__(self, randomness: str) -> None:
        self._randomness, self._outer = randomness, _INNERMOST.mapping
        self._positions: list[tuple[int, int]] = []
        self._used = 0

    @contextmanager
    def next_slice(self) -> Iterator[None]:
        self._used, _INNERMOST.mapping = 0, self
        try:
            yield
        finally:
            _INNERMOST.mapping = self._outer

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
