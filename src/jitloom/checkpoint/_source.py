"""Where a checkpoint's bytes come from: a path, a file object or the Hugging Face Hub.

A `Source` is in memory when the file is small, and otherwise read on demand. A `Record` is a range
of its bytes that holds tensors. A zip's records are read in place unless they are compressed.
"""

from __future__ import annotations

import io
import math
import os
import posixpath
import re
import stat
import struct
import threading
import weakref
import zipfile
import zlib
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._context import Budget
from jitloom.checkpoint._errors import CheckpointError, brief, damaged, truncated
from jitloom.checkpoint._tensor import FileTensor, make_native, row_major_strides

_HUB = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>(?>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+)))?/(?P<file>.+)"
)
"""Any other slash in a revision is spelled %2F."""
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://")


@dataclass(frozen=True)
class Local:
    path: Path

    def fetch(self) -> Path:
        return self.path

    def beside(self, name: str) -> Local:
        return Local(self.path.parent / name)


@dataclass(frozen=True)
class OnHub:
    repository: str
    revision: str | None
    file: str
    kind: str | None
    """Of repository, if the address names one."""

    def fetch(self) -> Path:
        try:
            import huggingface_hub  # noqa: PLC0415 - an extra
        except ImportError as error:
            raise CheckpointError(
                "hf:// needs the package huggingface_hub.", hint="Run: pip install huggingface_hub"
            ) from error
        options: dict[str, Any] = {"revision": self.revision and unquote(self.revision)}
        if self.kind:
            options["repo_type"] = self.kind
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, self.file, **options))
        except Exception as error:  # the kinds differ with the library's release and HTTP client
            raise CheckpointError(
                f"{self.file} cannot be fetched from {self.repository}: {error}"
            ) from error

    def beside(self, name: str) -> OnHub:
        return replace(self, file=posixpath.join(posixpath.dirname(self.file), name))


def is_path(file: object) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def name_of(file: object) -> str:
    """Of a path, or of a file object that knows its own; else empty."""
    name = file if is_path(file) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def is_url(name: str) -> bool:
    return _SCHEME.match(name) is not None


def locate(name: str) -> Local | OnHub:
    if match := _HUB.fullmatch(name):
        return OnHub(**match.groupdict())
    if is_url(name):
        raise CheckpointError(
            "Only addresses of the form hf://owner/name/file are fetched.",
            hint="Download the file, and pass its path.",
        )
    return Local(Path(name))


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


_CRC_CHUNK = 512 << 10
"""Small enough to be still in the cache for its checksum."""


class Record:
    def __init__(
        self, source: Source, start: int, nbytes: int, *, name: str = "", crc: int | None = None
    ) -> None:
        self.source, self.start, self.nbytes, self.name = source, start, nbytes, name
        self._crc = crc
        """Until the first read has checked it."""
        self._whole: NDArray[np.uint8] | None = None
        self._lock = threading.RLock()

    def read(self) -> bytes:
        data = self.source.read(self.start, self.nbytes)
        self._check(zlib.crc32(data))
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._crc is not None:
            with self._lock:
                if self._crc is not None:
                    self._read_and_check(offset, out)
                    return
        self.source.read_into(self.start + offset, out)

    def _read_and_check(self, offset: int, out: memoryview) -> None:
        """The bytes around those that are wanted are read only for the checksum."""
        crc, end = 0, offset + len(out)
        for first, last in pairwise((0, offset, end, self.nbytes)):
            is_wanted = (first, last) == (offset, end)
            for at in range(first, last, _CRC_CHUNK):
                length = min(_CRC_CHUNK, last - at)
                chunk = out[at - offset :][:length] if is_wanted else memoryview(bytearray(length))
                self.source.read_into(self.start + at, chunk)
                crc = zlib.crc32(chunk, crc)
        self._check(crc)

    def _check(self, crc: int) -> None:
        if self._crc not in (None, crc):
            file = self.source.name or "the file"
            raise damaged(f"the record {brief(self.name)} of {file} does not match its CRC-32")
        self._crc = None

    def _all_bytes(self) -> NDArray[np.uint8]:
        """Kept, since each column of a matrix would otherwise read all of it again."""
        with self._lock:
            if self._whole is None:
                whole = np.empty(self.nbytes, np.uint8)
                self.read_into(0, whole.data)
                self._whole = whole
            return self._whole

    def tensor(
        self,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
        *,
        swapped: bool = False,
    ) -> FileTensor:
        """`offset` counts bytes, and `strides` elements. The caller has checked that it fits."""
        dense = row_major_strides(shape)
        axes = list(zip(shape, strides or dense, dense, strict=True))
        is_run = all(extent == 1 or stride == wanted for extent, stride, wanted in axes)
        steps = [stride * dtype.itemsize if extent > 1 else 0 for extent, stride, _ in axes]

        def fill(out: NDArray[Any]) -> None:
            if not out.size:
                return
            if is_run:
                self.read_into(offset, out.view(np.uint8).data)
            else:
                out.reshape(shape)[...] = np.ndarray(shape, dtype, self._all_bytes(), offset, steps)
            make_native(out, swapped=swapped)

        def read() -> NDArray[Any]:
            fill(out := np.empty(math.prod(shape), dtype))
            return out.reshape(shape)

        return FileTensor(dtype, shape, read, fill=fill)


