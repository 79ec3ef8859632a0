"""Writing a checkpoint, all of it or nothing, in the format that its extension names."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeAlias, cast

from jitloom._engine.atomic_file import replacing
from jitloom.checkpoint import _jittor_format, _safetensors, _torch_format
from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._source import clear_for_writing, is_path, is_url, name_of

Writer: TypeAlias = Callable[[Any, BinaryIO, Callable[[Any], Any]], None]
WRITERS: dict[str, Writer] = {
    "safetensors": _safetensors.write,
    "pth": _torch_format.write,
    "pkl": _jittor_format.write,
}
_EXTENSIONS = {
    "safetensors": (".safetensors", ".safetensor"),
    "pth": (".pth", ".pt", ".bin", ".pth.tar"),
    "pkl": (".pkl", ".pickle"),
}
_OF_OTHER_FORMATS = ".npz", ".npy", ".json", ".onnx", ".h5", ".gguf", ".gz", ".zip"
CHOICES = "Use .safetensors, .pth or .pkl."


def format_named_by(name: str) -> str | None:
    return next((kind for kind, ends in _EXTENSIONS.items() if name.lower().endswith(ends)), None)


def write(
    content: Any,
    file: str | os.PathLike[str] | IO[bytes],
    export: Callable[[Any], Any] = lambda node: node,
    format: str | None = None,
    *,
    writer: Writer | None = None,
) -> None:
    """`export` gives a `FileTensor`, str or tuple for the front end's objects, and others as is.

    `writer` takes the place of the format's own.
    """
    if format is not None and format not in WRITERS:
        raise ValueError(f"save got format={format!r}; use one of {', '.join(WRITERS)}.")
    if not is_path(file) and not hasattr(file, "write"):
        raise TypeError(
            f"save takes the content and then a path or a file, but got a {type(file).__name__}."
        )
    name = name_of(file)
    try:
        if is_url(name):
            raise CheckpointError("Only local files can be written.")
        if format is None and name.lower().endswith(_OF_OTHER_FORMATS):
            raise CheckpointError("Its extension names a format that is not written.", hint=CHOICES)
        # Jittor programs pickle to paths with any extension or none.
        default = "pkl" if is_path(file) else "safetensors"
        writer = writer or WRITERS[format or format_named_by(name) or default]
        with replacing(Path(name)) if is_path(file) else nullcontext(file) as opened:
            sink = _Sink(opened)
            writer(content, cast("BinaryIO", sink), export)
            sink.flush()
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {name or 'to the file'}. {error}") from error.__cause__


class _Sink:
    """Writes all that it is given, or raises.

    It never seeks, so pipes, compressing streams and files that are open to append all serve.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._has_begun = False
        self._failure: BaseException | None = None

    def write(self, data: Any) -> int:
        if self._failure is not None:  # or zipfile would put its directory after a gap
            raise self._failure
        whole = rest = memoryview(data)
        try:
            if not self._has_begun:
                clear_for_writing(self._file)
                self._has_begun = True
            while rest:
                count = self._file.write(data if rest is whole else rest)
                if count is None and not isinstance(self._file, io.RawIOBase):
                    break  # not every writer counts
                if not count:
                    raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
                rest = rest[count:]
        except BaseException as error:
            self._failure = error
            raise
        return len(whole)

    def flush(self) -> None:
        """So that a full disk shows now, rather than when the file is closed."""
        if hasattr(self._file, "flush"):
            self._file.flush()
