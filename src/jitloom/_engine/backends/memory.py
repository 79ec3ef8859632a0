"""The caching allocator of all devices, the arena for temporaries, and the host's pool."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import OutOfMemoryError, SwapError

CACHE_LINE = 64
SMALL_SHARE = 32
"""A block is small if so many of it fit in its pool's limit."""
MIN_SHARED, MAX_SLACK = 1 << 16, 16 << 20
"""In bytes: the least request that a block up to twice as large may serve; the most waste."""
TRIM_BYTES = 16 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Block(NamedTuple):
    address: int
    capacity: int
    owner: Any
    """The block is valid for as long as this is alive."""


class Memory:
    """Bytes on a device, which go back to their pool when nothing refers to them."""

    __slots__ = (
        *("__del__", "__weakref__", "address", "block", "pool", "prepacked"),
        *("is_pinned", "packed", "unpacks"),
    )

    is_shared = False
    """Whether it may hold several values, so that nothing may overwrite it. See cpu/append.py."""

    # Most memory never sets these, and so never pays for them. See cpu/prepack.py.
    is_pinned: bool
    """Whether others know its address, so that its bytes must stay there."""
    packed: Any
    unpacks: int

    def __init__(self, block: Block, pool: Pool, finaliser: Callable[[], object]) -> None:
        self.block = block
        self.address = block.address
        self.pool = pool
        self.prepacked: dict[str, Any] | None = None
        """Each packed form of these bytes, or how often it was wanted. A writer resets it."""
        self.__del__ = finaliser


class AllocationMeter:
    """Counts down the bytes allocated on all devices, to bound what pending work retains."""

    __slots__ = ("bytes_held", "bytes_left", "on_expiry")

    def __init__(self) -> None:
        self.bytes_left = 0
        self.bytes_held = 0
        """By all pools together, idle blocks included."""
        self.on_expiry: Callable[[], object] = object

    def count(self, nbytes: int) -> None:
        self.bytes_left -= nbytes
        if self.bytes_left < 0:
            self.on_expiry()


ALLOCATION_METER = AllocationMeter()


