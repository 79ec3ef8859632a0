"""Sparse matrices in COO format, for multiplying dense ones as graph networks do."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import sparse
from jitloom.torch._compat.absent import absent, absent_name
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["FloatTensor", "mm"]


class _Coordinates:
    """Entries with the same indices add up. It is no `Tensor`: other ops need `to_dense()`."""

    is_sparse, layout = True, torch.sparse_coo
    dtype = property(lambda self: self._entries.dtype)
    device = property(lambda self: self._entries.device)
    requires_grad = property(lambda self: self._entries.requires_grad)
    ndim = property(lambda self: len(self.shape))
    T = property(lambda self: self.t())

    def __init__(self, places: Tensor, entries: Tensor, shape: Any) -> None:
        self._places, self._entries, self.shape = places, entries, Size(shape)

    def __getattr__(self, name: str) -> Any:
        raise absent_name(f"{name} for sparse tensors")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def indices(self) -> Tensor:
        return self._places

    def values(self) -> Tensor:
        return self._entries

    _indices, _values = indices, values

    def _nnz(self) -> int:
        return len(self._entries)

    def to(self, *args: Any, **keywords: Any) -> _Coordinates:
        return _Coordinates(self._places, self._entries.to(*args, **keywords), self.shape)

    def cuda(self) -> _Coordinates:
        return self.to("cuda")

    def cpu(self) -> _Coordinates:
        return self.to("cpu")

    def float(self) -> _Coordinates:
        return self.to(torch.float32)

    def _check_no_blocks(self, who: str) -> None:
        if self._entries.ndim > 1:
            raise ShapeError(f"{who} takes a sparse tensor that has no dense axes.")

    def t(self) -> _Coordinates:
        self._check_no_blocks("t")
        return _Coordinates(self._places.flip(0), self._entries, self.shape[::-1])

    def coalesce(self) -> _Coordinates:
        """With no duplicate indices, in row-major order."""
        indices, groups = self._places.unique(return_inverse=True, dim=1)
        sums = self._entries.new_zeros(indices.shape[1], *self._entries.shape[1:]).index_add(
            0, groups, self._entries
        )
        return _Coordinates(indices, sums, self.shape)

    def to_dense(self) -> Tensor:
        return record(sparse.coo_to_dense, self._places, self._entries, shape=tuple(self.shape))

    def mm(self, mat2: Tensor) -> Any:
        self._check_no_blocks("mm")
        if self.ndim != 2 or mat2.shape[:1] != self.shape[1:]:
            raise ShapeError(f"Cannot multiply shapes {list(self.shape)} and {list(mat2.shape)}.")
        columns = mat2.reshape(len(mat2), mat2.shape[1:].numel())
        operands = self._places, self._entries, columns
        product = record(sparse.spmm, *operands, rows=self.shape[0])
        return product.view(self.shape[0], *mat2.shape[1:])

    matmul = __matmul__ = mm

    def __repr__(self) -> str:
        return f"sparse tensor of shape {list(self.shape)} with {self._nnz()} entries"


def sparse_coo_tensor(
    indices: Any, values: Any, size: Any = None, *, dtype: Any = None, device: Any = None
) -> _Coordinates:
    """`indices` has a row for each axis, and a column for each of `values`."""
    places, entries = torch.as_tensor(indices, torch.int64), torch.as_tensor(values, dtype, device)
    shape = (places.amax(1) + 1).tolist() if size is None else size
    if entries.ndim != 1 or places.shape != (len(shape), len(entries)):
        raise ShapeError(
            f"A sparse tensor of shape {list(shape)} cannot have indices of {list(places.shape)} "
            f"and values of {list(entries.shape)}."
        )
    return _Coordinates(places, entries, shape)


def to_sparse(input: Tensor, sparse_dim: int | None = None) -> _Coordinates:
    """Each entry is a dense block of the axes after the first `sparse_dim`."""
    rank = input.ndim if sparse_dim is None else sparse_dim
    if not min(input.ndim, 1) <= rank <= input.ndim:
        raise ShapeError(f"Shape {list(input.shape)} cannot have {rank} sparse axes.")
    places = input.any(list(range(rank, input.ndim))).nonzero(as_tuple=True)
    return _Coordinates(torch.stack(places), input[places], input.shape)


def mm(mat1: Any, mat2: Tensor) -> Any:
    """`mat1` is sparse or dense."""
    return mat1.mm(mat2)


FloatTensor, spmm = sparse_coo_tensor, mm

__getattr__ = absent(__name__)
