"""PyTorch's quantised and sparse tensors, read as the dense values that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._errors import CheckpointError, damaged
from jitloom.checkpoint._tensor import Tensor, checked_shape


def dequantised(codes: Tensor, scheme: Any, part: Callable[[Any], Tensor]) -> Tensor:
    kind, scale, zero, *axis = scheme
    along = [1] * len(codes.shape)
    if kind == "per_tensor_affine":
        scale, zero = (Tensor.of(np.array([float(x)])) for x in (scale, zero))
    elif kind in ("per_channel_affine", "per_channel_affine_float_qparams"):
        scale, zero = part(scale), part(zero)
        along[axis[0]] = codes.shape[axis[0]]
        if not scale.shape == zero.shape == (codes.shape[axis[0]],):
            raise damaged("a quantised tensor does not have one scale for each channel")
    else:
        raise CheckpointError("It has a tensor that is quantised by an unknown scheme.")
    if codes.dtype.kind not in "iu" or not {scale.dtype.kind, zero.dtype.kind} <= set("iuf"):
        raise damaged("a quantised tensor has parts of the wrong dtypes")

    def read() -> NDArray[Any]:
        with np.errstate(all="ignore"):
            steps = np.subtract(codes.read(), zero.read().reshape(along), dtype=np.float32)
            scales = scale.read().reshape(along)  # PyTorch multiplies by one scale in float32
            return np.asarray(steps * (scales if axis else np.float32(scales)), np.float32)

    return Tensor(np.dtype(np.float32), codes.shape, read)


def densified(layout: Any, parts: Any, part: Callable[[Any], Tensor]) -> Tensor:
    if type(layout) is not str or layout not in ("sparse_coo", "sparse_csr", "sparse_csc"):
        raise CheckpointError("It has a sparse tensor in a layout other than COO, CSR or CSC.")
    count = 1 if layout == "sparse_coo" else 2
    *indices, values = map(part, parts[: count + 1])
    shape = checked_shape(parts[count + 1])
    if any(index.dtype.kind != "i" or len(index.shape) != 3 - count for index in indices):
        raise CheckpointError("It has a sparse tensor whose indices are batched or damaged.")

    def coordinates() -> tuple[NDArray[Any], ...]:
        axes = list(indices[0].read()) if count == 1 else _expanded(layout, *indices)
        stored = values.shape[:1]
        fits = 0 < len(axes) <= len(shape) and values.shape[1:] == shape[len(axes) :]
        if not fits or any(
            at.shape != stored or ((at < 0) | (at >= extent)).any()
            for at, extent in zip(axes, shape, strict=False)
        ):
            raise damaged("the indices of a sparse tensor do not fit its shape")
        return tuple(axes)

    def read() -> NDArray[Any]:
        dense = np.zeros(shape, values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(dense, coordinates(), values.read())
        return dense

    if count == 1 and indices[0].shape[0] > len(shape):
        raise damaged("a sparse tensor has more indices than axes")
    coordinates()  # which checks them
    return Tensor(values.dtype, shape, read)


def _expanded(layout: str, starts: Tensor, inner: Tensor) -> list[NDArray[Any]]:
    bounds = starts.read()
    if not len(bounds) or bounds[0] or bounds[-1] != inner.shape[0]:
        raise damaged("the row pointers of a sparse tensor do not span its values")
    if (bounds[1:] < bounds[:-1]).any():
        raise damaged("the row pointers of a sparse tensor are out of order")
    outer = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    return [outer, inner.read()] if layout == "sparse_csr" else [inner.read(), outer]
