"""The safetensors format.

Its library judges whether a file is valid. The elements are then read here, since the library's
NumPy interface copies them and lacks the 8-bit floats. Writing is done here too, so that only one
tensor is in memory at a time and the names keep their order.

Nested content becomes named tensors and a JSON description, which docs/checkpoints.md specifies.
Files depend on the description, so it may only be extended.
"""

from __future__ import annotations

import base64
import json
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from jitloom.checkpoint._context import MAX_DEPTH, Context, too_deep
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._export import plain
from jitloom.checkpoint._source import FileSource, Record, Source
from jitloom.checkpoint._tensor import DTYPES, FileTensor, checked_shape, numpy_dtype
from jitloom.checkpoint._unpickler import Builder

STRUCTURE_KEY = "jitloom.structure"
MAX_HEADER_BYTES = 100_000_000
"""The library's own limit."""
_NAMES = {spelling.safetensors: name for name, spelling in DTYPES.items()}


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def _validate(source: Source) -> None:
    import safetensors  # noqa: PLC0415 - `from jitloom import *` reaches this module

    try:
        if isinstance(source, FileSource):
            with suppress(OSError):  # not every file system can map
                # Its path may lead to a later save by now.
                safetensors.safe_open(f"/dev/fd/{source.descriptor}", "numpy")
                return
        safetensors.deserialize(source.read(0, source.size))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise damaged(f"its safetensors header is invalid ({brief(error)})") from None


def _header(source: Source) -> tuple[dict[str, Any], int]:
    """The entries, and where the data starts."""
    start = 8 + int.from_bytes(source.read(0, 8), "little")
    source.require(0, start, "its header")
    if start - 8 > MAX_HEADER_BYTES:
        raise damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        header = json.loads(source.read(8, start - 8).decode())
        ends = [int(x["data_offsets"][1]) for name, x in header.items() if name != "__metadata__"]
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"its safetensors header cannot be read ({brief(error)})") from None
    source.require(start, max(ends, default=0), "its last tensor")
    _validate(source)
    return header, start


def _tensor(source: Source, start: int, name: str, entry: Any) -> FileTensor:
    if type(entry["dtype"]) is not str or entry["dtype"] not in _NAMES:
        raise CheckpointError(f"{brief(name)} has the unsupported dtype {brief(entry['dtype'])}.")
    dtype, shape = numpy_dtype(_NAMES[entry["dtype"]]), checked_shape(entry["shape"])
    record = Record(source, start + entry["data_offsets"][0], math.prod(shape) * dtype.itemsize)
    return record.tensor(dtype, shape, swapped=sys.byteorder == "big")


def read(source: Source, context: Context) -> Any:
    header, start = _header(source)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {name: context.make(_tensor(source, start, name, x)) for name, x in header.items()}
    if STRUCTURE_KEY in metadata:
        return unflatten(tensors, metadata[STRUCTURE_KEY], context)
    return tensors


def write(content: Any, file: BinaryIO, export: Callable[[Any], Any]) -> None:
    tensors, description = flatten(plain(content, export))
    metadata = {"format": "pt"} | ({STRUCTURE_KEY: description} if description else {})
    header: dict[str, Any] = {"__metadata__": metadata, **dict.fromkeys(tensors)}
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # to align
    end = 0
    for name, tensor in widest_first:
        code = DTYPES[tensor.dtype.name].safetensors
        if code is None:
            raise CheckpointError(
                f"{name} is {tensor.dtype}, which safetensors cannot hold.", hint="Use .pth."
            )
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise CheckpointError(f"The name of a tensor is not valid Unicode ({error}).") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"Its names and plain values need a header of over {MAX_HEADER_BYTES:,} bytes.",
            hint="Keep long lists as arrays, or use .pth.",
        )
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in widest_first:
        file.write(tensor.row_major_bytes())


STRUCTURE_VERSION = 1
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()} | {tuple: "tuple", set: "set"}
_RESERVED = "__metadata__"


def flatten(content: Any) -> tuple[dict[str, FileTensor], str | None]:
    """Takes plain content. A dict of named tensors needs no description."""
    if type(content) in (dict, OrderedDict) and all(
        type(name) is str and name != _RESERVED and isinstance(x, FileTensor)
        for name, x in content.items()
    ):
        return content, None
    tensors: dict[str, FileTensor] = {}

    def encode(node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, FileTensor):
            name = wanted = ".".join(map(str, path)) or "tensor"
            while name in tensors or name == _RESERVED:
                name = f"{wanted}~{len(tensors)}" if name == wanted else f"{name}~"
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            pairs = [[encode(k, (*path, "key")), encode(x, (*path, k))] for k, x in node.items()]
            return {_TAGS[type(node)]: pairs}
        if isinstance(node, list | tuple | set):
            items = [encode(x, (*path, n)) for n, x in enumerate(node)]
            return items if isinstance(node, list) else {_TAGS[type(node)]: items}
        if isinstance(node, bytes):
            return {"bytes": base64.b64encode(node).decode()}
        if isinstance(node, complex):
            return {"complex": [repr(node.real), repr(node.imag)]}
        return {"float": repr(node)} if type(node) is float and not math.isfinite(node) else node

    description = {"version": STRUCTURE_VERSION, "content": encode(content, ())}
    return tensors, json.dumps(description, separators=(",", ":"))


def unflatten(tensors: Mapping[str, Any], description: str, context: Context) -> Any:
    unused, builder = dict(tensors), Builder(context, {})

    def decode(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep()
        if type(node) is list:
            return [decode(x, depth + 1) for x in node]
        if type(node) is not dict:
            return node
        ((tag, body),) = node.items()
        if tag in _MAPPINGS:
            result = _MAPPINGS[tag]()
            builder.set_items(result, decode([x for k, v in body for x in (k, v)], depth))
            return result
        match tag:
            case "tensor":
                return unused.pop(body)
            case "tuple":
                return tuple(decode(list(body), depth))
            case "set":
                builder.add(result := set(), decode(list(body), depth))
                return result
            case "bytes":
                return base64.b64decode(body, validate=True)
            case "complex":
                return complex(*map(float, body))
            case "float":
                return float(body)
        raise ValueError(f"unknown tag {tag}")

    try:
        parsed = json.loads(description)
        if parsed["version"] != STRUCTURE_VERSION:
            raise CheckpointError("A later release of jitloom wrote it.", hint="Upgrade jitloom.")
        content = decode(parsed["content"], 0)
    except CheckpointError:
        raise
    except RecursionError:
        raise too_deep() from None
    except KeyError:
        pass  # a tool has removed or renamed tensors, and kept the metadata
    except (ArithmeticError, TypeError, ValueError) as error:
        raise damaged(f"the description of its content is unusable ({brief(error)})") from None
    else:
        if not unused:
            return content
    context.notes.append("Its tensors no longer match their description, so they come flat.")
    return tensors