def capacity_for(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share their blocks."""
    step = 256 if nbytes < 4096 else 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step or step


class Pool:
    """`acquire` gives a fresh block or raises `MemoryError`.

    Beyond `limit` idle bytes, a large block is freed at once, and small ones before the pool grows.
    """

    def __init__(self, name: str, acquire: Callable[[int], Block], limit: int) -> None:
        self.name = name
        self.limit = limit
        self.idle: defaultdict[int, list[Block]] = defaultdict(list)
        """Heaps: the lowest address first, so that addresses repeat, as CUDA graphs need."""
        self.peak_bytes = 0
        self.acquire = acquire
        self.budget = -1
        """Unless it is negative, a flush takes its graph in slices that fit in so many bytes."""
        self._finalisers: dict[int, partial[Any]] = {}
        """By address. They hold the blocks, or the cycle collector would free one in use."""
        self.held_bytes = self._discarded_bytes = 0
        self._sizes_change = False
        """Then larger blocks serve too, or the pool would fill and be emptied over and over."""

    @property
    def idle_bytes(self) -> int:
        return sum(capacity * len(blocks) for capacity, blocks in self.idle.copy().items())

    @property
    def used_bytes(self) -> int:
        return self.held_bytes - self.idle_bytes

    @property
    def blocks(self) -> list[Block]:
        return [finaliser.args[-1] for finaliser in self._finalisers.copy().values()]

    def allocate(self, nbytes: int) -> Memory:
        return self.take(capacity_for(nbytes))

    def take(self, capacity: int) -> Memory:
        ALLOCATION_METER.bytes_left -= capacity  # `count`, inlined
        if ALLOCATION_METER.bytes_left < 0:
            ALLOCATION_METER.on_expiry()
        try:
            block = heappop(self.idle[capacity])
        except IndexError:
            block = self._larger(capacity) or self._fresh(capacity)
        return Memory(block, self, self._finalisers[block.address])

    def _larger(self, capacity: int) -> Block | None:
        if not self._sizes_change or capacity < MIN_SHARED:
            return None
        limit = capacity + min(capacity, MAX_SLACK)
        while (capacity := capacity_for(capacity + 1)) <= limit:
            if blocks := self.idle.get(capacity):
                with suppress(IndexError):  # another thread may be quicker
                    return heappop(blocks)
        return None

    def _fresh(self, capacity: int) -> Block:
        # Idle blocks that outweigh the most ever in use are of sizes that nobody asks for.
        idle_bytes = self.idle_bytes
        used_bytes = self.held_bytes - idle_bytes
        if idle_bytes > min(max(self.peak_bytes, 1 << 24), self.limit):
            self.release()
            self._sizes_change = True
        try:
            block = self.acquire(capacity)
        except MemoryError:
            self.release()
            try:
                block = self.acquire(capacity)
            except SwapError:
                raise
            except MemoryError:
                raise OutOfMemoryError(
                    f"The {self.name} device cannot allocate {capacity:,} bytes, "
                    f"with {self.used_bytes:,} in use and its cache emptied.",
                    hint="Use a smaller batch, or drop Vars that are no longer needed.",
                ) from None
        # Ctrl-C is lost if it arrives in a finaliser written in Python, so the usual one is not.
        self._finalisers[block.address] = (
            partial(heappush, self.idle[capacity], block)
            if capacity * SMALL_SHARE <= self.limit
            else partial(self._recycle, block)
        )
        self.held_bytes += capacity
        ALLOCATION_METER.bytes_held += capacity
        self.peak_bytes = max(self.peak_bytes, used_bytes + capacity)
        return block

    def _recycle(self, block: Block) -> None:
        if self.idle_bytes + block.capacity <= self.limit:
            heappush(self.idle[block.capacity], block)
        else:
            self._free(block)

    def release(self, capacity: int | None = None) -> None:
        """Free the idle blocks, or those of one capacity."""
        self._sizes_change &= capacity is not None
        for each in list(self.idle) if capacity is None else [capacity]:
            with suppress(IndexError):  # another thread may be taking them too
                while True:
                    self._free(self.idle[each].pop())

    def discard(self, memory: Memory) -> None:
        """Take away its block, which is not reused: another thread's array may still view it."""
        block, is_own = memory.block, self._finalisers.get(memory.address) is memory.__del__
        memory.__del__ = object
        del memory.address, memory.block
        if is_own:
            self._free(block)
        self._discarded_bytes += block.capacity
        if self._discarded_bytes >= TRIM_BYTES and _malloc_trim:
            # glibc would keep what a loader's threads allocated, in arenas that nobody else uses.
            self._discarded_bytes = 0
            _malloc_trim(0)

    def _free(self, block: Block) -> None:
        self.held_bytes -= block.capacity
        ALLOCATION_METER.bytes_held -= block.capacity
        self._finalisers.pop(block.address, None)


class Arena:
    """Memory for a plan's temporaries. Plans never overlap, so one arena serves all."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.memory: Memory | None = None

    def address(self, nbytes: int) -> int:
        if self.memory is None or nbytes > self.memory.block.capacity:
            self.drop()
            self.memory = self._pool.allocate(nbytes)
        return self.memory.address

    def drop(self) -> None:
        if self.memory is not None:
            capacity, self.memory = self.memory.block.capacity, None
            self._pool.release(capacity)


def _acquire_host(capacity: int) -> Block:
    if capacity > sys.maxsize // 2:
        raise MemoryError
    # The spare line at the end lets a kernel read one whole vector from the last element.
    raw = np.empty(capacity + 2 * CACHE_LINE, np.uint8)
    address = raw.__array_interface__["data"][0]
    skip = -address % CACHE_LINE
    return Block(address + skip, capacity, raw[skip:])


HOST_POOL = Pool("cpu", _acquire_host, limit=2 << 30)


def borrowed_memory(data: NDArray[np.uint8]) -> Memory | None:
    """Wrap foreign bytes, or give None if a vector read past their end could cross a page."""
    address = data.ctypes.data
    if (address + len(data) - 1) % mmap.PAGESIZE + CACHE_LINE >= mmap.PAGESIZE:
        return None
    ALLOCATION_METER.count(len(data))
    memory = Memory(Block(address, len(data), data), HOST_POOL, finaliser=object)
    memory.is_pinned = True
    return memory


def evicted(memory: Memory) -> Memory:
    """Take over the address of `memory`, whose holders get a copy of its bytes elsewhere."""
    count = memory.block.capacity
    other = HOST_POOL.allocate(count)
    other.block.owner[:count] = memory.block.owner[:count]
    for name in ("block", "address", "__del__"):
        theirs, ours = getattr(memory, name), getattr(other, name)
        setattr(memory, name, ours)
        setattr(other, name, theirs)
    memory.is_pinned = False
    return other
