"""Dtypes as Jittor programs know them: strings that are also cast functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.dtypes import DTYPES, DType, dtype_named

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

DTypeLike: TypeAlias = "str | type | np.dtype[Any]"

_ALIASES = {"float": "float32", "int": "int32", "double": "float64", "half": "float16"}


class NanoString(str):
    """A dtype. It equals its name, and calling it casts a Var or builds one from data."""

    __slots__ = ()

    def __call__(self, x: Any) -> Var:
        from jitloom._var.creation import array  # noqa: PLC0415 - which needs dtypes

        return array(x, self)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, str | type | np.dtype) and engine_dtype(other).name == str(
                self
            )
        except DTypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def is_float(self) -> bool:
        return engine_dtype(self).is_float

    def is_int(self) -> bool:
        return engine_dtype(self).is_integer

    def is_bool(self) -> bool:
        return engine_dtype(self).kind == "bool"


PUBLIC = {dtype: NanoString(name) for name, dtype in DTYPES.items()}


def is_dtype_name(name: str) -> bool:
    return name in DTYPES or name in _ALIASES


def engine_dtype(dtype: DTypeLike | DType) -> DType:
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str):
        name = str(dtype)
    elif dtype is float or dtype is int:
        name = dtype.__name__
    elif isinstance(dtype, type | np.dtype):
        name = np.dtype(dtype).name
    else:
        raise DTypeError(f"{dtype!r} is not a dtype.", hint='Use a name such as "float32".')
    return dtype_named(_ALIASES.get(name, name))


bool_, int8, int16, int32, int64 = map(NanoString, ("bool", "int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(NanoString, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(NanoString, ("float16", "bfloat16", "float32", "float64"))


def index_dtype(who: str, dtype: DTypeLike, extent: int) -> DType:
    """A dtype that was asked for, if it holds every position of an axis of `extent`."""
    target = engine_dtype(dtype)
    if target.kind == "bool" or extent - 1 > target.limits[1]:
        raise DTypeError(f"{who} cannot give positions below {extent} as {target}.")
    return target
