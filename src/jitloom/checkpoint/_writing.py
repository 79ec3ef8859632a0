"""Writing a checkpoint, all of it or nothing, in the format that its extension names."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from jitloom.checkpoint import _jittor, _safetensors, _torch_writer
from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._locations import is_path, is_url, name_of

WRITERS = {"safetensors": _safetensors.write, "pth": _torch_writer.write, "pkl": _jittor.write}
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
    keeps_objects: bool = False,
) -> None:
    """`export` gives a `Tensor`, a str or a tuple for the front end's objects, and others as is.

    With `keeps_objects`, a "pth" file pickles any object, rather than holding plain data only.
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
        writer = WRITERS[format or format_named_by(name) or default]
        if keeps_objects and writer is _torch_writer.write:
            writer = _torch_writer.write_objects
        if is_path(file):
            with _replacing(Path(name)) as temporary:
                writer(content, temporary, export)
        else:
            writer(content, cast("BinaryIO", file), export)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {name or 'to the file'}. {error}") from error.__cause__


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays whole until the new one is, and lives on for whoever has it mapped."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        with path.open("wb") as special:  # a pipe or a device must not be renamed over
            yield special
        return
    if target.exists() and not os.access(target, os.W_OK):  # a rename would not mind
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    temporary = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
