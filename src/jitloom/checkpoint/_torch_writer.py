"""Writing PyTorch's zip format, as `torch.load(weights_only=True)` accepts it."""

from __future__ import annotations

import codecs
import io
import math
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._pickler import Foreign, Pickler, Recipe
from jitloom.checkpoint._plain import plain
from jitloom.checkpoint._tensor import DTYPES, Tensor, View, row_major_strides
from jitloom.checkpoint._zip import LOCAL_HEADER

ALIGNMENT = 64
"""Of each record, so that a reader can map it."""
_CHUNK = 1 << 20
_PADDING = struct.Struct("<2sH")
_ZIP64_FIELD_BYTES = 20
_LONGEST_INTEGER_BITS = 2039

_TYPED = Foreign("torch._utils", "_rebuild_tensor_v2")
_UNTYPED = Foreign("torch._utils", "_rebuild_tensor_v3")
_SUBCLASSED = Foreign("torch._tensor", "_rebuild_from_type_v2")


@dataclass(frozen=True)
class Subclassed:
    """A tensor that has a class or attributes of its own."""

    data: Tensor | Recipe
    kind: type
    state: Any


@dataclass(frozen=True)
class _StorageId:
    fields: tuple[Any, ...]


class _TorchPickler(Pickler):
    def __init__(self, file: BinaryIO, protocol: int = 2) -> None:
        super().__init__(file, protocol=protocol)
        self.storages: dict[Tensor, _StorageId] = {}

    def persistent_id(self, obj: Any) -> Any:
        return obj.fields if isinstance(obj, _StorageId) else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is bytes and not obj:  # the usual spelling calls `bytes`, which is refused
            return codecs.encode, ("", "latin1")
        if type(obj) is int and obj.bit_length() > _LONGEST_INTEGER_BITS:
            raise CheckpointError("It holds an integer that is too long for PyTorch's loader.")
        return self._tensor(obj) if isinstance(obj, Tensor) else NotImplemented

    def _tensor(self, tensor: Tensor) -> tuple[Foreign, tuple[Any, ...]]:
        shape, name = tuple(tensor.shape), tensor.dtype.name
        storage, offset, strides = tensor.view or View(tensor, 0, row_major_strides(shape))
        kind = DTYPES[name].storage
        if storage not in self.storages:
            declared = (
                Foreign("torch", kind) if kind else Foreign("torch.storage", "UntypedStorage")
            )
            length = math.prod(storage.shape) if kind else storage.nbytes
            key = str(len(self.storages))
            self.storages[storage] = _StorageId(("storage", declared, key, "cpu", length))
        view: tuple[Any, ...] = (
            self.storages[storage],
            offset,
            shape,
            strides,
            tensor.requires_grad,
            OrderedDict(),
        )
        return (_TYPED, view) if kind else (_UNTYPED, (*view, Foreign("torch", name)))


class _ObjectPickler(_TorchPickler):
    """Pickles any object, as PyTorch does. `export` speaks for those of the front end."""

    def __init__(self, file: BinaryIO, export: Callable[[Any], Any], protocol: int) -> None:
        super().__init__(file, protocol)
        self._export = export

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        exported = self._export(obj)
        super().save(exported if isinstance(exported, Foreign) else obj, save_persistent_id)

    def reducer_override(self, obj: Any) -> Any:
        exported = self._export(obj)
        if type(exported) is Subclassed:
            data = exported.data
            build, arguments = self._tensor(data) if isinstance(data, Tensor) else data
            return _SUBCLASSED, (build, exported.kind, arguments, exported.state)
        return tuple(exported) if type(exported) is Recipe else super().reducer_override(exported)


def _add(archive: zipfile.ZipFile, name: str, data: bytes | memoryview) -> None:
    entry = zipfile.ZipInfo(f"archive/{name}")
    is_large = len(data) >= 1 << 30
    header = LOCAL_HEADER.size + len(entry.filename) + _PADDING.size + _ZIP64_FIELD_BYTES * is_large
    spare = -(archive.start_dir + header) % ALIGNMENT
    entry.extra = _PADDING.pack(b"FB", spare) + bytes(spare)
    with archive.open(entry, "w", force_zip64=is_large) as record:
        for start in range(0, len(data), _CHUNK):
            # A copy, so that the CRC fits even if another process is writing to shared elements.
            record.write(bytes(data[start : start + _CHUNK]))


def write(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    buffer = io.BytesIO()
    _archive(_TorchPickler(buffer), plain(content, export), buffer, file)


def write_objects(
    content: Any, file: BinaryIO, export: Callable[[Any], Any], *, base: type[Any], protocol: int
) -> None:
    """`export` may also give a `Foreign`, `Recipe` or `Subclassed`. `base` is a pickler class."""
    buffer = io.BytesIO()
    kind = _ObjectPickler if base is pickle.Pickler else type("Pickler", (_ObjectPickler, base), {})
    _archive(kind(buffer, export, protocol), content, buffer, file)


def _archive(pickler: _TorchPickler, content: Any, buffer: io.BytesIO, file: BinaryIO) -> None:
    pickler.dump(content)
    with zipfile.ZipFile(file, "w") as archive:
        _add(archive, "data.pkl", buffer.getvalue())
        _add(archive, "byteorder", sys.byteorder.encode())
        for key, storage in enumerate(pickler.storages):
            _add(archive, f"data/{key}", storage.row_major_bytes())
        _add(archive, "version", b"3\n")
