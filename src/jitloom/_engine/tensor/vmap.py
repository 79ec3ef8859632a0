"""Random draws and in-place writes inside `vmap`, which applies each op once for each slice."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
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


def unmapped_write() -> JitloomError:
    return JitloomError(
        "vmap met an in-place write of each slice to a tensor that it does not map over.",
        hint="Write to one made by new_zeros of a mapped one. For a batch norm, call eval() first.",
    )


@opaque
@intrinsic
class SliceLoop:
    """Of one op. With `randomness` "same", each slice gets the numbers of the first; "error"
    refuses any. `mapped` has the storages of which each slice has a part.
    """

    def __init__(self, randomness: str, mapped: Collection[object]) -> None:
        self._randomness, self._outer = randomness, _INNERMOST.mapping
        self._positions: list[tuple[int, int]] = []
        self._used = 0
        self._slice = -1
        self._mapped, self._written_by_first = mapped, set[object]()

    @property
    def draws_differ(self) -> bool:
        return self._randomness == "different" and bool(self._positions)

    @contextmanager
    def next_slice(self) -> Iterator[None]:
        self._slice += 1
        self._used, _INNERMOST.mapping = 0, self
        try:
            yield
        finally:
            _INNERMOST.mapping = self._outer

    def before_write(self, storage: object) -> None:
        """What two slices write is not batched, and so has no room for both."""
        if self._slice and storage in self._written_by_first:
            raise unmapped_write()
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
            drawn = generator.take(count) if outer is None else outer.draw(generator, count)
            self._positions.append(drawn)
            self._used = len(self._positions) - 1
        self._used += 1
        return self._positions[self._used - 1]
