"""Opening a checkpoint: its format is told by its content, and any other file is diagnosed.

An index of shards is JSON whose `weight_map` gives the file of each tensor.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jitloom.checkpoint import _gguf, _jittor_format, _safetensors, _source, _torch_format
from jitloom.checkpoint._context import PLAIN, Context, Dialect
from jitloom.checkpoint._errors import CheckpointError, brief, damaged, truncated
from jitloom.checkpoint._numpy_format import MAGIC, read_npy
from jitloom.checkpoint._pickles import Pickles
from jitloom.checkpoint._source import LARGEST_IN_MEMORY, Local, OnHub, Record, Source
from jitloom.checkpoint._tensor import FileTensor

_PICKLE_STARTS = b"\x80", b"(", b"}", b"]", b"ccollections\n", b"ccopy_reg\n", b"cnumpy"
_EMPTY_ZIP = b"PK\x05\x06"


def read(
    file: str | os.PathLike[str] | IO[bytes],
    construct: Callable[[FileTensor], Any],
    *,
    trusted: bool = False,
    dialect: Dialect = PLAIN,
) -> tuple[Any, str]:
    """The content, with `construct(tensor)` for each tensor, and a warning or "".

    No tensor is read until it is asked for its elements, and a large file stays open until then.
    """
    reader = _Reader(construct, trusted, dialect, LARGEST_IN_MEMORY)
    name = _source.name_of(file)
    shown = name or "the file object"
    try:
        if _source.is_path(file):
            location = _source.locate(name)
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
    return _source.source_of(file, name, LARGEST_IN_MEMORY)


@dataclass
class _Reader:
    construct: Callable[[FileTensor], Any]
    trusted: bool
    dialect: Dialect
    allowance: int
    """The bytes of files that may still be taken into memory whole."""
    notes: dict[str, None] = field(default_factory=dict)

    def open(self, location: Local | OnHub) -> Source:
        source = _source.open_source(location.fetch(), self.allowance)
        if type(source) is Source:  # the allowance is for all the shards together
            self.allowance = max(self.allowance - source.size, 0)
        return source

    def read(self, source: Source, location: Local | OnHub | None) -> Any:
        head = source.read(0, HEAD_BYTES)
        if _safetensors.is_safetensors(head) or not text_start(head).startswith(b"{"):
            return self._single(source)
        files = weight_map(source.read(0, source.size))
        if location is None:
            raise CheckpointError("It is an index of shards.", hint="Load it by its path.")
        return merge_shards(files, lambda name: self._shard(location.beside(name), name))

    def _shard(self, location: Local | OnHub, name: str) -> Any:
        if isinstance(location, Local) and not location.path.is_file():
            raise CheckpointError(f"Its shard {name} is missing.")
        try:
            return self._single(self.open(location))
        except CheckpointError as error:
            raise type(error)(f"Its shard {name} cannot be read. {error}") from error.__cause__

    def _single(self, source: Source) -> Any:
        context = Context(self.construct, source.size, trusted=self.trusted, dialect=self.dialect)
        if _safetensors.is_safetensors(head := source.read(0, HEAD_BYTES)):
            content = _safetensors.read(source, context)
        elif head.startswith(_gguf.MAGIC):
            content = _gguf.read(source, context)
        else:
            pickles = Pickles(context)
            _torch_format.allow_inline_storages(pickles)
            with closing(pickles):
                content = pickles.finish(_with_pickles(source, pickles))
        self.notes |= dict.fromkeys(context.notes)
        return content


def _with_pickles(source: Source, pickles: Pickles) -> Any:
    head = source.read(0, HEAD_BYTES)
    if head.startswith((_source.ZIP_SIGNATURE, _EMPTY_ZIP)):
        return _from_zip(_source.Archive(source, trusted=pickles.context.trusted), pickles)
    if head.startswith(MAGIC):
        return read_npy(Record(source, 0, source.size), pickles)
    if not head.startswith(_PICKLE_STARTS):
        raise unrecognised(head)
    _jittor_format.verify(source)
    stream = source.stream()
    first = pickles.read(stream)
    if _torch_format.is_legacy_magic(first):
        return _torch_format.read_legacy(source, stream, pickles)
    return first


def _from_zip(archive: _source.Archive, pickles: Pickles) -> Any:
    folder = _torch_format.top_folder(archive)
    if folder is not None:
        return _torch_format.read_zip(archive, folder, pickles)
    if all(name.endswith(".npy") for name in archive.entries):
        return {
            x.removesuffix(".npy"): read_npy(archive.locate(x), pickles) for x in archive.entries
        }
    raise CheckpointError(
        "It is a zip file but not a checkpoint, which would hold a data.pkl or only .npy files. "
        f"It holds {brief(', '.join(archive.entries))}.",
        hint="If one of these is the checkpoint, unpack it first.",
    )


def weight_map(text: bytes) -> dict[str, str]:
    try:
        index = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise truncated(f"it starts like JSON, but is not ({brief(error)})") from None
    files = index.get("weight_map")
    if not isinstance(files, dict):
        raise CheckpointError(
            "It is JSON without a weight_map, so not a checkpoint or an index of shards: "
            f"'{brief(text[:80].decode(errors='replace'))}'."
        )
    for name, file in files.items():
        if not (isinstance(file, str) and file.isprintable() and 0 < len(file) < 256):
            raise damaged(f"its weight_map gives no file name for {brief(name)}")
        if file.startswith("/") or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"The shard {file} lies outside the folder of its index.")
    return {name: str(PurePosixPath(file)) for name, file in files.items()}


def merge_shards(files: dict[str, str], read_shard: Callable[[str], Any]) -> dict[str, Any]:
    """In the order of the index, followed by whatever else the shards hold."""
    shards = {file: read_shard(file) for file in dict.fromkeys(files.values())}
    merged = {}
    for name, file in files.items():
        if not isinstance(shards[file], dict) or name not in shards[file]:
            raise damaged(f"{brief(name)} is missing from the shard {file}")
        merged[name] = shards[file][name]
    for shard in shards.values():
        merged |= {name: tensor for name, tensor in shard.items() if name not in merged}
    return merged


HEAD_BYTES = 1024
_AGAIN = "Download it again, from the link to the file itself."
_UNPACK = "Unpack it first."
_SIGNATURES = {
    b"\x1f\x8b": ("compressed with gzip", _UNPACK),
    b"BZh": ("compressed with bzip2", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"7z\xbc\xaf": ("a 7-Zip archive", _UNPACK),
    b"Rar!": ("a RAR archive", _UNPACK),
    b"\x89HDF": ("an HDF5 file, a format that is not supported", ""),
    b"version https://git-lfs": ("a Git LFS pointer, not the file itself", "Run `git lfs pull`."),
    b"/annex/objects/": ("a git-annex pointer, not the file itself", "Run `git annex get`."),
}


def text_start(head: bytes) -> bytes:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()


def unrecognised(head: bytes) -> CheckpointError:
    """The error for a file that is no checkpoint, which says what it is instead."""
    if not head:
        return CheckpointError("The file is empty.", hint="A download or a save may have failed.")
    text = text_start(head)
    for signature, (what, hint) in _SIGNATURES.items():
        if text.startswith(signature):
            return CheckpointError(f"It is {what}.", hint=hint)
    if text.startswith(b"<"):
        return CheckpointError("It is a web page (HTML or XML), not a checkpoint.", hint=_AGAIN)
    if head[257:262] == b"ustar":
        return CheckpointError(
            "It is a tar archive, or in the tar format of PyTorch's earliest releases.",
            hint="Unpack it, or load it with PyTorch and save it again.",
        )
    if len(head) < 9:
        return truncated(f"it has only {len(head)} bytes")
    if not any(head):
        return truncated("it starts with nothing but zeros")
    start = head[:80].decode(errors="replace")
    if "".join(start.split()).isprintable() and "\ufffd" not in start[:-3]:
        return CheckpointError(f"It is text, not a checkpoint: '{brief(start)}'.", hint=_AGAIN)
    return CheckpointError(
        f"It has an unknown format, which starts with the bytes {head[:8].hex(' ')}.",
        hint="PyTorch, safetensors, GGUF, Jittor and NumPy files can be read.",
    )
