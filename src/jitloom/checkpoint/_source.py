"""The bytes of a checkpoint: mapped when the file is large, and otherwise in memory."""

from __future__ import annotations

import io
import mmap
import os
import stat
from pathlib import Path
from typing import BinaryIO, cast

from jitloom.checkpoint._errors import CheckpointError, truncated

LARGEST_UNMAPPED = 16 << 20
"""A file up to this size is read at once, after which nothing that happens to it matters."""


class Source:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self.size = len(data)

    def stream(self) -> BinaryIO:
        """Reads from the start, and never allocates more than there is."""
        return io.BytesIO(self.data)

    def require(self, start: int, length: int, what: str) -> None:
        if start + length > self.size:
            raise truncated(f"{what} ends at byte {start + length:,} of {self.size:,}")

    def window(self, start: int, length: int) -> memoryview:
        return memoryview(self.data)[start : start + length]


class _Mapping(mmap.mmap):
    def seekable(self) -> bool:  # type: ignore[override,unused-ignore]
        return True


class MappedSource(Source):
    data: mmap.mmap

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path.absolute()
        self._opened = os.fstat(descriptor)
        super().__init__(_Mapping(descriptor, 0, access=mmap.ACCESS_READ))

    def stream(self) -> BinaryIO:
        self.data.seek(0)
        return cast("BinaryIO", self.data)

    def window(self, start: int, length: int) -> memoryview:
        if self._was_rewritten():
            raise CheckpointError(
                f"{self.path} was overwritten in place after it was loaded, and before this "
                "tensor was first used.",
                hint="Load it with mmap=False if something other than `save` may write to it.",
            )
        # What was read earlier has been copied by now, and would count twice as resident.
        self.data.madvise(mmap.MADV_DONTNEED)
        return super().window(start, length)

    def _was_rewritten(self) -> bool:
        """A file that is deleted or renamed over lives on, unchanged, for its mappings."""
        if self.data.size() != self.size:
            return True
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self._opened) and now.st_mtime_ns != self._opened.st_mtime_ns


def open_source(path: Path, *, map_above: float) -> Source:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            if status.st_size > map_above:
                try:
                    return MappedSource(path, file.fileno())
                except OSError:
                    pass  # not every file system can map
        elif not stat.S_ISFIFO(status.st_mode):
            raise CheckpointError("It is a device, not a file.")
        return Source(file.read())
