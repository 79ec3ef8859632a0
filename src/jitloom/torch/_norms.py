"""The norms of `torch.linalg`."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import linalg
from jitloom.torch._autocast import (
    CUDA_FP32,
)
from jitloom.torch._on_host import on_host
from jitloom.torch._recording import Dims, axis_in, ints
from jitloom.torch._tensor import Tensor

_MATRIX_ORDERS = "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf


def _magnitudes(x: Tensor, dtype: Any) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    return x.abs() if x.is_complex() else x


@CUDA_FP32
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The `ord`-norm over `dim`, or over all elements."""
    if isinstance(ord, str):
        raise ShapeError(f"A vector has no norm of order {ord!r}.")
    return _magnitudes(x, dtype).norm(ord, dim, keepdim)


@CUDA_FP32
def matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Dims = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """A norm of the matrices whose rows and columns are the two axes `dim`."""
    axes = [axis_in("matrix_norm", input, each) for each in ints("matrix_norm", dim)]
    if len(axes) != 2 or axes[0] == axes[1] or ord not in _MATRIX_ORDERS:
        raise ShapeError(
            f"matrix_norm needs two different axes and an order among {_MATRIX_ORDERS}, but got "
            f"dim={dim} and ord={ord!r} for shape {list(input.shape)}."
        )
    if ord == "fro":
        return vector_norm(input, 2, axes, keepdim, dtype=dtype)
    matrices = input.to(dtype or input.dtype).movedim(axes, (-2, -1))
    if ord in ("nuc", 2, -2):
        (values,) = on_host(linalg.SINGULAR_VALUES, matrices)
    else:
        values = vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1)
    result = values.sum(-1) if ord == "nuc" else values.amax(-1) if ord > 0 else values.amin(-1)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(input.shape)]
    return result.reshape(kept) if keepdim else result


@CUDA_FP32
def norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """`vector_norm` over one axis, and `matrix_norm` over two. By default, the 2-norm of all."""
    axes = tuple(range(input.ndim)) if dim is None else ints("norm", dim)
    if ord is None and (dim is None or len(axes) <= 2):
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    of_axes = vector_norm if len(axes) == 1 else matrix_norm
    return of_axes(input, ord, axes, keepdim, dtype=dtype)
