"""A caching allocator: freed blocks are handed out again, already mapped."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, NamedTuple

from jitloom._engine.errors import OutOfMemoryError


class Block(NamedTuple):
    address: int
    capacity: int
    owner: Any
    """The block is valid for as long as this is alive."""


class Memory:
    """Bytes on a device, which go back to their pool when nothing refers to them."""

    __slots__ = ("__weakref__", "address", "block", "forms", "pool")

    def __init__(self, block: Block, pool: Pool) -> None:
        self.block = block
        self.address = block.address
        self.pool = pool
        self.forms: dict[Any, Memory | None] | None = None
        """What has been derived from these bytes. Whoever overwrites them resets it."""

    def __del__(self) -> None:
        self.pool.give_back(self.block)


def capacity_for(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share their blocks."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), 256)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """`acquire` gives a fresh block or raises `MemoryError`. At most `limit` bytes lie idle."""

    def __init__(self, name: str, acquire: Callable[[int], Block], limit: int) -> None:
        self.name = name
        self._acquire = acquire
        self._limit = limit
        self._idle: dict[int, list[Block]] = {}
        """Heaps: taking the lowest address makes a loop's addresses repeat, as graphs need."""
        self._owners: dict[int, Any] = {}
        """Of every block, or the cycle collector would free one along with its `Memory`."""
        self.idle_bytes = 0
        self.used_bytes = 0
        self.peak_bytes = 0

    def allocate(self, nbytes: int) -> Memory:
        return self.take(capacity_for(nbytes))

    def take(self, capacity: int) -> Memory:
        try:
            block = heappop(self._idle[capacity])
            self.idle_bytes -= capacity
        except (KeyError, IndexError):
            block = self._fresh(capacity)
        self.used_bytes += capacity
        return Memory(block, self)

    def _fresh(self, capacity: int) -> Block:
        # Idle blocks that outweigh the most ever in use are of sizes that nobody asks for.
        if self.idle_bytes > max(self.peak_bytes, 1 << 24):
            self.release()
        try:
            block = self._acquire(capacity)
        except MemoryError:
            self.release()
            try:
                block = self._acquire(capacity)
            except MemoryError:
                raise OutOfMemoryError(
                    f"The {self.name} device cannot allocate {capacity:,} bytes, "
                    f"with {self.used_bytes:,} in use and its cache emptied.",
                    hint="Use a smaller batch, or drop Vars that are no longer needed.",
                ) from None
        self._owners[block.address] = block.owner
        self.peak_bytes = max(self.peak_bytes, self.used_bytes + capacity)
        return block

    def give_back(self, block: Block) -> None:
        capacity = block.capacity
        self.used_bytes -= capacity
        if self.idle_bytes + capacity <= self._limit:
            self.idle_bytes += capacity
            heappush(self._idle.setdefault(capacity, []), block)
        else:
            self._owners.pop(block.address, None)

    def release(self, capacity: int | None = None) -> None:
        """Free the idle blocks, or those of one capacity."""
        for each in list(self._idle) if capacity is None else [capacity]:
            for block in self._idle.pop(each, ()):
                self.idle_bytes -= each
                self._owners.pop(block.address, None)


class Arena:
    """The memory between a plan's kernels. Plans run in turn, so the largest one serves all."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._memory: Memory | None = None

    def address(self, nbytes: int) -> int:
        if self._memory is None or nbytes > self._memory.block.capacity:
            self.drop()
            self._memory = self._pool.allocate(nbytes)
        return self._memory.address

    def drop(self) -> None:
        if self._memory is not None:
            capacity, self._memory = self._memory.block.capacity, None
            self._pool.release(capacity)
