"""The standard library's data types, as a pickle asks for them."""

from __future__ import annotations

import argparse
import datetime
import decimal
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from jitloom.checkpoint._builder import Builder
from jitloom.checkpoint._errors import damaged
from jitloom.checkpoint._placeholder import Global, Placeholder

_FACTORIES: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float, str)},
    "builtins.long": int,
    "builtins.unicode": str,
}

_OF_SMALL_VALUES: dict[str, Callable[..., Any]] = {
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "decimal.Decimal": decimal.Decimal,
    "datetime.date": datetime.date,
    "datetime.time": datetime.time,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "pathlib.Path": pathlib.Path,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
}


def _is_small(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) <= 4096
    if isinstance(value, int):
        return value.bit_length() <= 64
    return value is None or isinstance(value, float | datetime.timedelta | datetime.timezone)


def _of_small_values(name: str, *args: Any) -> Any:
    """A date in a time zone of another library, say, is left as a placeholder."""
    return _OF_SMALL_VALUES[name](*args) if all(map(_is_small, args)) else Placeholder(name, args)


def as_bytes(data: Any = b"", encoding: Any = "latin1") -> bytes:
    """Older protocols have no bytes, and spell them as Latin-1 text."""
    if encoding not in ("latin1", "latin-1") or not isinstance(data, str | bytes | bytearray):
        raise damaged("its pickle has something other than bytes where bytes belong")
    return data.encode("latin-1") if isinstance(data, str) else bytes(data)


def _listed(items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise damaged("its pickle fills a container from something other than a list")
    return list(items)


def python_functions(builder: Builder) -> dict[str, Callable[..., Any]]:
    def mapping(empty: Any, items: Any = ()) -> Any:
        pairs = items.items() if isinstance(items, dict) else _listed(items)
        builder.set_items(empty, [x for key, value in pairs for x in (key, value)])
        return empty

    def members(items: Any = ()) -> set[Any]:
        result: set[Any] = set()
        builder.add(result, _listed(items))
        return result

    def queue(items: Any = (), length: Any = None) -> deque[Any]:
        result: deque[Any] = deque(maxlen=length)
        builder.append(result, _listed(items))
        return result

    def default_dict(factory: Any = None) -> defaultdict[Any, Any]:
        return defaultdict(_FACTORIES.get(factory.name) if type(factory) is Global else None)

    def old_instance(kind: Any, base: Any, content: Any) -> Any:
        """How protocols 0 and 1 make any object."""
        result = builder.instance(kind, ())
        if type(content) is dict:
            return mapping(result, content)
        if type(result) is Placeholder and content is not None:
            result.args = (content,)
        return result

    def attribute(owner: Any, name: Any, *_: Any) -> Any:
        """A nested class, a method or a member of an enum, as a name that is never looked up."""
        if not isinstance(owner, Placeholder):
            return builder.call(Global("getattr"), ())
        return builder.find(owner.name, name)

    return {
        **{name: partial(_of_small_values, name) for name in _OF_SMALL_VALUES},
        "_codecs.encode": as_bytes,
        "builtins.bytes": as_bytes,
        "builtins.bytearray": lambda *args: bytearray(as_bytes(*args)),
        "builtins.list": lambda items=(): _listed(items),
        "builtins.tuple": lambda items=(): tuple(_listed(items)),
        "builtins.dict": lambda *args: mapping({}, *args),
        "builtins.set": members,
        "builtins.frozenset": lambda *args: frozenset(members(*args)),
        "builtins.getattr": attribute,
        "collections.OrderedDict": lambda *args: mapping(OrderedDict(), *args),
        "collections.Counter": lambda *args: mapping(Counter(), *args),
        "collections.defaultdict": default_dict,
        "collections.deque": queue,
        "argparse.Namespace": lambda: argparse.Namespace(),
        "types.SimpleNamespace": lambda: SimpleNamespace(),
        "functools.partial": lambda *args: Placeholder("functools.partial", args),
        "copyreg._reconstructor": old_instance,
    }
