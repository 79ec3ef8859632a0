"""PyTorch's zip and legacy formats."""

from __future__ import annotations

import io
from typing import Any, BinaryIO

from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._limits import ITEM_BYTES
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._source import Source
from jitloom.checkpoint._tensor import counts
from jitloom.checkpoint._torch_objects import Record, Storage, storage_fields
from jitloom.checkpoint._zip import Archive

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
        byte_order = archive.read(f"{folder}byteorder").decode("latin-1")
    if byte_order not in ("little", "big"):
        raise damaged(f"its byte order is '{brief(byte_order)}'")
    records: dict[str, Record] = {}

    def storage(saved: Any) -> Storage:
        key, dtype, nbytes = storage_fields(saved)
        name = f"{folder}data/{key}"
        if key not in records:
            if name not in archive.entries:
                raise damaged(f"the record {brief(name)} is missing")
            source, start, length = archive.locate(name)
            records[key] = Record(length, source, start, byte_order)
        if nbytes > records[key].nbytes:
            raise damaged(
                f"the record {brief(name)} has only {records[key].nbytes} bytes "
                f"of the {nbytes} that its storage needs"
            )
        return Storage(records[key], dtype, 0, nbytes)

    stream = io.BytesIO(archive.read(f"{folder}data.pkl", weight=ITEM_BYTES))
    return pickles.read(stream, storage)


def is_legacy_magic(first_pickle: Any) -> bool:
    return type(first_pickle) is int and first_pickle == LEGACY_MAGIC


def read_legacy(source: Source, stream: BinaryIO, pickles: Pickles) -> Any:
    """`stream` stands after the magic number."""
    version = pickles.read(stream)
    if type(version) is not int or version != LEGACY_VERSION:
        raise damaged("it has an unknown version of PyTorch's legacy format")
    pickles.read(stream)  # facts about the machine, which do not bear on the data
    wholes: dict[str, Storage] = {}

    def storage(saved: Any) -> Any:
        if type(saved) is tuple and type(saved[0]) is str and saved[0] == "module":
            return saved[1]  # a class, beside its source code
        key, dtype, nbytes = storage_fields(saved)
        whole = wholes.setdefault(key, Storage(Record(nbytes), dtype, 0, nbytes))
        start = 0
        if len(saved) > 5 and saved[5] is not None:
            start, nbytes = (n * dtype.itemsize for n in counts("a storage view", saved[5][1:]))
        if start + nbytes > whole.nbytes:
            raise damaged("a view reaches past the end of its storage")
        return Storage(whole.record, dtype, start, nbytes)

    content = pickles.read(stream, storage)
    keys = pickles.read(stream)
    if type(keys) is not list or not all(type(key) in (str, int) for key in keys):
        raise damaged("it does not list its storages")
    position = stream.tell()
    for key in map(str, keys):
        whole = wholes.pop(key, None)
        if whole is None:
            raise damaged(f"it lists the unknown storage {brief(key)}")
        source.require(position, 8 + whole.nbytes, f"the storage {brief(key)}")
        length = int.from_bytes(source.data[position : position + 8], "little")
        if length * whole.dtype.itemsize != whole.nbytes:
            raise damaged(f"the length of the storage {brief(key)} does not match its tensors")
        whole.record.source, whole.record.start = source, position + 8
        position += 8 + whole.nbytes
    if wholes:
        raise damaged(f"the storage {brief(next(iter(wholes)))} is missing")
    return content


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
