"""An array that is stored as integers and scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.ir.dtypes import INT8
from jitloom._engine.ops import quantization as ops
from jitloom._engine.ops.shapes import swap_axes
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.read_only import ReadOnly
from jitloom._engine.tensor.tape import STOPPED

BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Integer `codes`, and `scales` for their groups of 32: tensors of either front end."""

    codes: Any
    scales: Any
    shape: tuple[int, ...]
    is_transposed: bool = False
    """Whether the groups run down the columns of a matrix, and not along its rows."""

    @classmethod
    def _of(cls, kind: Any, matrix: Any, scheme: str, *, is_transposed: bool = False) -> Self:
        rows = apply(kind, swap_axes, [matrix], (("first", 0), ("second", 1)))
        rows = rows if is_transposed else matrix
        codes, scales = apply(kind, ops.quantize, [rows], (("bits", BITS[scheme]),))
        scales._grad_fn = STOPPED
        return cls(codes, scales, tuple(matrix.shape), is_transposed)

    @property
    def scheme(self) -> str:
        """Either "int8" or "int4"."""
        return "int8" if self.codes._stored.type.dtype is INT8 else "int4"

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={list(self.shape)}, scheme={self.scheme!r})"

    def dequantize(self) -> Any:
        """Its values in float32. A product with them reads only the integers."""
        return dequantized(self.codes, self.scales, None, self.shape, self.is_transposed)

    def numpy(self) -> NDArray[np.float32]:
        """A copy of its values."""
        values: NDArray[np.float32] = self.dequantize()._read()
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A QuantizedTensor cannot be read without a copy.")
        return np.asarray(self.numpy(), dtype)


@pure
def dequantized(
    codes: Any, scales: Any, like: Any, shape: tuple[int, ...], is_transposed: bool
) -> Any:
    attributes = ("shape", shape), ("is_transposed", is_transposed)
    return apply(type(codes), ops.dequantize, (codes, scales, like), attributes)


_READ_ONLY = ReadOnly(
    "A quantised layer's weight cannot be changed, since only its integers are stored.",
    "Change the weight before jitloom.quantize, or assign a QuantizedTensor to it.",
)


@pure
def read_only(weight: Any) -> Any:
    weight._storage.backing = _READ_ONLY
    return weight
