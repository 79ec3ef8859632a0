"""Write watches: whether anything has written to a range of this process's memory.

Linux 6.7 can write-protect pages and let a write through by itself, noting only that it happened.
So a watch sees every writer, the kernel too, for the price of reading the page table. Where there
is no such kernel, or a sandbox denies `userfaultfd`, nothing can be watched.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from fcntl import ioctl
from functools import cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2

_FOUND_REGION = (ctypes.c_uint64 * 3)()


class _Files(NamedTuple):
    faults: int
    pagemap: int


class _Mapping(NamedTuple):
    start: int
    end: int
    is_shared: bool
    path: bytes


def _words(*words: int) -> bytearray:
    return bytearray(struct.pack(f"{len(words)}Q", *words))


@cache
def _files() -> _Files | None:
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
        return None
    number = _USERFAULTFD[platform.machine()]
    if (faults := ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        return None
    try:
        ioctl(faults, _API, _words(_API_VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0))
        return _Files(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        os.close(faults)
        return None


def _mappings() -> list[_Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        found.append(_Mapping(start, end, permissions.endswith(b"s"), b"".join(path)))
    return found


def _modified_at(path: bytes) -> int | None:
    try:
        return os.stat(path).st_mtime_ns  # noqa: PTH116 - the path is bytes
    except OSError:
        return None


class WriteWatch:
    """The first and the last page are shared with other data, so their bytes are compared."""

    def __init__(self, files: _Files, whole: range, pages: range, paths: set[bytes]) -> None:
        self._files: _Files | None = files
        self._pages, self._paths = pages, paths
        edges = (whole.start, pages.start), (pages.stop, whole.stop)
        self._edges = [(ctypes.c_char * (end - start)).from_address(start) for start, end in edges]
        self._expected = self._unprotected()
        results = ctypes.addressof(_FOUND_REGION), 1, 1
        filters = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        self._scan = _words(96, _SCAN_CHECK_WPASYNC, pages.start, pages.stop, 0, *results, *filters)
        for other in list(_WATCHES):  # protecting its pages again would hide a write from it
            if other._pages.start < pages.stop and pages.start < other._pages.stop:
                other.close()
        ioctl(files.faults, _REGISTER, _words(pages.start, len(pages), _REGISTER_MODE_WP, 0))
        ioctl(files.faults, _WRITEPROTECT, _words(pages.start, len(pages), _WRITEPROTECT_MODE_WP))
        _WATCHES.add(self)

    def _unprotected(self) -> object:
        """A page of a mapped file follows that file until the process writes to it."""
        return self._edges[0].raw, self._edges[1].raw, *map(_modified_at, self._paths)

    def is_unchanged(self) -> bool:
        """The range must still be mapped. If it has been mapped anew, the scan is refused."""
        try:
            if self._files is None or ioctl(self._files.pagemap, _PAGEMAP_SCAN, self._scan):
                return False
        except OSError:
            return False
        return self._unprotected() == self._expected

    def close(self) -> None:
        """Writes are quick again."""
        files, self._files = self._files, None
        if files is not None:
            with suppress(OSError):  # it may be unmapped
                ioctl(files.faults, _UNREGISTER, _words(self._pages.start, len(self._pages)))


_WATCHES: WeakSet[WriteWatch] = WeakSet()


def watch(ranges: Sequence[range]) -> list[WriteWatch | None]:
    """None for what has no whole page, and for what changes unseen: shared memory, which has other
    page tables too, and a file without a name, which has no time of modification to look up."""
    if (files := _files()) is None:
        return [None] * len(ranges)
    mappings, size = _mappings(), mmap.PAGESIZE

    def watch_one(whole: range) -> WriteWatch | None:
        pages = range(-(-whole.start // size) * size, whole.stop // size * size)
        own = [each for each in mappings if each.start < whole.stop and whole.start < each.end]
        paths = {each.path for each in own if each.path[:1] == b"/"}
        if pages and not any(x.is_shared for x in own) and None not in map(_modified_at, paths):
            with suppress(OSError):
                return WriteWatch(files, whole, pages, paths)
        return None

    return list(map(watch_one, ranges))


def _forget_parent() -> None:
    """A child's pages are not protected, and the files that it inherits are its parent's."""
    for each in _WATCHES:
        each._files = None
    _files.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
