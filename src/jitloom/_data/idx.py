"""The IDX format, in which MNIST and its relatives are published."""

from __future__ import annotations

import gzip
import io
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ELEMENTS = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24


def read_idx(path: Path) -> NDArray[Any]:
    """The array in `path`, which may be gzipped whatever its name. A bad file is a `ValueError`."""
    with path.open("rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} cannot be read as an IDX file: {error}.") from None


def _parse(file: io.BufferedIOBase) -> NDArray[Any]:
    zeros, code, rank = struct.unpack(">HBB", _exactly(file, 4))
    if zeros or code not in _ELEMENTS:
        raise ValueError("it does not start with the format's magic number")
    shape, dtype = struct.unpack(f">{rank}I", _exactly(file, 4 * rank)), np.dtype(_ELEMENTS[code])
    content = _exactly(file, math.prod(shape) * dtype.itemsize)
    if file.read(1):
        raise ValueError(f"it holds more than the {shape} elements that its header gives")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _exactly(file: io.BufferedIOBase, count: int) -> bytearray:
    """Read in chunks, so that a header which lies cannot make us allocate what it claims."""
    content = bytearray()
    while len(content) < count:
        chunk = file.read(min(count - len(content), _CHUNK))
        if not chunk:
            raise ValueError(
                f"it is cut short, with {len(content):,} bytes where {count:,} are due"
            )
        content += chunk
    return content
