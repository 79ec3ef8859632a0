"""`export`: make a model an `ExportedModel`, and hand it to the writer that the suffix names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.serialize import reader, writer
from jitloom._interop.exported_model import ExportedModel

WRITERS = {
    ".onnx": "jitloom._interop.onnx.writer:write",
    ".so": "jitloom._interop.native.writer:write",
}
"""Each is called as `write(model, path, **options)`, and writes all or nothing."""


def export(
    model: Any,
    path: str | os.PathLike[str],
    input_spec: Any,
    default: FrontEnd | None,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    **options: Any,
) -> None:
    if (suffix := Path(path).suffix.lower()) not in WRITERS:
        raise ValueError(f"export writes {' and '.join(WRITERS)} files, but got {os.fspath(path)}.")
    write = resolve_name(WRITERS[suffix])
    write(exported(model, input_spec, default, input_names, output_names), Path(path), **options)


def exported(
    model: Any,
    input_spec: Any,
    default: FrontEnd | None,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> ExportedModel:
    """`model` is a function, a module or the path of a saved graph, which needs no front end."""
    if isinstance(model, str | os.PathLike):
        if input_spec is not None:
            raise TypeError("export takes no input_spec for a saved graph, which has its own.")
        name, (program, arrays) = Path(model).stem, reader.read(model)
    else:
        assert default is not None
        document, arrays = writer.serialized(model, input_spec, default, verb="export")
        name, program = (
            getattr(model, "__name__", type(model).__name__),
            reader.parsed(document, arrays),
        )
    return ExportedModel.of(name, program, arrays, input_names, output_names)
