"""Jittor's .pkl: a pickle, its SHA-1 and a marker."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from jitloom.checkpoint._errors import CheckpointError, damaged
from jitloom.checkpoint._export import ForeignGlobal, Pickler
from jitloom.checkpoint._source import Source
from jitloom.checkpoint._tensor import FileTensor

MARKER = b"HCAJSLHD"
_DIGEST_BYTES = 20
_CHUNK = 1 << 20

_VAR = ForeignGlobal("jittor", "Var")
# Jittor needs NumPy 1, and NumPy 2 still answers to these names.
_RECONSTRUCT = ForeignGlobal("numpy.core.multiarray", "_reconstruct")
_SCALAR = ForeignGlobal("numpy.core.multiarray", "scalar")


def verify(source: Source) -> None:
    """A pickle without the marker has no checksum."""
    if source.read(max(source.size - len(MARKER), 0), len(MARKER)) != MARKER:
        return
    end = max(source.size - len(MARKER) - _DIGEST_BYTES, 0)
    digest = hashlib.sha1(usedforsecurity=False)
    for start in range(0, end, _CHUNK):
        digest.update(source.read(start, min(_CHUNK, end - start)))
    if digest.digest() != source.read(end, _DIGEST_BYTES):
        raise damaged("its SHA-1 checksum does not match its content")


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.digest = hashlib.sha1(usedforsecurity=False)

    def write(self, data: Any) -> None:
        self.digest.update(data)
        self.file.write(data)


class _JittorPickler(Pickler):
    export: Callable[[Any], Any]

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        exported = self.export(obj)
        # A tensor is memoised as the object that it came from, which keeps tied weights tied.
        super().save(obj if isinstance(exported, FileTensor) else exported, save_persistent_id)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(tensor := self.export(obj), FileTensor):
            return _VAR, (np.asarray(tensor.read()),)
        if type(obj) is np.ndarray:
            return _RECONSTRUCT, *obj.__reduce__()[1:]
        if isinstance(obj, np.generic):
            return _SCALAR, obj.__reduce__()[1]
        return NotImplemented


def write(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    hashing = _Hashing(file)
    pickler = _JittorPickler(hashing, protocol=4)
    pickler.export = export
    try:
        pickler.dump(content)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise CheckpointError(f"It cannot be pickled: {error}.") from error
    file.write(hashing.digest.digest() + MARKER)
