"""Sparse matrices in COO, CSR and CSC format, for multiplying dense ones as graph networks do.

All formats hold the coordinates of their entries, so each op is written once. A sparse tensor is
no `Tensor`: ops other than these need `to_dense()`.
"""

from __future__ import annotations

import copy
from typing import Any, Self

from jitloom import torch
from jitloom._engine.errors import DTypeError, GradientError, JitloomError, ShapeError
from jitloom._engine.ops import sparse
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import absent, absent_name, unsupported
from jitloom.torch._ops.segments import _convert_indices_from_coo_to_csr
from jitloom.torch._tensor import dtypes
from jitloom.torch._tensor.recording import axis_in, record
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["FloatTensor", "addmm", "mm", "sampled_addmm"]

_REDUCTIONS = {"sum": "add", "mean": "mean"} | {
    prefix + name: f"{name}imum" for name in ("max", "min") for prefix in ("", "a")
}


class _Coordinates:
    """Entries with the same indices add up. In CSR they are sorted by row, and in CSC by column."""

    layout = torch.sparse_coo
    _index_dtype = torch.int64
    _source: Tensor | None = None
    """The dense tensor that it was converted from, if that requires grad."""
    _leaf: Tensor | None = None
    """The entries of the sparse leaf that it is, or that it stems from."""

    dtype = property(lambda self: self._entries.dtype)
    device = property(lambda self: self._entries.device)
    requires_grad = property(lambda self: self._entries.requires_grad)
    is_sparse = property(lambda self: self.layout is torch.sparse_coo)
    is_sparse_csr = property(lambda self: self.layout is torch.sparse_csr)
    ndim = property(lambda self: len(self.shape))
    T = property(lambda self: self.t())

    def __init__(self, places: Tensor, entries: Tensor, shape: Any) -> None:
        self._places, self._entries, self.shape = places, entries, Size(shape)

    def __getattr__(self, name: str) -> Any:
        raise absent_name(f"{name} for sparse tensors")

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _with_entries(self, entries: Tensor) -> Self:
        return self._with(_entries=entries, _source=None, _leaf=None)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def _nnz(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"sparse tensor of shape {list(self.shape)} with {self._nnz()} entries"

    # Indices and values

    def _check_layout(self, who: str, layout: dtypes.layout) -> None:
        if self.layout is not layout:
            raise JitloomError(f"{who} takes a tensor in {layout}, but got {self.layout}.")

    def _check_matrix(self, who: str) -> None:
        if self._entries.ndim > 1 or self.ndim != 2:
            raise ShapeError(f"{who} takes a sparse matrix, with two sparse axes and no others.")

    def indices(self) -> Tensor:
        self._check_layout("indices", torch.sparse_coo)
        return self._places

    def values(self) -> Tensor:
        return self._entries

    _indices, _values = indices, values

    def _compressed(self, who: str, layout: dtypes.layout) -> tuple[Tensor, Tensor]:
        """Where each row or column starts among the entries, and each entry's other coordinate."""
        self._check_layout(who, layout)
        axis = int(layout is torch.sparse_csc)
        starts = _convert_indices_from_coo_to_csr(self._places[axis], self.shape[axis])
        return starts.to(self._index_dtype), self._places[1 - axis].to(self._index_dtype)

    def crow_indices(self) -> Tensor:
        return self._compressed("crow_indices", torch.sparse_csr)[0]

    def col_indices(self) -> Tensor:
        return self._compressed("col_indices", torch.sparse_csr)[1]

    def ccol_indices(self) -> Tensor:
        return self._compressed("ccol_indices", torch.sparse_csc)[0]

    def row_indices(self) -> Tensor:
        return self._compressed("row_indices", torch.sparse_csc)[1]

    # Conversions

    def to(self, *args: Any, **keywords: Any) -> Self:
        source = None if self._source is None else self._source.to(*args, **keywords)
        return self._with(_entries=self._entries.to(*args, **keywords), _source=source)

    def cuda(self) -> Self:
        return self.to("cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def float(self) -> Self:
        return self.to(torch.float32)

    def double(self) -> Self:
        return self.to(torch.float64)

    def t(self) -> Self:
        if self._entries.ndim > 1:
            raise ShapeError("t takes a sparse tensor that has no dense axes.")
        opposite = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}
        return self._with(
            _places=self._places.flip(0),
            _source=None if self._source is None else self._source.t(),
            shape=self.shape[::-1],
            layout=opposite.get(self.layout, self.layout),
        )

    def transpose(self, dim0: int, dim1: int) -> Self:
        self._check_matrix("transpose")
        first, second = (axis_in("transpose", self._places, dim) for dim in (dim0, dim1))
        return self if first == second else self.t()

    def coalesce(self) -> Self:
        """With no duplicate indices, in row-major order."""
        indices, groups = self.indices().unique(return_inverse=True, dim=1)
        zeros = self._entries.new_zeros(indices.shape[1], *self._entries.shape[1:])
        return self._with(_places=indices, _entries=zeros.index_add(0, groups, self._entries))

    def to_sparse_coo(self) -> Self:
        if self.is_sparse:
            return self
        return self._with(layout=torch.sparse_coo, _index_dtype=torch.int64).coalesce()

    def to_sparse_csr(self) -> Self:
        self._check_matrix("to_sparse_csr")
        if self.is_sparse_csr:
            return self
        return self._with(layout=torch.sparse_coo).coalesce()._with(layout=torch.sparse_csr)

    def to_sparse_csc(self) -> Self:
        return self.t().to_sparse_csr().t()

    def to_sparse(self, *, layout: dtypes.layout | None = None) -> Any:
        return getattr(self, f"to_{(layout or torch.sparse_coo)._name}")()

    def to_dense(self) -> Tensor:
        parts = [
            record(sparse.coo_to_dense, self._places, part, shape=tuple(self.shape))
            for part in self._entries._parts or (self._entries,)
        ]
        return Tensor._from_parts(*parts) if self._entries.is_complex() else parts[0]

    # Gradients

    def detach(self) -> Self:
        return self._with_entries(self._entries.detach())

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad != self.requires_grad:
            if self.requires_grad and self._leaf is not self._entries:
                raise GradientError("Only a leaf can be told not to require grad.")
            self._entries = self._entries.detach().requires_grad_(requires_grad)
            self._leaf = self._entries if requires_grad else None
        return self

    @property
    def grad(self) -> Self | None:
        grad = self._entries.grad if self._leaf is self._entries else None
        return None if grad is None else self._as_gradient(grad)

    @grad.setter
    def grad(self, grad: None) -> None:
        if grad is not None:
            raise unsupported("assignment to the gradient of a sparse tensor")
        self._leaf_entries().grad = None

    def _leaf_entries(self) -> Tensor:
        if self._leaf is not self._entries:
            raise unsupported("the gradient of a sparse tensor that is no leaf that requires grad")
        return self._entries

    def _as_gradient(self, grad: Tensor) -> Self:
        """Each duplicate of an index got the whole gradient of that element."""
        if not self.is_sparse:
            return self._with_entries(grad)
        sums, counts = (self._with_entries(x).coalesce() for x in (grad, torch.ones_like(grad)))
        return sums._with_entries(sums._entries / counts._entries)

    # Products

    def _times(self, dense: Tensor, reduction: str = "add") -> Tensor:
        """Only the entries get a gradient, and the zeros between them none."""
        self._check_matrix("mm")
        if not isinstance(dense, Tensor):
            raise unsupported(f"the product of a sparse tensor and a {type(dense).__name__}")
        if dense.shape[:1] != self.shape[1:] or dense.ndim > 2:
            raise ShapeError(f"Cannot multiply shapes {list(self.shape)} and {list(dense.shape)}.")
        columns = dense if dense.ndim == 2 else dense[:, None]
        operands = self._places, self._entries, columns
        product = record(sparse.spmm, *operands, rows=self.shape[0], reduction=reduction)
        return product if dense.ndim == 2 else product[:, 0]

    def mm(self, mat2: Tensor) -> Tensor:
        """As in PyTorch, and unlike `sparse.mm`, it gives the zeros a gradient too."""
        product = self._times(mat2)
        if not (self.requires_grad and torch.is_grad_enabled()):
            return product
        if self._leaf is not None:
            raise NotImplementedError(
                "jitloom does not have the dense gradient that mm gives a sparse leaf. "
                "Use torch.sparse.mm, whose gradient is sparse."
            )
        return product if self._source is None else self._source @ mat2

    matmul = mv = __matmul__ = mm

    def __rmatmul__(self, dense: Tensor) -> Tensor:
        self._check_matrix("matmul")
        rows = dense.reshape(dense.shape[:-1].numel(), dense.shape[-1])
        return self.t().mm(rows.T).T.contiguous().view(*dense.shape[:-1], self.shape[1])


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> _Coordinates:
    """`indices` has a row for each axis, and a column for each of `values`."""
    places, entries = torch.as_tensor(indices, torch.int64), torch.as_tensor(values, dtype, device)
    shape = (places.amax(1) + 1).tolist() if size is None else size
    if entries.ndim != 1 or places.shape != (len(shape), len(entries)):
        raise ShapeError(
            f"A sparse tensor of shape {list(shape)} cannot have indices of {list(places.shape)} "
            f"and values of {list(entries.shape)}."
        )
    return _Coordinates(places, entries, shape).requires_grad_(
        requires_grad or entries.requires_grad
    )


def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any
) -> _Coordinates:
    """Row `i` has the entries from `crow_indices[i]` to `crow_indices[i + 1]`. It flushes those."""
    starts, columns = torch.as_tensor(crow_indices), torch.as_tensor(col_indices)
    if max(starts.ndim, columns.ndim) > 1:
        raise unsupported("batches of compressed sparse matrices")
    if starts.dtype not in (torch.int32, torch.int64):
        raise DTypeError(f"Compressed indices are int32 or int64, but got {starts.dtype}.")
    counts = starts.diff()
    if not len(starts) or starts[0] != 0 or starts[-1] != len(columns) or (counts < 0).any():
        raise ShapeError(f"Compressed indices must rise from 0 to the {len(columns)} entries.")
    shape = size or (len(counts), int(columns.max()) + 1 if len(columns) else 0)
    if shape[0] != len(counts):
        raise ShapeError(f"An extent of {shape[0]} cannot have {len(starts)} compressed indices.")
    places = torch.stack([torch.repeat_interleave(counts.long()), columns.long()])
    matrix = sparse_coo_tensor(places, values, shape, **options)
    return matrix._with(layout=torch.sparse_csr, _index_dtype=starts.dtype)


