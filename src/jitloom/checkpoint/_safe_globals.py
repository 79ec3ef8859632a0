"""The globals that an untrusted pickle may call: safe forms of Python's, NumPy's and dill's.

NumPy's own `__setstate__` methods believe what they are told, down to treating bytes as pointers,
so each object is made anew from checked parts. dill names a built-in type by a call, and stores a
script's own classes and functions as code; each of those becomes a name, and its code is ignored.
"""

from __future__ import annotations

import argparse
import datetime
import decimal
import math
import pathlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._errors import TRUST, CheckpointError, damaged
from jitloom.checkpoint._placeholders import Global, Placeholder
from jitloom.checkpoint._tensor import checked_shape, numpy_dtype
from jitloom.checkpoint._unpickler import AwaitingState, Builder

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
        "functools.partial": partial(_inert, "functools.partial"),
        "copyreg._reconstructor": old_instance,
    }


MAX_FIELDS = 1000
_GENERATOR_PARTS = (
    "_pickle.__randomstate_ctor",
    "_pickle.__generator_ctor",
    "_pickle.__bit_generator_ctor",
    "bit_generator.__pyx_unpickle_SeedSequence",
)


def _flat_dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise damaged("its pickle has something other than a dtype where one belongs")
    if dtype.hasobject or dtype.base.names:
        raise CheckpointError("It has NumPy records that hold objects or records.", hint=TRUST)
    return dtype


