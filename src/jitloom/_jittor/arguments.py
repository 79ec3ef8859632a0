"""Dtypes, shapes and axes, parsed from the forms in which Jittor programs give them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import AxisError, DTypeError
from jitloom._engine.ir.dtypes import DTYPES, FLOAT32, FLOAT64, INT32, INT64, DType, dtype_named
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT

DTypeLike: TypeAlias = "str | type | np.dtype[Any]"
Dims: TypeAlias = "SupportsIndex | Sequence[SupportsIndex] | None"
_ALIASES = {"float": "float32", "int": "int32", "double": "float64", "half": "float16"}
_NARROWED = {FLOAT64: FLOAT32, INT64: INT32}


def is_dtype_name(name: str) -> bool:
    return name in DTYPES or name in _ALIASES


@lru_cache(maxsize=64)
def _numpy_name(dtype: Any) -> str:
    """NumPy works it out anew each time, in Python."""
    return str(np.dtype(dtype).name)


@pure
def engine_dtype(dtype: DTypeLike | DType) -> DType:
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str):
        name = str(dtype)
    elif dtype is float or dtype is int:
        name = dtype.__name__
    elif isinstance(dtype, type | np.dtype):
        name = _numpy_name(dtype)
    else:
        raise DTypeError(f"{dtype!r} is not a dtype.", hint='Use a name such as "float32".')
    return dtype_named(_ALIASES.get(name, name))


def index_dtype(who: str, dtype: DTypeLike, extent: int) -> DType:
    """A dtype that was asked for, if it holds every position of an axis of `extent`."""
    target = engine_dtype(dtype)
    if target.kind == "bool" or extent - 1 > target.limits[1]:
        raise DTypeError(f"{who} cannot give positions below {extent} as {target}.")
    return target


def check_type(who: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{who} takes {expected}, but got a {type(value).__name__}.")


def check_fits(who: str, least: int, greatest: int, dtype: DType) -> None:
    low, high = dtype.limits
    if dtype.is_integer and not low <= least <= greatest <= high:
        raise OverflowError(
            f"{who} got the integer {least if least < low else greatest}, "
            f"which does not fit in {dtype}. Ask for a wider dtype."
        )


@pure
def host_array(data: Any, dtype: DTypeLike | None) -> tuple[NDArray[Any], DType]:
    """`data` as an array of at least one axis, and the dtype that its Var gets."""
    values = np.asarray(data)
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise DTypeError(f"array takes real numbers, but got elements of type {values.dtype}.")
    if dtype is not None:
        target = engine_dtype(dtype)
    else:
        target = engine_dtype(values.dtype)
        target = _NARROWED.get(target, target) if CONTEXT.narrows_64_bits else target
    if values.size and values.dtype.kind in "iu" and not np.can_cast(values.dtype, target.numpy):
        check_fits("array", int(values.min()), int(values.max()), target)
    return values.reshape(1) if values.ndim == 0 else values, target


@pure
def ints(who: str, values: Any) -> tuple[int, ...]:
    """A shape or a list of axes, given as one int or as a sequence."""
    try:
        if type(values) is tuple or type(values) is list:  # asking for an Iterable is slow
            return tuple(map(operator.index, values))
        is_one = isinstance(values, TensorBase) and values._stored.type.size == 1
        if isinstance(values, Iterable) and not is_one:
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(f"{who} expects integers, but got {values!r}.") from None


def spread_ints(who: str, values: Sequence[Any]) -> tuple[int, ...]:
    """The ints of `f(2, 3)` or of `f([2, 3])`."""
    return ints(who, values[0] if len(values) == 1 else values)


def shape_and_dtype(who: str, args: Sequence[Any], dtype: DTypeLike) -> tuple[Any, DTypeLike]:
    if args and isinstance(args[-1], str | type | np.dtype):
        if engine_dtype(dtype) not in (FLOAT32, engine_dtype(args[-1])):
            raise TypeError(f"{who} got two dtypes, {args[-1]} and {dtype}.")
        args, dtype = args[:-1], args[-1]
    return spread_ints(who, args), dtype


def axis_in(who: str, x: TensorBase, dim: SupportsIndex) -> int:
    """`dim` counted from the front."""
    axis, shape = operator.index(dim), x._stored.type.shape
    if not -len(shape) <= axis < len(shape):
        raise AxisError(f"{who} got axis {axis}, but the input has shape {list(shape)}.")
    return axis % len(shape)


def chosen_axes(who: str, dim: Dims, dims: Dims = None) -> tuple[int, ...] | None:
    """None, for all axes, if none is named."""
    if dim is not None and dims is not None:
        raise TypeError(f"{who} takes dim or dims, but not both.")
    given = dims if dim is None else dim
    return None if given is None else ints(who, given) or None


def ntuple(count: int) -> Callable[[Any], Any]:
    """A function that repeats a single setting `count` times, and passes a sequence on."""
    return lambda x: x if isinstance(x, Iterable) else (x,) * count
