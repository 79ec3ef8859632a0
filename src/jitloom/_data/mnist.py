"""The IDX format, and a folder in MNIST's layout: images and labels for "train" and "t10k"."""

from __future__ import annotations

import gzip
import hashlib
import io
import math
import re
import struct
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._data.download import download

_ELEMENTS = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24


def read_idx(path: Path) -> NDArray[Any]:
    """The array in `path`, which may be gzipped whatever its name. A bad file is a `ValueError`."""
    with path.open("rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} cannot be read as an IDX file: {error}.") from None


def _parse(file: io.BufferedIOBase) -> NDArray[Any]:
    zeros, code, rank = struct.unpack(">HBB", _exactly(file, 4))
    if zeros or code not in _ELEMENTS:
        raise ValueError("it does not start with the format's magic number")
    shape, dtype = struct.unpack(f">{rank}I", _exactly(file, 4 * rank)), np.dtype(_ELEMENTS[code])
    content = _exactly(file, math.prod(shape) * dtype.itemsize)
    if file.read(1):
        raise ValueError(f"it holds more than the {shape} elements that its header gives")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _exactly(file: io.BufferedIOBase, count: int) -> bytearray:
    """Read in chunks, so that a header which lies cannot make us allocate what it claims."""
    content = bytearray()
    while len(content) < count:
        chunk = file.read(min(count - len(content), _CHUNK))
        if not chunk:
            raise ValueError(
                f"it is cut short, with {len(content):,} bytes where {count:,} are due"
            )
        content += chunk
    return content


MAX_CLASSES = 65536
RANKS = {"images": 3, "labels": 1}
_NAME = re.compile(
    r"(?P<set>[^.].*[-_]|)(?P<split>train|t10k|test)[-_]"
    r"(?P<kind>images(?=.idx3)|labels(?=.idx1))[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.I,
)
"""Archivers turn the last dash into a dot, and some sets add a prefix or say "test"."""


def published_name(split: str, kind: str) -> str:
    return f"{split}-{kind}-idx{RANKS[kind]}-ubyte.gz"


def _find_files(folder: Path) -> tuple[str, dict[str, list[Path]]]:
    """The prefix of the folder's one set, and its files by their published names."""
    paths = sorted(path for path in folder.glob("*") if path.is_file())
    matches = {path: match for path in paths if (match := _NAME.fullmatch(path.name))}
    prefixes = {match["set"] for match in matches.values()}
    if len(prefixes) > 1:
        raise ValueError(f"{folder} holds several sets: {', '.join(x.name for x in matches)}.")
    files: dict[str, list[Path]] = {}
    for path, match in matches.items():
        split = "train" if match["split"].lower() == "train" else "t10k"
        files.setdefault(published_name(split, match["kind"].lower()), []).append(path)
    return "".join(prefixes), files


def complete_split(folder: Path, split: str, url: str, checksums: Mapping[str, str]) -> None:
    """Download what it lacks. Other sets use MNIST's file names, and must not get its labels."""
    prefix, files = _find_files(folder)
    missing = [name for kind in RANKS if (name := published_name(split, kind)) not in files]
    for name, paths in files.items() if missing else ():
        if not _is_published(paths, url + name, checksums[name]):
            raise FileNotFoundError(
                f"{folder} has no {' and no '.join(missing)}. Nothing is added to it, since "
                f"{paths[0].name} is not the file of {url}, and so belongs to another set."
            )
    for name in missing:
        download(url + name, folder / (prefix + name), checksums[name])


def _is_published(copies: list[Path], url: str, checksum: str) -> bool:
    if any(
        hashlib.md5(x.read_bytes(), usedforsecurity=False).hexdigest() == checksum for x in copies
    ):
        return True
    with tempfile.TemporaryDirectory() as folder:  # the checksum is that of the packed file
        download(url, published := Path(folder, copies[0].name), checksum)
        return np.array_equal(read_idx(published), read_idx(copies[0]))


def read_split(folder: Path, split: str) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Images of [count, height, width] and their labels. Bad files are a `ValueError`."""
    pixels, labels = _read(folder, split, "images"), _read(folder, split, "labels")
    if len(pixels) != len(labels) or pixels.size == 0:
        raise ValueError(
            f"The {split} files in {folder} hold images of {pixels.shape} and {len(labels)} labels."
        )
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
        raise ValueError(f"The {split} labels must be whole numbers from 0 to {MAX_CLASSES - 1}.")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError(f"The {split} images in {folder} hold NaN or infinity.")
    return pixels, labels.astype(np.int32)


def _read(folder: Path, split: str, kind: str) -> NDArray[Any]:
    name, (_, files) = published_name(split, kind), _find_files(folder)
    if name not in files:
        raise FileNotFoundError(f"{folder} has no {name.removesuffix('.gz')}, gzipped or not.")
    array = read_idx(path := files[name][0])
    if array.ndim != RANKS[kind]:
        raise ValueError(f"{path} should have {RANKS[kind]} axes, but has shape {array.shape}.")
    return array
