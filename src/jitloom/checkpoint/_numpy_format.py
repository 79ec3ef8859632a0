"""NumPy's .npy and .npz."""

from __future__ import annotations

import io
import math
import tokenize
import warnings
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jitloom.checkpoint._context import ITEM_BYTES
from jitloom.checkpoint._errors import CheckpointError, brief, truncated
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._safe_globals import from_bytes
from jitloom.checkpoint._source import Record
from jitloom.checkpoint._tensor import DTYPES, checked_shape, native, numpy_dtype, row_major_strides

MAGIC = npy.MAGIC_PREFIX
_LONGEST_HEADER = 10_100
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_HEADER_ERRORS = (
    *(ArithmeticError, LookupError, MemoryError, RecursionError, SyntaxError),
    *(TypeError, ValueError, tokenize.TokenError),
)


def _header(stream: io.BytesIO) -> tuple[Any, bool, np.dtype[Any]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            version = npy.read_magic(stream)
            if version in _HEADER_READERS:
                return _HEADER_READERS[version](stream)
    except _HEADER_ERRORS as error:
        raise truncated(f"the header of an array cannot be read ({brief(error)})") from None
    raise CheckpointError(f"Version {version[0]}.{version[1]} of .npy is not supported.")


def read_npy(record: Record, pickles: Pickles) -> Any:
    """A tensor, or an array where the elements are not numbers."""
    stream = io.BytesIO(record.source.read(record.start, min(record.nbytes, _LONGEST_HEADER)))
    shape, is_fortran, dtype = _header(stream)
    shape, order = checked_shape(shape), "F" if is_fortran else "C"
    start, length = stream.tell(), record.nbytes - stream.tell()
    if dtype.hasobject:
        pickles.context.budget.spend(ITEM_BYTES * length, "an array of objects")
        return pickles.read(io.BytesIO(record.read()[start:]))
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > length:
        raise truncated(f"an array of shape {list(shape)} has {length} of its {nbytes} bytes")
    if dtype.name not in DTYPES:
        pickles.context.budget.spend(nbytes, f"an array of shape {list(shape)}")
        return native(from_bytes(record.read()[start : start + nbytes], dtype, shape, order)).copy()
    strides = row_major_strides(shape[::-1])[::-1] if is_fortran else None
    return pickles.context.make(
        record.tensor(numpy_dtype(dtype.name), shape, start, strides, swapped=not dtype.isnative)
    )
