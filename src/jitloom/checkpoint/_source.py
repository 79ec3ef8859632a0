"""The bytes of a checkpoint: in memory when the file is small, and otherwise read on demand."""

from __future__ import annotations

import io
import os
import stat
import weakref
from pathlib import Path
from typing import Any, BinaryIO

from jitloom.checkpoint._errors import CheckpointError, truncated

LARGEST_IN_MEMORY = 16 << 20
"""A file up to this size is read in one call."""
_LONGEST_READ = 1 << 30
"""macOS refuses one of 2 GiB."""


class Source:
    def __init__(self, data: bytes, name: str = "") -> None:
        self._data = data
        self.size = len(data)
        self.name = name

    def read(self, start: int, length: int) -> bytes:
        """Fewer bytes, where the file ends."""
        return self._data[start : start + length]

    def read_into(self, start: int, out: memoryview) -> None:
        out[:] = memoryview(self._data)[start : start + len(out)]

    def stream(self) -> BinaryIO:
        """Reads from the start, and never allocates more than there is."""
        return io.BytesIO(self._data)

    def require(self, start: int, length: int, what: str) -> None:
        if start + length > self.size:
            raise truncated(f"{what} ends at byte {start + length:,} of {self.size:,}")


class FileSource(Source):
    """Keeps the file open, so that it outlives being deleted or renamed over.

    It reads rather than maps: touching the mapping of a truncated file kills the process.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(b"", name)
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.status = os.fstat(descriptor)
        self.size = self.status.st_size
        _OPEN[id(self)] = self

    def read(self, start: int, length: int) -> bytes:
        data = bytearray(max(min(length, self.size - start), 0))
        self.read_into(start, memoryview(data))
        return bytes(data)

    def read_into(self, start: int, out: memoryview) -> None:
        if self._data:
            super().read_into(start, out)
            return
        while out and (count := os.preadv(self.descriptor, [out[:_LONGEST_READ]], start)):
            start, out = start + count, out[count:]
        if out or not self.is_unchanged():
            raise CheckpointError(
                f"{self.name or 'The file'} was overwritten in place before all of it was read.",
                hint="With mmap=True, a tensor is read only when it is first used.",
            )

    def is_unchanged(self) -> bool:
        now = os.fstat(self.descriptor)
        return (now.st_size, now.st_mtime_ns) == (self.size, self.status.st_mtime_ns)

    def stream(self) -> BinaryIO:
        return _Stream(self)

    def snapshot(self) -> None:
        """Take all of the file into memory."""
        self._data = self._data or self.read(0, self.size)


_OPEN: weakref.WeakValueDictionary[int, FileSource] = weakref.WeakValueDictionary()


class _RawStream(io.RawIOBase):
    """Has a position of its own, since the descriptor may share its position with the caller's."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max((0, self._position, self._source.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(self._source.size - self._position, 0)]
        self._source.read_into(self._position, out)
        self._position += len(out)
        return len(out)


class _Stream(io.BufferedReader):
    def __init__(self, source: Source) -> None:
        super().__init__(_RawStream(source))
        self._size = source.size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))


def _regular_status(file: Any) -> os.stat_result | None:
    """Of a file object that passes a regular file's bytes unchanged, as gzip's would not."""
    if isinstance(getattr(file, "raw", file), io.FileIO):
        status = os.fstat(file.fileno())
        return status if stat.S_ISREG(status.st_mode) else None
    return None


def source_of(file: Any, name: str, largest_in_memory: int) -> Source:
    """The rest of an open file, which is left at its end."""
    status = _regular_status(file)
    if status is None or status.st_size <= largest_in_memory or file.tell():
        return Source(file.read(), name)
    file.flush()
    file.seek(0, os.SEEK_END)
    return FileSource(file.fileno(), name)


def open_source(path: Path, largest_in_memory: int) -> Source:
    with path.open("rb") as file:
        mode = os.fstat(file.fileno()).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise CheckpointError("It is a device, not a file.")
        return source_of(file, str(path), largest_in_memory)


def clear_for_writing(file: Any) -> None:
    """Empty a file that is about to be overwritten in place, so that none of it passes for new.

    The tensors that are yet to be read from it are rescued first.
    """
    status = _regular_status(file)
    if status is None or not status.st_size or file.tell() or "a" in file.mode:
        return
    for reference in _OPEN.valuerefs():
        source = reference()
        if source and os.path.samestat(source.status, status) and source.is_unchanged():
            source.snapshot()
    file.truncate()