def _dtype(code: Any, state: Any) -> np.dtype[Any]:
    _, byte_order, subarray, names, fields, itemsize, _, _, *metadata = state
    if type(code) is Global and code.name.startswith("ml_dtypes."):
        extension = numpy_dtype(code.name.removeprefix("ml_dtypes."))
        is_swapped = not np.dtype(f"u{extension.itemsize}").newbyteorder(byte_order).isnative
        return extension.newbyteorder() if is_swapped else extension
    if not (type(code) is str and re.fullmatch(r"[biufcSUVOMm]\d{1,9}", code)):
        raise CheckpointError("It has a NumPy array of an unknown dtype.", hint=TRUST)
    if code[0] == "O":
        return np.dtype(object)
    if subarray is not None:
        return np.dtype((_flat_dtype(subarray[0]).base, checked_shape(subarray[1])))
    if names is not None:
        if len(names) > MAX_FIELDS or not all(type(name) is str for name in names):
            raise damaged("a NumPy record has unusable field names")
        formats = [_flat_dtype(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
        )
    if code[0] in "Mm":
        unit, multiple = metadata[0][1][:2]
        if (unit := as_bytes(unit).decode()) != "generic":
            code += f"[{max(multiple, 1):d}{unit if unit.isalpha() else '?'}]"
    dtype: np.dtype[Any] = np.dtype(code)
    return dtype.newbyteorder(byte_order)


def _is_sound(dtype: np.dtype[Any]) -> bool:
    """NumPy's own checks of these numbers can overflow, and it then reads outside the array."""
    if dtype.subdtype:
        base, shape = dtype.subdtype
        return dtype.itemsize == math.prod(shape) * base.itemsize > 0 and _is_sound(base)
    if dtype.kind in "Mm":
        return np.datetime_data(dtype)[1] > 0
    end = 0
    for kind, offset, *_ in sorted((dtype.fields or {}).values(), key=lambda field: field[1]):
        if offset < end or not _is_sound(kind):
            return False
        end = offset + kind.itemsize
    return end <= dtype.itemsize


def from_bytes(data: Any, dtype: Any, shape: Any, order: Any) -> NDArray[Any]:
    """A view of `data`."""
    shape = checked_shape(shape)
    if not isinstance(dtype, np.dtype) or dtype.hasobject or dtype.subdtype or not _is_sound(dtype):
        raise damaged("an array has no usable dtype")
    if not isinstance(data, bytes | bytearray | memoryview):
        data = as_bytes(data)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed or (not dtype.itemsize and math.prod(shape) > 1):
        raise damaged(f"an array of shape {list(shape)} needs {needed} bytes but has {len(data)}")
    array: NDArray[Any] = np.ndarray(shape, dtype, data, order="F" if order == "F" else "C")
    return array


def _own(view: NDArray[Any]) -> NDArray[Any]:
    return view.astype(view.dtype if view.dtype.isnative else view.dtype.newbyteorder("="))


def _array(builder: Builder, state: Any) -> NDArray[Any]:
    shape, dtype, is_fortran, data = state[-4:]
    if not (isinstance(dtype, np.dtype) and dtype == np.object_):
        return _own(from_bytes(data, dtype, shape, "F" if is_fortran else "C"))
    if type(data) is not list or len(data) != math.prod(checked_shape(shape)):
        raise damaged("an array of objects has the wrong number of them")
    array = np.fromiter(data, object, len(data))
    builder.check_chain(array, data)
    return array.reshape(shape)


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    view = from_bytes(data, dtype, shape, order)
    return _own(view if axes is None else view.transpose(axes))


def _reconstruct(builder: Builder, kind: Any, *_: Any) -> Any:
    if kind.name in ("numpy.ndarray", "numpy.memmap", "numpy.matrix"):
        return AwaitingState(partial(_array, builder))
    return Placeholder(kind.name)


def _scalar(dtype: Any, data: Any) -> Any:
    array = _own(from_bytes(data, dtype, (), "C"))
    if dtype.kind == "U":  # NumPy would build a str from any code point
        return np.str_(array.tobytes().decode("utf-32") if dtype.itemsize else "")
    return array[()]


def numpy_functions(builder: Builder) -> dict[str, Callable[..., Any]]:
    generator = partial(_inert, "numpy.random.Generator")
    return {
        "numpy.dtype": lambda code, *_: AwaitingState(partial(_dtype, code)),
        "numpy._core.multiarray._reconstruct": partial(_reconstruct, builder),
        "numpy._core.multiarray.scalar": _scalar,
        "numpy._core.numeric._frombuffer": _from_buffer,
        **{f"numpy.random.{name}": generator for name in _GENERATOR_PARTS},
    }


_RENAMED_TYPES = {
    "PartialType": ("functools", "partial"),
    "SliceType": ("builtins", "slice"),
    "SimpleNamespace": ("types", "SimpleNamespace"),
}
_RANGE = re.compile(r"range\((-?\d{1,19}), (-?\d{1,19})(?:, (-?\d{1,19}))?\)")
_PARTS_OF_CODE = (
    *("_create_cell", "_create_code", "_create_dtypemeta", "_create_typing_tuple", "_getattr"),
    *("_get_attr", "_create_lock", "_create_rlock", "_create_weakref", "_create_weakproxy"),
)
_PARTS_OF_CLASSES = (
    *("builtins.property", "builtins.staticmethod", "builtins.classmethod", "builtins.object"),
    "re._compile",
)


def dill_functions(builder: Builder) -> dict[str, Callable[..., Any]]:
    def built_in_type(name: Any) -> Any:
        return builder.find(*_RENAMED_TYPES.get(_text(name), ("builtins", name)))

    def own_class(_: Any, name: Any, bases: Any, members: Any) -> Any:
        return builder.find(members.get("__module__", "__main__"), name)

    def own_function(code: Any, namespace: Any, name: Any = "", *_: Any) -> Placeholder:
        return Placeholder(f"the function {_text(name)}")

    def array(build: Any, args: Any, state: Any, *_: Any) -> Any:
        return builder.set_state(builder.call(build, args), state)

    def from_repr(text: Any) -> Any:
        if match := _RANGE.fullmatch(_text(text)):
            return range(*map(int, filter(None, match.groups())))
        if text in ("Ellipsis", "NotImplemented"):
            return builder.find("builtins", text)
        return builder.call(Global("eval"), ())

    def set_attribute(owner: Any, *_: Any) -> None:
        """How it completes a class or a closure."""
        if not isinstance(owner, Placeholder):
            builder.call(Global("setattr"), ())

    def annotation(name: str, first: Any, *rest: Any) -> Any:
        """`int | None` or `List[int]`, in the signature of a function."""
        if type(first) is Global and first.name.startswith(("typing.", "_operator.or_")):
            return Placeholder(first.name, rest)
        return builder.call(Global(name), ())

    helpers: dict[str, Callable[..., Any]] = {
        "_load_type": built_in_type,
        "_create_type": own_class,
        "_create_namedtuple": lambda name, fields, module, *_: builder.find(module, name),
        "_create_function": own_function,
        "_setattr": set_attribute,
        "_create_array": array,
        "_eval_repr": from_repr,
        "_import_module": lambda name, *_: Global(_text(name)),
    }
    inert = *(f"dill._dill.{name}" for name in _PARTS_OF_CODE), *_PARTS_OF_CLASSES
    return {
        **{f"dill._dill.{name}": function for name, function in helpers.items()},
        **{name: partial(_inert, name) for name in inert},
        "builtins.setattr": set_attribute,
        "builtins.reduce": partial(annotation, "reduce"),  # as protocol 2 spells it
        "_functools.reduce": partial(annotation, "reduce"),
        "_operator.getitem": partial(annotation, "getitem"),
        "types.new_class": lambda name, *_: builder.find("__main__", name),
    }


def _inert(name: str, *args: Any) -> Placeholder:
    return Placeholder(name, args)


def _text(name: Any) -> str:
    if type(name) is not str or len(name) > 1000:
        raise damaged("its pickle names a global by something other than a name")
    return name
