"""Products, triangles and diagonals."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import manipulation, products
from jitloom._var.recording import VarLike, as_var, ints, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def bmm(a: VarLike, b: VarLike) -> Var:
    """The products of two batches of matrices."""
    a, b = as_var(a), as_var(b)
    if min(a.ndim, b.ndim) < 3:
        raise ShapeError(f"bmm needs batches of matrices, but got shapes {a.shape} and {b.shape}.")
    return a @ b


def bmm_transpose(a: VarLike, b: VarLike) -> Var:
    """`bmm` with each matrix of `b` transposed."""
    return bmm(a, as_var(b).transpose(-2, -1))


def baddbmm(
    input: VarLike, batch1: VarLike, batch2: VarLike, beta: float = 1, alpha: float = 1
) -> Var:
    """`beta * input + alpha * bmm(batch1, batch2)`. With a `beta` of 0, `input` is not read."""
    product = bmm(batch1, batch2) * alpha
    return product + as_var(input) * beta if beta else product


def outer(x: VarLike, y: VarLike) -> Var:
    """out[i, j] = x[i] * y[j]."""
    x, y = as_var(x), as_var(y)
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"outer needs vectors, but got shapes {x.shape} and {y.shape}.")
    return x.unsqueeze(1) * y


def kron(a: VarLike, b: VarLike) -> Var:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    return record(products.kron, as_var(a), as_var(b))


def tensordot(a: VarLike, b: VarLike, dims: Any = 2) -> Var:
    """Sum the products over the last `dims` axes of `a` and the first of `b`, or over two lists."""
    is_listed = isinstance(dims, list | tuple) and len(dims) == 2
    axes = tuple(ints("tensordot", each) for each in dims) if is_listed else operator.index(dims)
    return record(products.tensordot, as_var(a), as_var(b), axes=axes)


def cross(input: VarLike, other: VarLike, dim: int = -1) -> Var:
    """The cross product of the 3-vectors along `dim`."""
    return record(products.cross, as_var(input), as_var(other), axis=operator.index(dim))


def einsum(equation: str, *operands: Any) -> Var:
    """Einstein summation as in NumPy. The cheapest pair of operands is multiplied first."""
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes an equation first, but got a {type(equation).__name__}.")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    return record(products.einsum, *map(as_var, operands), equation=equation)


def tril(input: VarLike, diagonal: int = 0) -> Var:
    """Zero above a diagonal of the last two axes."""
    return record(
        manipulation.triangle, as_var(input), offset=operator.index(diagonal), upper=False
    )


def triu(input: VarLike, diagonal: int = 0) -> Var:
    """Zero below a diagonal of the last two axes."""
    return record(manipulation.triangle, as_var(input), offset=operator.index(diagonal), upper=True)


def diagonal(x: VarLike, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Var:
    """A diagonal of two axes, which becomes the last axis."""
    axes = ints("diagonal", (dim1, dim2))
    return record(manipulation.diagonal, as_var(x), offset=operator.index(offset), axes=axes)


def diag(x: VarLike, diagonal: int = 0) -> Var:
    """A diagonal of a matrix, or a square matrix with a vector on that diagonal."""
    x, offset = as_var(x), operator.index(diagonal)
    if x.ndim > 2:
        raise ShapeError(f"diag takes a vector or a matrix, but got shape {x.shape}.")
    if x.ndim == 2:
        return record(manipulation.diagonal, x, offset=offset, axes=(0, 1))
    return record(manipulation.diag_embed, x, offset=offset)
