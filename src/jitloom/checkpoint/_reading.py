"""Opening a checkpoint of any format, which is told by its content."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from jitloom.checkpoint import _jittor, _numpy_reader, _safetensors, _shards, _torch_reader, _zip
from jitloom.checkpoint._context import PLAIN, Context, Dialect
from jitloom.checkpoint._diagnosis import (
    HEAD_BYTES,
    refuse_known_strangers,
    text_start,
    unrecognised,
)
from jitloom.checkpoint._errors import CheckpointError, brief
from jitloom.checkpoint._locations import Local, OnHub, is_path, locate, name_of
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._record import Record
from jitloom.checkpoint._source import LARGEST_IN_MEMORY, Source, open_source, source_of
from jitloom.checkpoint._tensor import Tensor

_PICKLE_STARTS = b"\x80", b"(", b"}", b"]", b"ccollections\n", b"ccopy_reg\n", b"cnumpy"
_EMPTY_ZIP = b"PK\x05\x06"


def read(
    file: str | os.PathLike[str] | IO[bytes],
    construct: Callable[[Tensor], Any],
    *,
    trusted: bool = False,
    dialect: Dialect = PLAIN,
) -> tuple[Any, str]:
    """The content, with `construct(tensor)` for each tensor, and a warning or "".

    No tensor is read until it is asked for its elements, and a large file stays open until then.
    """
    reader = _Reader(construct, trusted, dialect, LARGEST_IN_MEMORY)
    name = name_of(file)
    shown = name or "the file object"
    try:
        if is_path(file):
            location = locate(name)
            content = reader.read(reader.open(location), location)
        else:
            content = reader.read(_open_object(file, name), Local(Path(name)) if name else None)
    except CheckpointError as error:
        raise type(error)(f"Cannot load {shown}. {error}") from error.__cause__
    return content, " ".join([f"Loaded {shown}.", *reader.notes]) if reader.notes else ""


def _open_object(file: Any, name: str) -> Source:
    if not hasattr(file, "read"):
        raise TypeError(f"load takes a path or a file object, but got a {type(file).__name__}.")
    if not isinstance(file.read(0), bytes):
        raise TypeError("load needs a file that is open in binary mode, 'rb'.")
    return source_of(file, name, LARGEST_IN_MEMORY)


@dataclass
class _Reader:
    construct: Callable[[Tensor], Any]
    trusted: bool
    dialect: Dialect
    allowance: int
    """The bytes of files that may still be taken into memory whole."""
    notes: dict[str, None] = field(default_factory=dict)

    def open(self, location: Local | OnHub) -> Source:
        source = open_source(location.fetch(), self.allowance)
        if type(source) is Source:  # the allowance is for all the shards together
            self.allowance = max(self.allowance - source.size, 0)
        return source

    def read(self, source: Source, location: Local | OnHub | None) -> Any:
        head = source.read(0, HEAD_BYTES)
        if _safetensors.is_safetensors(head) or not text_start(head).startswith(b"{"):
            return self._single(source)
        files = _shards.weight_map(source.read(0, source.size))
        if location is None:
            raise CheckpointError("It is an index of shards.", hint="Load it by its path.")
        return _shards.merge(files, lambda name: self._shard(location.beside(name), name))

    def _shard(self, location: Local | OnHub, name: str) -> Any:
        if isinstance(location, Local) and not location.path.is_file():
            raise CheckpointError(f"Its shard {name} is missing.")
        try:
            return self._single(self.open(location))
        except CheckpointError as error:
            raise type(error)(f"Its shard {name} cannot be read. {error}") from error.__cause__

    def _single(self, source: Source) -> Any:
        context = Context(self.construct, source.size, trusted=self.trusted, dialect=self.dialect)
        if _safetensors.is_safetensors(source.read(0, HEAD_BYTES)):
            content = _safetensors.read(source, context)
        else:
            pickles = Pickles(context)
            _torch_reader.allow_inline_storages(pickles)
            with closing(pickles):
                content = pickles.finish(_with_pickles(source, pickles))
        self.notes |= dict.fromkeys(context.notes)
        return content


def _with_pickles(source: Source, pickles: Pickles) -> Any:
    head = source.read(0, HEAD_BYTES)
    if head.startswith((_zip.SIGNATURE, _EMPTY_ZIP)):
        return _from_zip(_zip.Archive(source, trusted=pickles.context.trusted), pickles)
    if head.startswith(_numpy_reader.MAGIC):
        return _numpy_reader.read_npy(Record(source, 0, source.size), pickles)
    if not head.startswith(_PICKLE_STARTS):
        refuse_known_strangers(head)
        raise unrecognised(head)
    _jittor.verify(source)
    stream = source.stream()
    first = pickles.read(stream)
    if _torch_reader.is_legacy_magic(first):
        return _torch_reader.read_legacy(source, stream, pickles)
    return first


def _from_zip(archive: _zip.Archive, pickles: Pickles) -> Any:
    folder = _torch_reader.top_folder(archive)
    if folder is not None:
        return _torch_reader.read_zip(archive, folder, pickles)
    if _numpy_reader.is_npz(archive):
        return _numpy_reader.read_npz(archive, pickles)
    raise CheckpointError(
        "It is a zip file but not a checkpoint, which would hold a data.pkl or only .npy files. "
        f"It holds {brief(', '.join(archive.entries))}.",
        hint="If one of these is the checkpoint, unpack it first.",
    )
