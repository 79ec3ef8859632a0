"""Fingerprints: one native call shows that none of many objects has changed.

A fingerprint has the class and the referents of each object, as the cycle collector sees them. It
holds only classes and constants, so it keeps no module or tensor alive. Another object may come to
lie at a recorded address; it passes only if it has the same class and the same referents.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import sysconfig
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from jitloom._capture.tracer.values import is_constant
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.errors import CompileError

_API = "Py_IncRef Py_DecRef PyDict_Next PyList_New PyList_SetItem"
_TP_TRAVERSE = 71
_PARTS = str, tuple
"""Of a dict, what a guard may read without inspecting it: its keys, and a tensor's strides."""
_HAS_VERSIONS = sys.version_info < (3, 13)
"""Whether every change gives a dict a new version (PEP 509), which spares reading its items."""
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


class Fingerprint:
    """Of `objects`, of which each is `root` or a referent of an earlier one, as `results` are.

    A result may also be a frozenset of addresses, which follows from the objects.
    """

    def __init__(self, root: object, objects: Sequence[Any], results: Sequence[Any]) -> None:
        entries, referents = array("q"), array("q")
        reached, seen, pinned = {id(root)}, set(), list[object]()
        self.is_valid = _native() is not None
        for each in objects:
            if id(each) in seen:
                continue
            seen.add(id(each))
            self.is_valid &= id(each) in reached
            if _is_plain_data(each):
                pinned.append(each)
                reached.update(map(id, each) if isinstance(each, tuple) else ())
                continue
            kind = type(each)
            pinned.append(kind)
            for traverse, found in _parts(each):
                addresses = [*map(id, found)]
                entries.extend((id(each), id(kind), len(found), -1, traverse))
                referents.extend(addresses)
                reached.update(addresses)
                self.is_valid &= traverse >= 0
            if issubclass(kind, dict):
                parts = chain(dict.keys(each), dict.values(each))
                pinned += [x for x in parts if isinstance(x, _PARTS) and _is_plain_data(x)]
        wanted = array("q", map(id, results))
        pinned += (derived := [each for each in results if type(each) is frozenset])
        self.is_valid &= reached.union(map(id, derived)).issuperset(wanted)
        api = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _API.split()]
        tables = [table.buffer_info()[0] for table in (entries, referents, wanted)]
        counts = len(entries) // 5, len(wanted)
        words: list[Any] = [*api, _HAS_VERSIONS, id(None), *counts, *tables]
        self._words = (ctypes.c_int64 * len(words))(*words)
        self._root, self._held = id(root), (entries, referents, wanted, pinned)

    def results(self, root: object) -> list[Any] | None:
        """None if anything has changed."""
        is_same_root = self.is_valid and id(root) == self._root
        return _native()(self._words) if is_same_root else None  # type: ignore[misc]


def _is_plain_data(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_data, value))
    return type(value) in (str, int) or (not isinstance(value, dict) and is_constant(value))


def _parts(value: Any) -> list[tuple[int, list[Any]]]:
    """Each way to list its referents: its class's function, or 0 for a dict's items, or -1."""
    kind = type(value)
    if not issubclass(kind, dict):
        return [(_traverse(kind), gc.get_referents(value))]
    items = [*chain.from_iterable(dict.items(value))]
    has_own_order = kind is not dict and len(items) > 2
    return [(0, items), *[(_traverse(kind), gc.get_referents(value))] * has_own_order]


def _traverse(kind: type) -> int:
    return _get_slot(kind, _TP_TRAVERSE) or -1


@cache
def _native() -> Callable[[Any], list[Any] | None] | None:
    """None without a compiler, and where other threads could run meanwhile."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    source = KernelSource(Path(__file__).with_suffix(".c").read_text("utf-8"), prelude="")
    try:
        address = CBuilder().build([source])[source]
    except CompileError:
        return None
    function: Any = ctypes.PYFUNCTYPE(ctypes.py_object)(address)
    function.library = address
    return function  # type: ignore[no-any-return]
