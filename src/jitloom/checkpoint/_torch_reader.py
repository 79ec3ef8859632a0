"""PyTorch's zip and legacy formats."""

from __future__ import annotations

import io
import sys
from typing import Any, BinaryIO

from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._limits import ITEM_BYTES
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._record import Record
from jitloom.checkpoint._source import Source
from jitloom.checkpoint._tensor import counts
from jitloom.checkpoint._torch_objects import CONSTANTS, Storage, storage_fields
from jitloom.checkpoint._unpickler import persistent_ids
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
        byte_order = archive.locate(f"{folder}byteorder").read().decode("latin-1")
    if byte_order not in ("little", "big"):
        raise damaged(f"its byte order is '{brief(byte_order)}'")
    records: dict[str, Record] = {}

    def storage(saved: Any) -> Storage:
        key, dtype, nbytes = storage_fields(saved)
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
        return Storage(records[key], dtype, 0, nbytes, byte_order != sys.byteorder)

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
        key, dtype, nbytes = storage_fields(saved)
        start = 0
        if len(saved) > 5 and saved[5] is not None:
            start, nbytes = (n * dtype.itemsize for n in counts("a storage view", saved[5][1:]))
        if key not in records or start + nbytes > records[key].nbytes:
            raise damaged("a view reaches past the end of its storage")
        return Storage(records[key], dtype, start, nbytes, sys.byteorder == "big")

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
            key, dtype, nbytes = storage_fields(saved)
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
