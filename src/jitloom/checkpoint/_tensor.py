"""A tensor as files and front ends exchange it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._errors import CheckpointError, damaged

MAX_RANK = 32


class DTypeNames(NamedTuple):
    safetensors: str | None
    storage: str | None
    """PyTorch's storage class. The newer dtypes have none, and use untyped storage."""


DTYPES = {
    "bool": DTypeNames("BOOL", "BoolStorage"),
    "uint8": DTypeNames("U8", "ByteStorage"),
    "uint16": DTypeNames("U16", None),
    "uint32": DTypeNames("U32", None),
    "uint64": DTypeNames("U64", None),
    "int8": DTypeNames("I8", "CharStorage"),
    "int16": DTypeNames("I16", "ShortStorage"),
    "int32": DTypeNames("I32", "IntStorage"),
    "int64": DTypeNames("I64", "LongStorage"),
    "float16": DTypeNames("F16", "HalfStorage"),
    "bfloat16": DTypeNames("BF16", "BFloat16Storage"),
    "float32": DTypeNames("F32", "FloatStorage"),
    "float64": DTypeNames("F64", "DoubleStorage"),
    "complex64": DTypeNames("C64", "ComplexFloatStorage"),
    "complex128": DTypeNames(None, "ComplexDoubleStorage"),
    "float8_e4m3fn": DTypeNames("F8_E4M3", None),
    "float8_e5m2": DTypeNames("F8_E5M2", None),
    "float8_e4m3fnuz": DTypeNames("F8_E4M3FNUZ", None),
    "float8_e5m2fnuz": DTypeNames("F8_E5M2FNUZ", None),
    "float8_e8m0fnu": DTypeNames("F8_E8M0", None),
}

EXTENSION_DTYPES = frozenset(name for name in DTYPES if name.startswith(("bfloat", "float8")))
"""Those that NumPy gets from ml_dtypes."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in DTYPES:
        raise CheckpointError(f"Tensors of dtype {name:.40} are not supported.")
    if name in EXTENSION_DTYPES:
        import ml_dtypes  # noqa: PLC0415 - a third of NumPy's own import time

        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extension
    return np.dtype(name)


def counts(what: str, values: Any) -> tuple[int, ...]:
    """A shape or strides that a file claims, once they are seen to be usable."""
    if (
        not isinstance(values, tuple | list)
        or len(values) > MAX_RANK
        or not all(type(value) is int and 0 <= value < 1 << 62 for value in values)
    ):
        raise damaged(f"{what} must be at most {MAX_RANK} whole numbers, none of them negative")
    return tuple(values)


def checked_shape(values: Any) -> tuple[int, ...]:
    shape = counts("a shape", values)
    if math.prod(filter(None, shape)) >= 1 << 58:
        raise damaged(f"no array can have the shape {list(shape)}")
    return shape


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def make_native(flat: NDArray[Any], *, swapped: bool) -> None:
    """Make the elements what kernels need: in this machine's byte order, a bool being 0 or 1."""
    if flat.dtype == np.bool_:
        np.minimum(flat.view(np.uint8), 1, out=flat.view(np.uint8))
    elif swapped:  # as integers, since `byteswap` does nothing to the types of ml_dtypes 0.5
        width = flat.itemsize // 2 if flat.dtype.kind == "c" else flat.itemsize
        flat.view(f"u{width}").byteswap(inplace=True)


def native(stored: NDArray[Any]) -> NDArray[Any]:
    """As `make_native` leaves them, and a copy only if need be."""
    if stored.dtype == np.bool_:
        return np.asarray(stored.view(np.uint8) != 0)
    return stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder("="))


class View(NamedTuple):
    """Where a tensor lies in its storage, counted in the tensor's own elements."""

    storage: FileTensor
    """All of it, flat. It is one object for all the tensors that share it."""
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class FileTensor:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    """The elements, for reading only."""
    requires_grad: bool = False
    fill: Callable[[NDArray[Any]], None] | None = None
    """A `read_into` that makes no copy on the way."""
    view: View | None = None
    location: str = "cpu"
    """The device that it was saved from."""
    quantized: tuple[FileTensor, FileTensor] | None = None
    """The codes and the scales that `read` decodes, in the format of `jitloom.quantize`."""

    @classmethod
    def of(cls, array: NDArray[Any]) -> FileTensor:
        return cls(numpy_dtype(array.dtype.name), array.shape, lambda: native(array))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_into(self, flat: NDArray[Any]) -> None:
        if self.fill is None:
            flat.reshape(self.shape)[...] = self.read()
        else:
            self.fill(flat)

    def row_major_bytes(self) -> memoryview:
        return np.ascontiguousarray(self.read()).reshape(-1).view(np.uint8).data
