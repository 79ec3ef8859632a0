"""The GGUF format of llama.cpp, which its own package parses and dequantises."""

from __future__ import annotations

import math
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._source import FileSource, Record, Source
from jitloom.checkpoint._tensor import FileTensor, checked_shape, numpy_dtype

MAGIC = b"GGUF"
_KEPT = {"Q8_0": np.dtype(np.int8), "Q4_0": np.dtype(np.uint8)}
"""The dtype of their codes. A block is a float16 scale, and the codes of 32 elements."""


def read(source: Source, context: Context) -> dict[str, Any]:
    try:
        import gguf  # noqa: PLC0415 - an extra
    except ImportError as error:
        raise CheckpointError(
            "It is a GGUF file, which needs the package gguf.", hint="Run: pip install gguf"
        ) from error

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # The package takes a read past the end for an empty one, and may then go on for ever.
            source.require(offset, int(count) * np.dtype(dtype).itemsize, "its GGUF content")
            return super()._get(offset, dtype, count, override_order)

    with ExitStack() as stack:
        if isinstance(source, FileSource):
            path = f"/dev/fd/{source.descriptor}"
        else:  # the package only maps files
            file = stack.enter_context(tempfile.NamedTemporaryFile())
            file.write(source.read(0, source.size))
            file.flush()
            path = file.name
        try:
            with np.errstate(all="raise"):
                reader = Reader(path)
        except CheckpointError:
            raise
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise damaged(f"its GGUF header cannot be read ({brief(error)})") from None
    if reader.endianess != gguf.GGUFEndian.LITTLE or sys.byteorder != "little":
        raise CheckpointError("GGUF is read only as little-endian, on a little-endian machine.")
    _check_is_whole(reader)
    return {entry.name: context.make(_tensor(source, entry, gguf)) for entry in reader.tensors}


def _check_is_whole(reader: Any) -> None:
    end = reader.data_offset
    for entry in sorted(reader.tensors, key=lambda each: (each.data_offset, each.n_bytes)):
        if entry.data_offset < end or entry.data_offset % int(reader.alignment):
            raise damaged(f"the tensor {brief(entry.name)} does not start at a place of its own")
        end = entry.data_offset + entry.n_bytes


def _tensor(source: Source, entry: Any, gguf: Any) -> FileTensor:
    kind, shape = entry.tensor_type, checked_shape(entry.shape.tolist()[::-1])
    record = Record(source, entry.data_offset, entry.n_bytes)
    if kind.name == "BF16" or entry.data.dtype != np.uint8:
        dtype = numpy_dtype("bfloat16" if kind.name == "BF16" else entry.data.dtype.name)
        return record.tensor(dtype, shape)
    if not entry.n_bytes:
        return FileTensor.of(np.zeros(shape, np.float32))
    rows = math.prod(shape[:-1])
    name, block_bytes = entry.name, gguf.GGML_QUANT_SIZES[kind][1]
    blocks = record.tensor(np.dtype(np.uint8), (entry.n_bytes // block_bytes, block_bytes))

    def dequantized() -> NDArray[Any]:
        try:
            with np.errstate(all="ignore"):
                values: NDArray[Any] = gguf.dequantize(blocks.read().reshape(rows, -1), kind)
        except NotImplementedError:
            raise CheckpointError(f"{brief(name)} has the unsupported type {kind.name}.") from None
        return values.reshape(shape)

    if kind.name not in _KEPT:
        return FileTensor(np.dtype(np.float32), shape, dequantized)
    part = partial(_part, blocks, rows)
    parts = part(_KEPT[kind.name], 2, block_bytes), part(np.dtype(np.float16), 0, 2)
    return FileTensor(np.dtype(np.float32), shape, dequantized, quantized=parts)


def _part(blocks: FileTensor, rows: int, dtype: np.dtype[Any], start: int, stop: int) -> FileTensor:
    """The matrix of the bytes from `start` to `stop` in each block."""
    shape = rows, blocks.shape[0] // rows * (stop - start) // dtype.itemsize
    return FileTensor(
        dtype, shape, lambda: blocks.read()[:, start:stop].copy().view(dtype).reshape(shape)
    )
