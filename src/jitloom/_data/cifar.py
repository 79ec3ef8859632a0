"""CIFAR's "python version": pickles in a folder or its archive, read without running any code."""

from __future__ import annotations

import io
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint import CheckpointError
from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import TRUST
from jitloom.checkpoint._pickles import Pickles

SIDE = 32


def read_records(source: Path, names: Sequence[str]) -> list[dict[str, Any]]:
    """The dict in each named file. An archive is read where it lies, never unpacked."""
    if source.is_dir():
        found = {name: (source / name).read_bytes() for name in names if (source / name).is_file()}
    else:
        found = _members(source, names)
    if missing := [name for name in names if name not in found]:
        raise FileNotFoundError(f"{source} has no {', '.join(missing)}.")
    return [_record(found.pop(name), source / name) for name in names]


def images_and_labels(
    record: dict[str, Any], key: str, path: Path
) -> tuple[NDArray[np.uint8], list[int]]:
    """The images are [count, 32, 32, 3]."""
    data, labels = record.get("data", ()), record.get(key)
    if not isinstance(labels, list) or not all(type(label) is int for label in labels):
        raise ValueError(f"{path} is not a CIFAR batch: it has no list of {key}.")
    is_bytes = isinstance(data, np.ndarray) and data.dtype == np.uint8
    if not is_bytes or np.size(data) != len(labels) * 3 * SIDE * SIDE:
        raise ValueError(f"{path} is not a CIFAR batch: its data are not {len(labels)} images.")
    return np.reshape(data, (-1, 3, SIDE, SIDE)).transpose(0, 2, 3, 1), labels


def as_text(item: Any) -> str:
    """A file that was read as Python 2's bytes and saved again has bytes for strings."""
    return item.decode("latin1") if isinstance(item, bytes) else str(item)


def _members(archive: Path, names: Sequence[str]) -> dict[str, bytes]:
    found = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := members.extractfile(member)):
                    found[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise ValueError(f"{archive} is damaged or cut short: {error}") from None
    return found


def _record(content: bytes, path: Path) -> dict[str, Any]:
    pickles = Pickles(Context(lambda tensor: tensor, len(content), trusted=False))
    try:
        record = pickles.finish(pickles.read(io.BytesIO(content)))
        return {as_text(key): value for key, value in record.items()}
    except (CheckpointError, AttributeError) as error:
        cause = str(error).removesuffix(TRUST).strip()
        raise ValueError(f"{path} cannot be read as a CIFAR file: {cause}") from None
