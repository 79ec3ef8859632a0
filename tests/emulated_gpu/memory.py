"""Allocations, each between two pages that fault when they are touched."""

import ctypes
import mmap
from typing import NamedTuple

import numpy as np

from emulated_gpu.rules import Refusal, require

ALIGNMENT = 256
GUARD_BYTES = 1 << 20
GARBAGE = 0x7FFF
"""Repeated, it is NaN in every float type, and large in every integer type."""


class Span(NamedTuple):
    address: int
    nbytes: int

    @property
    def end(self):
        return self.address + self.nbytes

    def overlaps(self, other):
        return max(self.address, other.address) < min(self.end, other.end)

    def bytes(self):
        return np.frombuffer((ctypes.c_char * self.nbytes).from_address(self.address), np.uint8)

    def _pairs(self):
        return self.bytes()[: self.nbytes // 2 * 2].view(np.uint16)

    def spoil(self):
        self._pairs()[:] = GARBAGE

    def written(self):
        """At least so many bytes, since it was spoilt."""
        return 2 * np.count_nonzero(self._pairs() != GARBAGE)


class Strided(NamedTuple):
    """An array in memory, with strides in elements."""

    address: int
    dtype: np.dtype
    shape: tuple
    strides: tuple

    @property
    def span(self):
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return Span(self.address, (last + 1) * self.dtype.itemsize if all(self.shape) else 0)

    def array(self):
        strides = [step * self.dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, self.dtype, self.span.bytes(), strides=strides)

    def overlaps_itself(self):
        reach = 1
        for step, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent > 1 and step < reach:
                return True
            reach += (extent - 1) * step
        return False


def _rounded(nbytes, step):
    return -(-nbytes // step) * step


def _forbid(address):
    protect = ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(address), ctypes.c_size_t(GUARD_BYTES), 0) == 0


class Heap:
    def __init__(self, name, limit):
        self.name, self.limit = name, limit
        self.used = 0
        self._live = {}

    def allocate(self, nbytes):
        require(nbytes > 0, "INVALID_VALUE", "an allocation has at least one byte")
        if self.used + nbytes > self.limit:
            raise Refusal("OUT_OF_MEMORY")
        usable = _rounded(nbytes, mmap.PAGESIZE)
        pages = mmap.mmap(-1, usable + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + GUARD_BYTES
        _forbid(start - GUARD_BYTES)
        _forbid(start + usable)
        Span(start, usable).spoil()
        address = start + usable - _rounded(nbytes, ALIGNMENT)
        self._live[address] = Span(address, nbytes), pages
        self.used += nbytes
        return address

    def free(self, address):
        """Returns the pages, which stay mapped for as long as they are held."""
        require(address in self._live, "INVALID_VALUE", f"only live {self.name} memory is freed")
        span, pages = self._live.pop(address)
        self.used -= span.nbytes
        return pages

    def holds(self, span):
        live = list(self._live.values())
        return any(each.address <= span.address and span.end <= each.end for each, _ in live)

    def holds_address(self, address):
        return self.holds(Span(address, 1))

    def check(self, span, status, what):
        rule = f"{what} lies inside one live allocation of {self.name} memory"
        require(not span.nbytes or self.holds(span), status, rule)