def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any
) -> _Coordinates:
    """`sparse_csr_tensor`, by columns."""
    return sparse_csr_tensor(ccol_indices, row_indices, values, size and size[::-1], **options).t()


def to_sparse(
    input: Tensor, sparse_dim: int | None = None, *, layout: dtypes.layout | None = None
) -> Any:
    """Each entry is a dense block of the axes after the first `sparse_dim`."""
    rank = input.ndim if sparse_dim is None else sparse_dim
    if not min(input.ndim, 1) <= rank <= input.ndim:
        raise ShapeError(f"Shape {list(input.shape)} cannot have {rank} sparse axes.")
    places = input.any(list(range(rank, input.ndim))).nonzero(as_tuple=True)
    made = _Coordinates(torch.stack(places), input[places], input.shape)
    if made.requires_grad:
        made._source = input.clone()
    if layout is torch.sparse_csr:  # it is in that order already
        made._check_matrix("to_sparse_csr")
        return made._with(layout=layout)
    return made.to_sparse(layout=layout)


def to_sparse_coo(input: Tensor) -> Any:
    return to_sparse(input)


def to_sparse_csr(input: Tensor) -> Any:
    return to_sparse(input, layout=torch.sparse_csr)


def to_sparse_csc(input: Tensor) -> Any:
    return to_sparse(input, layout=torch.sparse_csc)


