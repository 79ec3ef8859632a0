"""Element types and how they combine."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.purity import opaque, pure

Scalar: TypeAlias = bool | int | float


@opaque
class DType:
    # Every op reads these, and slots are the quickest to read.
    __slots__ = ("__dict__", "category", "is_float", "is_integer", "itemsize", "kind", "name")

    def __init__(self, name: str, kind: Literal["bool", "int", "uint", "float"], itemsize: int):
        self.name, self.kind, self.itemsize = name, kind, itemsize
        self.is_float, self.is_integer = kind == "float", kind in ("int", "uint")
        self.category = self.is_integer + 2 * self.is_float
        """0 for bool, 1 for integers, 2 for floats: a higher category wins a promotion."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)

    @cached_property
    def working(self) -> DType:
        """The type that arithmetic is done in: 16-bit floats are storage formats only."""
        return FLOAT32 if self.is_float and self.itemsize == 2 else self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            import ml_dtypes  # noqa: PLC0415 - a third of NumPy's own import time

            return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
        return np.dtype(self.name)

    @cached_property
    def limits(self) -> tuple[Scalar, Scalar]:
        """The least and the greatest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self is BOOL:
            return False, True
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    def convert(self, value: Scalar) -> Scalar:
        """The Python number that `value` becomes when it is cast to this type."""
        return _converted(self, value, repr(value))


@lru_cache(maxsize=1 << 10)
def _converted(dtype: DType, value: Scalar, text: str) -> Scalar:
    """`text` keeps 0.0 apart from -0.0, and 1 from True."""
    with np.errstate(all="ignore"):
        converted: Scalar = np.array(value).astype(dtype.numpy).item()
    return converted


BOOL = DType("bool", "bool", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * n}", "int", n) for n in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * n}", "uint", n) for n in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * n}", "float", n) for n in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "float", 2)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
    )
}


@pure
def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise DTypeError(f"There is no dtype {name!r}.", hint=f"Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def promote(a: DType, b: DType) -> DType:
    """The common type of two arrays, by PyTorch's rules."""
    if a is b:
        return a
    if a.category != b.category:
        return a if a.category > b.category else b
    if a.kind == b.kind:
        if a.itemsize == b.itemsize:
            return FLOAT32  # float16 with bfloat16
        return a if a.itemsize > b.itemsize else b
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned is UINT64:
        raise DTypeError(f"No integer type holds both {a} and {b}.", hint="Cast one of them.")
    return DTYPES[f"int{8 * max(signed.itemsize, 2 * unsigned.itemsize)}"]