ZIP_SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
"""The signature, then the lengths of the name and of the extra field."""
_ENCRYPTED = 1
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, NotImplementedError, OSError, OverflowError, ValueError),
)


class Archive:
    def __init__(self, source: Source, *, trusted: bool) -> None:
        self._source = source
        self._budget = Budget(source.size, trusted=trusted)
        try:
            self._zip = zipfile.ZipFile(source.stream())
        except _ZIP_ERRORS as error:
            raise truncated(f"its zip directory cannot be read ({brief(error)})") from None
        self.entries = {
            entry.filename.replace("\\", "/"): entry
            for entry in self._zip.infolist()
            if not entry.filename.startswith("__MACOSX/") and not entry.filename.endswith("/")
        }
        packed = [x for x in self.entries.values() if x.compress_type == zipfile.ZIP_DEFLATED]
        sizes = (max(entry.file_size, entry.compress_size) for entry in packed)
        self._budget.spend(sum(sizes), "its compressed records")

    def locate(self, name: str, *, weight: int = 1) -> Record:
        """An inflated byte counts `weight` times."""
        entry, what = self.entries[name], f"the record {brief(name)}"
        if entry.flag_bits & _ENCRYPTED:
            raise CheckpointError(f"It is a zip file in which {what} is encrypted.")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            self._budget.spend((weight - 1) * entry.file_size, f"{what}, which is compressed")
            return Record(Source(self._inflate(entry, what)), 0, entry.file_size)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"It is a zip file in which {what} is packed, not by deflate.")
        self._source.require(entry.header_offset, LOCAL_HEADER.size, what)
        header = self._source.read(max(entry.header_offset, 0), LOCAL_HEADER.size)
        signature, *lengths = LOCAL_HEADER.unpack(header)
        if signature != ZIP_SIGNATURE or entry.header_offset < 0:
            raise damaged(f"{what} is not where the zip directory says")
        start = entry.header_offset + LOCAL_HEADER.size + sum(lengths)
        self._source.require(start, entry.file_size, what)
        # PyTorch writes 0 where it has been told to compute no CRC.
        return Record(self._source, start, entry.file_size, name=name, crc=entry.CRC or None)

    def _inflate(self, entry: zipfile.ZipInfo, what: str) -> bytes:
        try:
            with self._zip.open(entry) as record:
                data = record.read(entry.file_size)
        except _ZIP_ERRORS as error:
            raise damaged(f"{what} cannot be inflated ({brief(error)})") from None
        if len(data) != entry.file_size:
            raise truncated(f"{what} inflates to {len(data)} bytes of {entry.file_size}")
        return data
