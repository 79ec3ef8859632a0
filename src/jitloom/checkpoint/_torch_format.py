"""PyTorch's file formats: reading the zip and the legacy one, and writing the zip."""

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

from jitloom.checkpoint._context import ITEM_BYTES
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._export import ForeignGlobal, Pickler, Reduce, plain
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._source import LOCAL_HEADER, Archive, Record, Source
from jitloom.checkpoint._tensor import DTYPES, FileTensor, View, counts, row_major_strides
from jitloom.checkpoint._torch_objects import CONSTANTS, Storage, storage_fields
from jitloom.checkpoint._unpickler import persistent_ids

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_VERSION = 1001


def top_folder(archive: Archive) -> str | None:
    """Where data.pkl is, with the slash; None if the zip is not PyTorch's."""
    found = [name for name in archive.entries if name.rpartition("/")[2] == "data.pkl"]
    folders = sorted((name.removesuffix("data.pkl") for name in found), key=len)
    if not all(folder.startswith(folders[0]) for folder in folders):
        raise CheckpointError("It is a zip file of several checkpoints.", hint="Unpack it first.")
    return folders[0] if folders else None


def read_zip(archive: Archive, folder: str, pickles: Pickles) -> Any:
    if f"{folder}constants.pkl" in archive.entries:
        raise CheckpointError(
            "It is a TorchScript archive, which is a program.",
            hint="Save torch.jit.load(path).state_dict() with PyTorch, and load that.",
        )
    byte_order = "little"
    if f"{folder}byteorder" in archive.entries:
        byte_order = archive.locate(f"{folder}byteorder").read().decode("latin-1")
    if byte_order not in ("little", "big"):
        raise damaged(f"its byte order is '{brief(byte_order)}'")
    records: dict[str, Record] = {}

    def storage(saved: Any) -> Storage:
        key, dtype, nbytes, location = storage_fields(saved)
        name = f"{folder}data/{key}"
        if key not in records:
            if name not in archive.entries:
                raise damaged(f"the record {brief(name)} is missing")
            records[key] = archive.locate(name)
        if nbytes > records[key].nbytes:
            raise damaged(
                f"the record {brief(name)} has only {records[key].nbytes} bytes "
                f"of the {nbytes} that its storage needs"
            )
        return Storage(records[key], dtype, 0, nbytes, byte_order != sys.byteorder, location)

    stream = io.BytesIO(archive.locate(f"{folder}data.pkl", weight=ITEM_BYTES).read())
    return pickles.read(stream, storage)


def is_legacy_magic(first_pickle: Any) -> bool:
    return type(first_pickle) is int and first_pickle == LEGACY_MAGIC


def read_legacy(source: Source, stream: BinaryIO, pickles: Pickles) -> Any:
    """`stream` stands after the magic number."""
    version = pickles.read(stream)
    if type(version) is not int or version != LEGACY_VERSION:
        raise damaged("it has an unknown version of PyTorch's legacy format")
    pickles.read(stream)  # facts about the machine, which do not bear on the data
    start = stream.tell()
    records = _legacy_records(source, stream, pickles)
    stream.seek(start)

    def storage(saved: Any) -> Any:
        if _is_class(saved):
            return saved[1]
        key, dtype, nbytes, location = storage_fields(saved)
        start = 0
        if len(saved) > 5 and saved[5] is not None:
            start, nbytes = (n * dtype.itemsize for n in counts("a storage view", saved[5][1:]))
        if key not in records or start + nbytes > records[key].nbytes:
            raise damaged("a view reaches past the end of its storage")
        return Storage(records[key], dtype, start, nbytes, sys.byteorder == "big", location)

    return pickles.read(stream, storage)


def _is_class(saved: Any) -> bool:
    """The legacy format keeps a module's class beside its source code."""
    return (
        type(saved) is tuple and len(saved) > 1 and type(saved[0]) is str and saved[0] == "module"
    )


def _legacy_records(source: Source, stream: BinaryIO, pickles: Pickles) -> dict[str, Record]:
    """They follow the pickle, which alone tells their sizes."""
    sizes: dict[str, tuple[int, int]] = {}
    for saved in persistent_ids(stream, pickles.context, CONSTANTS):
        if not _is_class(saved):
            key, dtype, nbytes, _ = storage_fields(saved)
            sizes.setdefault(key, (dtype.itemsize, nbytes))
    keys = pickles.read(stream)
    if type(keys) is not list or not all(type(key) in (str, int) for key in keys):
        raise damaged("it does not list its storages")
    records, position = {}, stream.tell()
    for key in map(str, keys):
        if key not in sizes:
            raise damaged(f"it lists the unknown storage {brief(key)}")
        itemsize, nbytes = sizes.pop(key)
        source.require(position, 8 + nbytes, f"the storage {brief(key)}")
        if int.from_bytes(source.read(position, 8), "little") * itemsize != nbytes:
            raise damaged(f"the length of the storage {brief(key)} does not match its tensors")
        records[key] = Record(source, position + 8, nbytes)
        position += 8 + nbytes
    if sizes:
        raise damaged(f"the storage {brief(next(iter(sizes)))} is missing")
    return records


