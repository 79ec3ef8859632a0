"""A run of a file's bytes, and the tensors that lie in it."""

from __future__ import annotations

import math
import threading
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._errors import brief, damaged
from jitloom.checkpoint._source import Source
from jitloom.checkpoint._tensor import Tensor, make_native, row_major_strides

_CHUNK = 512 << 10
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
        for first, last, is_wanted in (
            (0, offset, False),
            (offset, end, True),
            (end, self.nbytes, False),
        ):
            for at in range(first, last, _CHUNK):
                length = min(_CHUNK, last - at)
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
    ) -> Tensor:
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

        return Tensor(dtype, shape, read, fill=fill)
