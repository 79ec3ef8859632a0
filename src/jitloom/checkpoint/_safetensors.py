"""The safetensors format.

Its library judges whether a file is valid. The elements are then read here,
since the library's NumPy interface copies them and lacks the 8-bit floats. Writing is done here
too, so that only one tensor is in memory at a time and the names keep their order.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._plain import plain
from jitloom.checkpoint._record import Record
from jitloom.checkpoint._source import FileSource, Source
from jitloom.checkpoint._structure import flatten, unflatten
from jitloom.checkpoint._tensor import DTYPES, Tensor, checked_shape, numpy_dtype

STRUCTURE_KEY = "jitloom.structure"
MAX_HEADER_BYTES = 100_000_000
"""The library's own limit."""
_NAMES = {spelling.safetensors: name for name, spelling in DTYPES.items()}


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def _validate(source: Source) -> None:
    import safetensors  # noqa: PLC0415 - `from jitloom import *` reaches this module

    try:
        if isinstance(source, FileSource):
            with suppress(OSError):  # not every file system can map
                # Its path may lead to a later save by now.
                safetensors.safe_open(f"/dev/fd/{source.descriptor}", "numpy")
                return
        safetensors.deserialize(source.read(0, source.size))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise damaged(f"its safetensors header is invalid ({brief(error)})") from None


def _header(source: Source) -> tuple[dict[str, Any], int]:
    """The entries, and where the data starts."""
    start = 8 + int.from_bytes(source.read(0, 8), "little")
    source.require(0, start, "its header")
    if start - 8 > MAX_HEADER_BYTES:
        raise damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        header = json.loads(source.read(8, start - 8).decode())
        ends = [int(x["data_offsets"][1]) for name, x in header.items() if name != "__metadata__"]
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"its safetensors header cannot be read ({brief(error)})") from None
    source.require(start, max(ends, default=0), "its last tensor")
    _validate(source)
    return header, start


def _tensor(source: Source, start: int, name: str, entry: Any) -> Tensor:
    if type(entry["dtype"]) is not str or entry["dtype"] not in _NAMES:
        raise CheckpointError(f"{brief(name)} has the unsupported dtype {brief(entry['dtype'])}.")
    dtype, shape = numpy_dtype(_NAMES[entry["dtype"]]), checked_shape(entry["shape"])
    record = Record(source, start + entry["data_offsets"][0], math.prod(shape) * dtype.itemsize)
    return record.tensor(dtype, shape, swapped=sys.byteorder == "big")


def read(source: Source, context: Context) -> Any:
    header, start = _header(source)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {name: context.make(_tensor(source, start, name, x)) for name, x in header.items()}
    if STRUCTURE_KEY in metadata:
        return unflatten(tensors, metadata[STRUCTURE_KEY], context)
    return tensors


def write(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    tensors, description = flatten(plain(content, export))
    metadata = {"format": "pt"} | ({STRUCTURE_KEY: description} if description else {})
    header: dict[str, Any] = {"__metadata__": metadata, **dict.fromkeys(tensors)}
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # to align
    end = 0
    for name, tensor in widest_first:
        code = DTYPES[tensor.dtype.name].safetensors
        if code is None:
            raise CheckpointError(
                f"{name} is {tensor.dtype}, which safetensors cannot hold.", hint="Use .pth."
            )
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise CheckpointError(f"The name of a tensor is not valid Unicode ({error}).") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"Its names and plain values need a header of over {MAX_HEADER_BYTES:,} bytes.",
            hint="Keep long lists as arrays, or use .pth.",
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in widest_first:
        file.write(tensor.row_major_bytes())
