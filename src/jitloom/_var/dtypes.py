"""Dtypes as Jittor programs know them: strings that are also cast functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.dtypes import DTYPES, DType, dtype_named
from jitloom._engine.purity import pure

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

DTypeLike: TypeAlias = "str | type | np.dtype[Any]"

_ALIASES = {"float": "float32", "int": "int32", "double": "float64", "half": "float16"}


@pure
class NanoString(str):
    """A dtype. It equals its name, and calling it casts a Var or builds one from data."""

    __slots__ = ()

    def __call__(self, x: Any) -> Var:
        from jitloom._var.creation import array  # noqa: PLC0415 - which needs dtypes

        return array(x, self)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str | type | np.dtype):
            return False
        try:
            return engine_dtype(other).name == str(self)
        except DTypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def is_float(self) -> bool:
        """Whether it is a float of any width."""
        return engine_dtype(self).is_float

    def is_int(self) -> bool:
        """Whether it is an integer, with or without a sign. bool is not."""
        return engine_dtype(self).is_integer

    def is_bool(self) -> bool:
        """Whether it is bool."""
        return engine_dtype(self).kind == "bool"


PUBLIC = {dtype: NanoString(name) for name, dtype in DTYPES.items()}


def is_dtype_name(name: str) -> bool:
    return name in DTYPES or name in _ALIASES


@pure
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


bool_ = NanoString("bool")
"""True or False."""
int8 = NanoString("int8")
"""8-bit integers."""
int16 = NanoString("int16")
"""16-bit integers."""
int32 = NanoString("int32")
"""32-bit integers."""
int64 = NanoString("int64")
"""64-bit integers."""
uint8 = NanoString("uint8")
"""8-bit integers without a sign."""
uint16 = NanoString("uint16")
"""16-bit integers without a sign."""
uint32 = NanoString("uint32")
"""32-bit integers without a sign."""
uint64 = NanoString("uint64")
"""64-bit integers without a sign."""
float16 = NanoString("float16")
"""16-bit floats, which end at 65504."""
bfloat16 = NanoString("bfloat16")
"""16-bit floats with the range of float32."""
float32 = NanoString("float32")
"""32-bit floats."""
float64 = NanoString("float64")
"""64-bit floats."""


def index_dtype(who: str, dtype: DTypeLike, extent: int) -> DType:
    """A dtype that was asked for, if it holds every position of an axis of `extent`."""
    target = engine_dtype(dtype)
    if target.kind == "bool" or extent - 1 > target.limits[1]:
        raise DTypeError(f"{who} cannot give positions below {extent} as {target}.")
    return target