def allow_inline_storages(pickles: Pickles) -> None:
    """`pickle.dump` of a tensor holds its storage as a whole legacy file, in bytes."""
    is_inside = False

    def load_from_bytes(data: Any) -> Any:
        nonlocal is_inside
        if is_inside or type(data) is not bytes:
            raise damaged("a storage in its pickle is not a file of its own")
        is_inside = True
        source = Source(data)
        stream = source.stream()
        if not is_legacy_magic(pickles.read(stream)):
            raise damaged("a storage in its pickle has an unknown format")
        storage = read_legacy(source, stream, pickles)
        is_inside = False
        return storage

    pickles.allow("torch.storage._load_from_bytes", load_from_bytes)


ALIGNMENT = 64
"""Of each record, so that a reader can map it."""
_CHUNK = 1 << 20
_PADDING = struct.Struct("<2sH")
_ZIP64_FIELD_BYTES = 20
_LONGEST_INTEGER_BITS = 2039

_TYPED = ForeignGlobal("torch._utils", "_rebuild_tensor_v2")
_UNTYPED = ForeignGlobal("torch._utils", "_rebuild_tensor_v3")
_SUBCLASSED = ForeignGlobal("torch._tensor", "_rebuild_from_type_v2")


@dataclass(frozen=True)
class Subclassed:
    """A tensor that has a class or attributes of its own."""

    data: FileTensor | Reduce
    kind: type
    state: Any


@dataclass(frozen=True)
class _StorageId:
    fields: tuple[Any, ...]


class _TorchPickler(Pickler):
    def __init__(self, protocol: int = 2) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol=protocol)
        self.storages: dict[FileTensor, _StorageId] = {}

    def persistent_id(self, obj: Any) -> Any:
        return obj.fields if isinstance(obj, _StorageId) else None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is bytes and not obj:  # the usual spelling calls `bytes`, which is refused
            return codecs.encode, ("", "latin1")
        if type(obj) is int and obj.bit_length() > _LONGEST_INTEGER_BITS:
            raise CheckpointError("It holds an integer that is too long for PyTorch's loader.")
        return self._tensor(obj) if isinstance(obj, FileTensor) else NotImplemented

    def _tensor(self, tensor: FileTensor) -> tuple[ForeignGlobal, tuple[Any, ...]]:
        shape, name = tuple(tensor.shape), tensor.dtype.name
        storage, offset, strides = tensor.view or View(tensor, 0, row_major_strides(shape))
        kind = DTYPES[storage.dtype.name].storage
        if storage not in self.storages:
            declared = ("torch", kind) if kind else ("torch.storage", "UntypedStorage")
            length = math.prod(storage.shape) if kind else storage.nbytes
            key = str(len(self.storages))
            fields = "storage", ForeignGlobal(*declared), key, "cpu", length
            self.storages[storage] = _StorageId(fields)
        hooks: Any = OrderedDict()
        view = self.storages[storage], offset, shape, strides, tensor.requires_grad, hooks
        if kind and storage.dtype == tensor.dtype:
            return _TYPED, view
        return _UNTYPED, (*view, ForeignGlobal("torch", name))


class _ObjectPickler(_TorchPickler):
    """Pickles any object, as PyTorch does. `export` speaks for those of the front end."""

    def __init__(self, export: Callable[[Any], Any], protocol: int) -> None:
        super().__init__(protocol)
        self._export = export

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        exported = self._export(obj)
        super().save(exported if isinstance(exported, ForeignGlobal) else obj, save_persistent_id)

    def reducer_override(self, obj: Any) -> Any:
        exported = self._export(obj)
        if type(exported) is Subclassed:
            data = exported.data
            build, arguments = self._tensor(data) if isinstance(data, FileTensor) else data
            return _SUBCLASSED, (build, exported.kind, arguments, exported.state)
        return tuple(exported) if type(exported) is Reduce else super().reducer_override(exported)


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
    _archive(_TorchPickler(), plain(content, export), file)


def write_objects(
    content: Any, file: BinaryIO, export: Callable[[Any], Any], *, base: type[Any], protocol: int
) -> None:
    """`export` may also give a `ForeignGlobal`, `Reduce` or `Subclassed`. `base` is a pickler."""
    kind = _ObjectPickler if base is pickle.Pickler else type("Pickler", (_ObjectPickler, base), {})
    _archive(kind(export, protocol), content, file)


def _archive(pickler: _TorchPickler, content: Any, file: BinaryIO) -> None:
    pickler.dump(content)
    with zipfile.ZipFile(file, "w") as archive:
        _add(archive, "data.pkl", pickler.buffer.getvalue())
        _add(archive, "byteorder", sys.byteorder.encode())
        for key, storage in enumerate(pickler.storages):
            _add(archive, f"data/{key}", storage.row_major_bytes())
        _add(archive, "version", b"3\n")
