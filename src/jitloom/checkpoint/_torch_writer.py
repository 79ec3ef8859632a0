"""Writing PyTorch's zip format, as `torch.load(weights_only=True)` accepts it."""

from __future__ import annotations

import codecs
import io
import math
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
from jitloom.checkpoint._tensor import DTYPES, Tensor
from jitloom.checkpoint._zip import LOCAL_HEADER

ALIGNMENT = 64
"""Of each record, so that a reader can map it."""
_PADDING = struct.Struct("<2sH")
_ZIP64_FIELD_BYTES = 20
_LONGEST_INTEGER_BITS = 2039

_TYPED = Foreign("torch._utils", "_rebuild_tensor_v2")
_UNTYPED = Foreign("torch._utils", "_rebuild_tensor_v3")


@dataclass(frozen=True)
class _StorageId:
    fields: tuple[Any, ...]


class _TorchPickler(Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        return obj.fields if isinstance(obj, _StorageId) else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is bytes and not obj:  # the usual spelling calls `bytes`, which is refused
            return codecs.encode, ("", "latin1")
        if type(obj) is int and obj.bit_length() > _LONGEST_INTEGER_BITS:
            raise CheckpointError("It holds an integer that is too long for PyTorch's loader.")
        return self._tensor(obj) if isinstance(obj, Tensor) else NotImplemented

    def _tensor(self, tensor: Tensor) -> tuple[Foreign, tuple[Any, ...]]:
        key, shape, name = str(len(self.tensors)), tuple(tensor.shape), tensor.dtype.name
        self.tensors.append(tensor)
        strides = [math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))]
        view: tuple[Any, ...] = 0, shape, tuple(strides), tensor.requires_grad, OrderedDict()
        if storage := DTYPES[name].storage:
            fields = "storage", Foreign("torch", storage), key, "cpu", math.prod(shape)
            return _TYPED, (_StorageId(fields), *view)
        fields = "storage", Foreign("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes
        return _UNTYPED, (_StorageId(fields), *view, Foreign("torch", name))


class _ObjectPickler(_TorchPickler):
    """Pickles any object, as PyTorch does. `export` speaks for those of the front end."""

    def __init__(self, file: BinaryIO, export: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._export = export

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        exported = self._export(obj)
        super().save(exported if isinstance(exported, Foreign) else obj, save_persistent_id)

    def reducer_override(self, obj: Any) -> Any:
        exported = self._export(obj)
        return tuple(exported) if type(exported) is Recipe else super().reducer_override(exported)


def _add(archive: zipfile.ZipFile, name: str, data: bytes | memoryview) -> None:
    entry = zipfile.ZipInfo(f"archive/{name}")
    is_large = len(data) >= 1 << 30
    header = LOCAL_HEADER.size + len(entry.filename) + _PADDING.size + _ZIP64_FIELD_BYTES * is_large
    spare = -(archive.start_dir + header) % ALIGNMENT
    entry.extra = _PADDING.pack(b"FB", spare) + bytes(spare)
    with archive.open(entry, "w", force_zip64=is_large) as record:
        record.write(data)


def write(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    buffer = io.BytesIO()
    _archive(_TorchPickler(buffer), plain(content, export), buffer, file)


def write_objects(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    """`export` may also give a `Foreign` or a `Recipe`."""
    buffer = io.BytesIO()
    _archive(_ObjectPickler(buffer, export), content, buffer, file)


def _archive(pickler: _TorchPickler, content: Any, buffer: io.BytesIO, file: BinaryIO) -> None:
    pickler.dump(content)
    with zipfile.ZipFile(file, "w") as archive:
        _add(archive, "data.pkl", buffer.getvalue())
        _add(archive, "byteorder", sys.byteorder.encode())
        for key, tensor in enumerate(pickler.tensors):
            _add(archive, f"data/{key}", tensor.row_major_bytes())
        _add(archive, "version", b"3\n")
