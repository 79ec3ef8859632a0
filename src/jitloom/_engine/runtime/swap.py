"""Memory limits: past them, arrays move from the GPU to the host, and from the host to the disk.

On the host, blocks beyond a share of the limit are mapped from a nameless file, and a thread drops
their pages whenever the process outgrows the limit. Addresses never change and a dropped page comes
back when it is touched, so plans, their results and arrays that NumPy shares stay as they are.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from sys import getrefcount
from typing import Any

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cpu.runner import BACKGROUND
from jitloom._engine.backends.kernel_cache import cache_root
from jitloom._engine.backends.memory import HOST_POOL, Block, Pool
from jitloom._engine.errors import DeviceError, SwapError
from jitloom._engine.runtime.collector import PAGE_COUNTS, resident_bytes
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.value import Value, move

MIN_SWAPPED_BYTES = 1 << 16
HEADROOM = 64 << 20
"""Pages are dropped this far below the limit, since kernels touch more between two looks."""
UNSWAPPED_SHARE, LOW_WATER = 0.5, 0.8
"""Of what that leaves."""
WORKING_SET = 16 << 20
"""What may always be resident of the file, so that a limit that cannot be met stalls nothing."""
POLL_SECONDS = 0.0005
_MAP_FIXED = 0x10

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass(eq=False)
class _Pages:
    """The whole pages inside one block."""

    array: weakref.ref[Any]
    """Owns them. Whoever changes their mapping holds it, or they might be another's by then."""
    start: int
    length: int
    offset: int | None = None
    """In the swap file, while they are shared with it. Only then may they be dropped."""

    def remap(self, flags: int, descriptor: int = -1, offset: int = 0) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _LIBC.mmap(self.start, self.length, access, flags | _MAP_FIXED, descriptor, offset) < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))


