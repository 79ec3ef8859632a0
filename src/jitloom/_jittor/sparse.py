"""Sparse arrays in coordinate form. Gradients reach their values."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ops import sparse as maths
from jitloom._engine.ops.checks import check_shape
from jitloom._jittor.arguments import check_type, ints
from jitloom._jittor.methods.base import NanoVector
from jitloom._jittor.var import Var, VarLike, as_var, record

__all__ = ["SparseVar", "sparse_array", "spmm"]


class SparseVar:
    """Zero, but for `values[k]` at `indices[:, k]`. Values at the same place add up."""

    def __init__(self, indices: VarLike, values: VarLike, shape: Sequence[int]) -> None:
        self.indices, self.values = as_var(indices), as_var(values)
        self.shape = NanoVector(ints("sparse_array", shape))
        self.ndim = len(self.shape)
        check_shape("sparse_array", self.shape)
        if not self.indices.dtype.is_int():
            raise DTypeError(f"sparse_array needs integer indices, but got {self.indices.dtype}.")
        if self.values.ndim != 1 or self.indices.shape != (self.ndim, len(self.values)):
            raise ShapeError(
                f"sparse_array of shape {self.shape} needs indices of [{self.ndim}, n] and values "
                f"of [n], but got {self.indices.shape} and {self.values.shape}."
            )

    def _indices(self) -> Var:
        return self.indices

    def _values(self) -> Var:
        return self.values

    def t(self) -> SparseVar:
        """With the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"t needs two axes, but the shape is {self.shape}.")
        order = [*range(self.ndim - 2), self.ndim - 1, self.ndim - 2]
        return SparseVar(self.indices[order], self.values, [self.shape[axis] for axis in order])

    def to_dense(self) -> Var:
        """The same elements as a Var."""
        return record(maths.coo_to_dense, self.indices, self.values, shape=tuple(self.shape))

    def __matmul__(self, other: VarLike) -> Var:
        return spmm(self, other)

    def __repr__(self) -> str:
        return f"SparseVar(shape={self.shape}, {len(self.values)} values of {self.values.dtype})"


def sparse_array(indices: VarLike, values: VarLike, shape: Sequence[int]) -> SparseVar:
    """A `SparseVar` of `shape`, with `values[k]` at `indices[:, k]`."""
    return SparseVar(indices, values, shape)


def spmm(spase_x: SparseVar, y: VarLike) -> Var:
    """A sparse matrix times a dense one. The first argument is spelt as in Jittor."""
    x, y = spase_x, as_var(y)
    check_type("spmm", x, SparseVar, "a SparseVar first")
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[0]:
        raise ShapeError(f"spmm cannot multiply matrices of shapes {x.shape} and {y.shape}.")
    return record(maths.spmm, x.indices, x.values, y, rows=x.shape[0])
