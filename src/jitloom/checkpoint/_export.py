"""What the writers share: content as plain data, and a pickler that names other libraries' globals.

Plain data is what safetensors and PyTorch's `weights_only` loader can both hold.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jitloom.checkpoint._context import MAX_DEPTH, NAMESPACES, SCALARS
from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._placeholders import Placeholder
from jitloom.checkpoint._tensor import DTYPES, FileTensor

_BASES: tuple[tuple[type, Any], ...] = (
    *((str, str.__str__), (int, int.__int__), (float, float.__float__)),
    *((complex, complex), (bytes, bytes), (bytearray, bytes), (PurePath, str)),
)


def describe(path: tuple[Any, ...]) -> str:
    return "content" + "".join(f"[{key!r}]" for key in path)


def plain(content: Any, export: Callable[[Any], Any]) -> Any:
    """Only tensors, scalars, complex numbers, dicts, lists, tuples and sets."""
    tensors: dict[int, tuple[Any, FileTensor]] = {}

    def convert(given: Any, path: tuple[Any, ...]) -> Any:
        if type(given) in SCALARS:
            return given
        if id(given) in tensors:
            return tensors[id(given)][1]
        node = export(given)
        if isinstance(node, np.ndarray) and not np.ma.is_masked(node):
            node = FileTensor.of(np.asarray(node)) if node.dtype.name in DTYPES else node
        if isinstance(node, FileTensor):
            tensors[id(given)] = given, node
            return node
        if len(path) >= MAX_DEPTH:
            raise CheckpointError(f"It holds itself, or nests deeper than {MAX_DEPTH} levels.")
        node = vars(node) if isinstance(node, NAMESPACES) else node
        if isinstance(node, Mapping):
            items = {convert(k, (*path, k)): convert(x, (*path, k)) for k, x in node.items()}
            kind: Any = type(node)
            result = kind(items) if kind in (OrderedDict, Counter) else items
            if kind is OrderedDict:  # a state dict's `_metadata`
                vars(result).update(convert(vars(node), path) if vars(node) else {})
            return result
        if isinstance(node, list | tuple | set | frozenset | deque | range):
            elements = [convert(x, (*path, n)) for n, x in enumerate(node)]
            if isinstance(node, set | frozenset):
                return set(elements)
            return tuple(elements) if isinstance(node, tuple) else elements
        return _scalar(node, path)

    try:
        return convert(content, ())
    except TypeError as error:
        raise CheckpointError(f"It has a key that only a .pkl can hold ({error}).") from error


def _scalar(node: Any, path: tuple[Any, ...]) -> Any:
    if isinstance(node, np.generic) and node.dtype.name in DTYPES:
        return node.item()
    for kind, convert in _BASES:
        if isinstance(node, kind):
            return convert(node)
    if isinstance(node, Placeholder):
        raise unwritable(node, describe(path))
    what = f"array of {node.dtype}" if isinstance(node, np.ndarray) else type(node).__name__
    raise CheckpointError(
        f"{describe(path)} is of type {what}, which this format cannot hold.",
        hint="Save its state_dict()."
        if hasattr(node, "state_dict")
        else "Turn it into plain data, or save to a .pkl file.",
    )


class ForeignGlobal:
    """A global of another library, which the standard pickler would insist on importing."""

    def __init__(self, module: str, name: str) -> None:
        self.opcode = pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("Only the reader of the pickle can call this.")


class Reduce(NamedTuple):
    """An object that the reader of the pickle is to make."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Pickler(pickle._Pickler):
    """The pickler that is written in Python, since only it lets a subclass write an opcode."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, ForeignGlobal):
            self.write(obj.opcode)  # type: ignore[attr-defined,unused-ignore]
        elif isinstance(obj, Placeholder):
            raise unwritable(obj, "It")
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc,unused-ignore]


def unwritable(placeholder: Placeholder, subject: str) -> CheckpointError:
    return CheckpointError(
        f"{subject} holds {placeholder!r}, which is not the object itself.",
        hint="Leave it out, or load its file with weights_only=False.",
    )