class _SwapFile:
    def __init__(self) -> None:
        cache_root().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_root(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.descriptor, self._size = self._file.fileno(), 0
        self.holes: defaultdict[int, list[int]] = defaultdict(list)
        """By length, the offsets that are free again."""

    def reserve(self, length: int) -> int:
        """The disk's space is taken now, since a page that found none would kill the process."""
        offset = holes[-1] if (holes := self.holes[length]) else self._size
        os.posix_fallocate(self.descriptor, offset, length)
        if offset == self._size:
            self._size += length
        else:
            holes.remove(offset)
        return offset

    def write(self, pages: _Pages, offset: int) -> None:
        rest = memoryview((ctypes.c_char * pages.length).from_address(pages.start)).cast("B")
        while rest:
            rest = rest[os.pwrite(self.descriptor, rest, offset + pages.length - len(rest)) :]


class HostSwap:
    def __init__(self) -> None:
        self.limit = -1
        self._other_bytes = 0
        """The resident size without any array."""
        self._pages: dict[int, _Pages] = {}
        """By their block's address."""
        self._file: _SwapFile | None = None
        self._lock = threading.RLock()
        self._watcher: threading.Thread | None = None
        self._acquire = HOST_POOL.acquire
        os.register_at_fork(
            before=self._freeze, after_in_parent=self._thaw_later, after_in_child=self._leave
        )

    def set_limit(self, limit: int) -> None:
        """A negative one is none. What is in the file then stays there, and may all be resident."""
        with LOCK:
            if limit >= 0:
                if not PAGE_COUNTS.exists():
                    raise DeviceError("A limit on the host's memory needs Linux.")
                BACKGROUND.wait()
                HOST_POOL.release()
                if not self._pages:
                    self._other_bytes = max(resident_bytes() - HOST_POOL.used_bytes, 0)
                for block in sorted(HOST_POOL.blocks, key=lambda block: -block.capacity):
                    if block.address not in self._pages and self._is_over(limit, block, 0):
                        self._swap(block, has_content=True)
            self.limit = limit
            HOST_POOL.acquire = self._acquire_within_limit if limit >= 0 else self._acquire
            self._watch()

    def _is_over(self, limit: int, block: Block, added: int) -> bool:
        swapped = sum([each.length for each in self._pages.copy().values()])
        unswapped = self._other_bytes + HOST_POOL.held_bytes + added - swapped
        return block.capacity >= MIN_SWAPPED_BYTES and unswapped > UNSWAPPED_SHARE * (
            limit - HEADROOM
        )

    def _acquire_within_limit(self, capacity: int) -> Block:
        block = self._acquire(capacity)
        if self._is_over(self.limit, block, capacity):
            self._swap(block, has_content=False)
            self._watch()
        return block

    def _swap(self, block: Block, *, has_content: bool) -> None:
        start = -(-block.address // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (block.address + block.capacity - start) // mmap.PAGESIZE * mmap.PAGESIZE
        pages = _Pages(weakref.ref(block.owner.base), start, length)
        with self._lock:
            weakref.finalize(block.owner.base, self._forget, block.address, pages).atexit = False
            self._share(pages, has_content=has_content)
            self._pages[block.address] = pages

    def _share(self, pages: _Pages, *, has_content: bool) -> None:
        try:
            file = self._file = self._file or _SwapFile()
            offset = file.reserve(pages.length)
            if has_content:
                file.write(pages, offset)
            pages.remap(mmap.MAP_SHARED, file.descriptor, offset)
        except OSError as error:
            raise SwapError(
                f"Memory is limited, and {pages.length:,} more bytes cannot be swapped to "
                f"{cache_root()}: {error.strerror}.",
                hint="Make room there, set JITLOOM_CACHE to another disk, or raise cpu_mem_limit.",
            ) from None
        pages.offset = offset

    def _forget(self, address: int, pages: _Pages) -> None:
        """The allocator gets back ordinary memory, and the disk its space."""
        with self._lock:
            self._pages.pop(address, None)
            if pages.offset is not None and self._file:
                _LIBC.madvise(pages.start, pages.length, mmap.MADV_REMOVE)
                self._file.holes[pages.length].append(pages.offset)
            pages.remap(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def _watch(self) -> None:
        with self._lock:
            if self._watcher is None and self._pages and self.limit >= 0:
                self._watcher = threading.Thread(target=self._run, name="jitloom swap", daemon=True)
                self._watcher.start()

    def _run(self) -> None:
        floor = 0
        while True:
            with self._lock:
                if (limit := self.limit) < 0 or not self._pages:
                    self._watcher = None
                    return
                if resident_bytes() > max(limit - HEADROOM, floor + WORKING_SET):
                    floor = self._drop_pages(LOW_WATER * (limit - HEADROOM))
            time.sleep(POLL_SECONDS)

    def _drop_pages(self, goal: float) -> int:
        """Takes the blocks in turn. Gives the resident size if it stays above `goal`, else 0."""
        for address, pages in self._pages.copy().items():
            if (array := pages.array()) is not None and pages.offset is not None:
                _LIBC.madvise(pages.start, pages.length, mmap.MADV_DONTNEED)
                self._pages[address] = self._pages.pop(address)
                del array
                if resident_bytes() <= goal:
                    return 0
        return resident_bytes()

    def _freeze(self) -> None:
        """Parent and child must not see each other's writes, so both get the file to read only."""
        self._lock.acquire()
        for pages in self._pages.copy().values():
            if (array := pages.array()) is not None and pages.offset is not None and self._file:
                pages.remap(mmap.MAP_PRIVATE, self._file.descriptor, pages.offset)
            pages.offset = array = None  # noqa: F841 - it held the pages
        self._file = None

    def _thaw_later(self) -> None:
        """At the next run, so that all the workers of a loader cost one copy."""
        if self._pages and self._thaw not in OBSERVERS.of_runs:
            OBSERVERS.of_runs.append(self._thaw)
        self._lock.release()

    def _thaw(self, run: object) -> AbstractContextManager[None]:
        BACKGROUND.wait()
        for pages in self._pages.copy().values():
            with self._lock:
                if (array := pages.array()) is not None and pages.offset is None:
                    self._share(pages, has_content=True)
                    del array
        OBSERVERS.of_runs.remove(self._thaw)
        return nullcontext()

    def _leave(self) -> None:
        """A child swaps only the blocks that it makes itself."""
        self._lock, self._watcher = threading.RLock(), None
        if self._thaw in OBSERVERS.of_runs:
            OBSERVERS.of_runs.remove(self._thaw)


class DeviceSwap:
    """Before the GPU's pool grows past the limit, values that no plan is using go to the host.

    A flush brings back what it reads, and takes a graph in slices that fit.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool, self.acquire = pool, pool.acquire
        self._candidates: list[weakref.ref[Value]] = []

    def __call__(self, capacity: int) -> Block:
        self.make_room(capacity)
        return self.acquire(capacity)

    def make_room(self, nbytes: int) -> None:
        pool, may_search = self._pool, True
        with LOCK:
            while pool.used_bytes + nbytes > pool.budget and (self._candidates or may_search):
                if not self._candidates:
                    self._candidates, may_search = self._values_on_device(), False
                elif (value := self._candidates.pop()()) is not None and self._is_idle(value):
                    move(value, device_named("cpu"))
            if pool.held_bytes + nbytes > pool.budget:
                pool.release()

    def _values_on_device(self) -> list[weakref.ref[Value]]:
        """The oldest last. Searching now and then spares every op the cost of keeping a list."""
        values = [x for x in gc.get_objects() if type(x) is Value and self._is_on_device(x)]
        return [weakref.ref(x) for x in sorted(values, key=lambda x: -x.serial)]

    def _is_on_device(self, value: Value) -> bool:
        has_elements = hasattr(value, "memory") and value.call is None and not value.type.weak
        return has_elements and getattr(value.memory, "pool", None) is self._pool

    def _is_idle(self, value: Value) -> bool:
        """A plan that is being launched holds the memory too, as does a library that has it."""
        return self._is_on_device(value) and getrefcount(value.memory) <= 2


limit_host_memory = HostSwap().set_limit


def limit_device_memory(limit: int) -> None:
    """A negative limit is none."""
    pool = device_named("cuda").pool
    swap = pool.acquire if isinstance(pool.acquire, DeviceSwap) else DeviceSwap(pool)
    pool.budget, pool.acquire = limit, swap if limit >= 0 else swap.acquire
    if limit >= 0:
        swap.make_room(0)
