"""The file: a safetensors file of weights, with the program and a checksum as two more tensors."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint import _reader, _writer
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._safetensors import is_safetensors
from jitloom.checkpoint._tensor import FileTensor

VERSION = 1
PROGRAM, CHECKSUM = "jitloom:program", "jitloom:sha256"

Arrays = dict[str, NDArray[Any]]


def _checksum(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}\n{array.dtype.name}\n{list(array.shape)}\n".encode())
        digest.update(FileTensor.of(array).row_major_bytes())
    return digest.digest()


def write(path: str | os.PathLike[str], document: dict[str, Any], arrays: Arrays) -> None:
    text = json.dumps({"version": VERSION, **document}, separators=(",", ":"), allow_nan=False)
    arrays = arrays | {PROGRAM: np.frombuffer(text.encode(), np.uint8)}
    arrays[CHECKSUM] = np.frombuffer(_checksum(arrays), np.uint8)
    content = {name: FileTensor.of(array) for name, array in arrays.items()}
    _writer.write(content, path, format="safetensors")


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    """Raises `CheckpointError` with the cause alone, and the caller names the file."""
    with Path(path).open("rb") as file:
        if not is_safetensors(file.read(9)):
            raise CheckpointError("It is not a file that jit.save has written.")
        file.seek(0)
        try:
            arrays, _ = _reader.read(file, lambda tensor: tensor.read())
        except CheckpointError as error:
            raise CheckpointError(str(error).removeprefix(f"Cannot load {path}. ")) from None
    if not isinstance(arrays, dict) or PROGRAM not in arrays:
        raise CheckpointError("It holds weights, but no program.", hint="Open it with load.")
    if not all(isinstance(each, np.ndarray) for each in arrays.values()):
        raise damaged("it holds something other than tensors")
    try:
        document = json.loads(arrays[PROGRAM].tobytes())
        version = document["version"]
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"its program cannot be read ({brief(error)})") from None
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"It is in version {version} of the format, and this jitloom reads up to {VERSION}.",
            hint="Upgrade jitloom.",
        )
    stored = arrays.pop(CHECKSUM, np.zeros(0))
    if type(version) is not int or version < 1 or stored.tobytes() != _checksum(arrays):
        raise damaged("its checksum does not match")
    return document, arrays
