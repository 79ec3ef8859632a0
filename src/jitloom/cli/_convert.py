"""Convert a checkpoint to another format, or list its tensors."""

from __future__ import annotations

import argparse
import io
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jitloom.checkpoint._context import MAX_DEPTH, NAMESPACES, Survey
from jitloom.checkpoint._errors import brief
from jitloom.checkpoint._placeholders import ModulePlaceholder, Placeholder, is_module
from jitloom.checkpoint._reader import read
from jitloom.checkpoint._tensor import FileTensor
from jitloom.checkpoint._writer import CHOICES, format_named_by, write
from jitloom.cli._main import UsageError

MAX_ITEMS = 10_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a path, or hf://owner/name/file")
    parser.add_argument("output", metavar="OUT", nargs="?", help="a .safetensors, .pth or .pkl")
    parser.add_argument("--list", action="store_true", help="print names, shapes and dtypes")
    parser.add_argument("--key", help="take only this entry, such as state_dict")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list == (arguments.output is not None):
        raise UsageError("Give either OUT or --list.")
    if arguments.output is not None and format_named_by(arguments.output) is None:
        raise UsageError(f"The extension of {arguments.output} names no format. {CHOICES}")
    try:
        content, warning = read(arguments.input, lambda tensor: tensor)
        if warning:
            print(f"jitloom convert: {warning}", file=sys.stderr)
        if arguments.key is not None:
            content = _entry(content, arguments.key)
        content = _without_placeholders(content)
        if arguments.list:
            _print_tensors(content)
        else:
            write(content, arguments.output)
    except BrokenPipeError:  # the listing went to `head`
        sys.stdout = None
    except OSError as error:
        where = error.filename or arguments.input
        raise UsageError(f"{where}: {error.strerror or error}.") from error


def _entry(content: Any, key: str) -> Any:
    entries = {str(k): x for k, x in content.items()} if isinstance(content, Mapping) else {}
    if key not in entries:
        raise UsageError(f"There is no entry {key!r}, only: {brief(', '.join(entries), 400)}.")
    return entries[key]


def _has_tensors(data: Any) -> bool:
    return any(isinstance(x, FileTensor | np.ndarray) or is_module(x) for x in Survey(data).leaves)


def _without_placeholders(content: Any) -> Any:
    """Each gives way to its state dict, its items, its data if that has tensors, or its name."""
    done: dict[int, Any] = {}

    def replace(node: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"The content holds itself, or nests deeper than {MAX_DEPTH} levels.")
        if id(node) not in done:
            done[id(node)] = node, rebuild(node, depth + 1)
        return done[id(node)][1]

    def rebuild(node: Any, depth: int) -> Any:
        if isinstance(node, ModulePlaceholder):
            return replace(node.state_dict(), depth)
        if isinstance(node, Placeholder):
            data: list[Any] = [*filter(_has_tensors, (node.state, node.args)), repr(node)]
            return replace(node.entries or node.elements or data[0], depth)
        if isinstance(node, (dict, list, *NAMESPACES)):
            items: Any = vars(node) if isinstance(node, NAMESPACES) else node
            for key in range(len(items)) if isinstance(items, list) else items:
                items[key] = replace(items[key], depth)
        return tuple(replace(x, depth) for x in node) if type(node) is tuple else node

    result = replace(content, 0)
    if Survey(result).items > MAX_ITEMS:
        raise UsageError(f"The content has more than {MAX_ITEMS:,} items.")
    return result


def _tensors(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    node = vars(node) if isinstance(node, NAMESPACES) else node
    if isinstance(node, FileTensor | np.ndarray):
        yield brief(".".join(map(str, path)), 1000) or "(top level)", node
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _tensors(child, (*path, key))


def _print_tensors(content: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    tensors = list(_tensors(content))
    rows = [(name, str(list(x.shape)), x.dtype.name) for name, x in tensors]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    for name, shape, dtype in rows:
        print(f"{name:{widths[0]}}  {shape:{widths[1]}}  {dtype}")
    elements = sum(math.prod(x.shape) for _, x in tensors)
    nbytes = sum(x.nbytes for _, x in tensors)
    print(f"{len(tensors):,} tensors, {elements:,} elements, {nbytes:,} bytes", flush=True)
