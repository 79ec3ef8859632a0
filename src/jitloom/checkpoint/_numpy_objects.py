"""NumPy's objects, as a pickle asks for them.

NumPy's own `__setstate__` methods believe what they are told, down to treating bytes as pointers,
so each object is made anew from checked parts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._builder import Builder, Unfinished
from jitloom.checkpoint._errors import TRUST, CheckpointError, damaged
from jitloom.checkpoint._placeholder import Global, Placeholder
from jitloom.checkpoint._python_objects import as_bytes
from jitloom.checkpoint._tensor import checked_shape, numpy_dtype

MAX_FIELDS = 1000
_GENERATOR_PARTS = (
    "_pickle.__randomstate_ctor",
    "_pickle.__generator_ctor",
    "_pickle.__bit_generator_ctor",
    "bit_generator.__pyx_unpickle_SeedSequence",
)


def _plain(dtype: Any) -> np.dtype[Any]:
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
        return np.dtype((_plain(subarray[0]).base, checked_shape(subarray[1])))
    if names is not None:
        if len(names) > MAX_FIELDS or not all(type(name) is str for name in names):
            raise damaged("a NumPy record has unusable field names")
        formats = [_plain(fields[name][0]) for name in names]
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
    return view.astype(view.dtype.newbyteorder("=") if not view.dtype.isnative else view.dtype)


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
        return Unfinished(partial(_array, builder))
    return Placeholder(kind.name)


def _scalar(dtype: Any, data: Any) -> Any:
    array = _own(from_bytes(data, dtype, (), "C"))
    if dtype.kind == "U":  # NumPy would build a str from any code point
        return np.str_(array.tobytes().decode("utf-32") if dtype.itemsize else "")
    return array[()]


def numpy_functions(builder: Builder) -> dict[str, Callable[..., Any]]:
    def inert(name: str) -> Callable[..., Placeholder]:
        return lambda *args: Placeholder(name, args)

    return {
        "numpy.dtype": lambda code, *_: Unfinished(partial(_dtype, code)),
        "numpy._core.multiarray._reconstruct": partial(_reconstruct, builder),
        "numpy._core.multiarray.scalar": _scalar,
        "numpy._core.numeric._frombuffer": _from_buffer,
        **{f"numpy.random.{name}": inert("numpy.random.Generator") for name in _GENERATOR_PARTS},
    }