def mm(mat1: Any, mat2: Tensor, reduce: str = "sum") -> Tensor:
    """`mat1` is sparse or dense. `reduce` combines each row's products, and gives 0 for none."""
    check_choice("sparse.mm", "reduce", reduce, tuple(_REDUCTIONS))
    if isinstance(mat1, _Coordinates):
        return mat1._times(mat2, _REDUCTIONS[reduce])
    if reduce != "sum":
        raise JitloomError(f"sparse.mm takes reduce={reduce!r} only for a sparse matrix.")
    return torch.mm(mat1, mat2)


def addmm(mat: Tensor, mat1: Any, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`mat * beta + mm(mat1, mat2) * alpha`. A `beta` of 0 wins over a NaN in `mat`."""
    product = mm(mat1, mat2) * alpha
    total: Tensor = product + mat.expand_as(product).where(torch.tensor(beta != 0), 0) * beta
    return total


def sampled_addmm(
    input: _Coordinates, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> _Coordinates:
    """`input * beta + mat1 @ mat2 * alpha`, computed only where the CSR `input` has entries."""
    if not getattr(input, "is_sparse_csr", False):
        raise JitloomError(f"sampled_addmm takes a tensor in CSR format, not {input.layout}.")
    (height, width), inner = input.shape, mat1.shape[-1:]
    if (mat1.shape, mat2.shape) != ((height, *inner), (*inner, width)):
        shapes = [list(x.shape) for x in (input, mat1, mat2)]
        raise ShapeError(f"sampled_addmm cannot take the shapes {shapes}.")
    rows, columns = input._places
    products = (mat1.index_select(0, rows) * mat2.T.index_select(0, columns)).sum(-1)
    kept = input._entries.where(torch.tensor(beta != 0), 0)
    return input._with(_entries=kept * beta + products * alpha, _source=None)


def spmm(input: Any, mat2: Tensor) -> Any:
    return input.mm(mat2)


FloatTensor = sparse_coo_tensor

__getattr__ = absent(__name__)
