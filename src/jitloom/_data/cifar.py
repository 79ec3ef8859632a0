"""CIFAR's "python version": pickles in a folder or its archive, read without running any code."""

from __future__ import annotations

import io
import pickle
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    data, labels = record.get("data"), record.get(key)
    if not isinstance(labels, list) or not all(type(label) is int for label in labels):
        raise ValueError(f"{path} is not a CIFAR batch: it has no list of {key}.")
    pixels = data.content() if isinstance(data, _NumpyStub) else None
    if pixels is None or len(pixels) != len(labels) * 3 * SIDE * SIDE:
        raise ValueError(f"{path} is not a CIFAR batch: its data are not {len(labels)} images.")
    return np.frombuffer(pixels, np.uint8).reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels


def as_text(item: Any) -> str:
    """Python 2 wrote the files, so their strings arrive as bytes."""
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
    try:
        record = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {as_text(key): value for key, value in record.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} cannot be read as a CIFAR file: {error}") from None


class _NumpyStub:
    """Stands in for NumPy's constructors, and only notes what they were given."""

    arguments: tuple[Any, ...] = ()
    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def content(self) -> bytes | bytearray | None:
        """The elements, if this stands for a row-major array of bytes."""
        match self.state, self.arguments:
            case ((_, _, dtype, 0, raw), _) | ((), (raw, dtype, _, "C")):
                code = dtype.arguments[:1] if isinstance(dtype, _NumpyStub) else None
                if code in (("u1",), (b"u1",)) and isinstance(raw, bytes | bytearray):
                    return raw
        return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text.encode("latin1")  # Python 3's bytes in protocol 2
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return type(name, (_NumpyStub,), {})  # its own class, since a pickle may alter it
        raise pickle.UnpicklingError(f"it asks to call {module}.{name}, which is refused.")
