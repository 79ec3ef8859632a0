"""Linear algebra. What needs LAPACK flushes its input, and runs on the host."""

# ruff: noqa: N803 - PyTorch names its matrices in capitals

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ops import linalg, pivoted_factors
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.tensor.host_ops import MatrixError
from jitloom._engine.tensor.saved import saving
from jitloom._engine.tensor.vmap import reduce_slices
from jitloom.torch import return_types
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._ops.autocast import (
    CPU_FP32,
    CUDA_FP32,
    CUDA_PROMOTE,
    FUSED,
    LOWER,
    Cast,
    Policy,
    rounded_once,
)
from jitloom.torch._ops.creation import arange, eye
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._ops.manipulation import cat
from jitloom.torch._ops.registry import dispatched, public
from jitloom.torch._tensor.dtypes import NAMED, finfo
from jitloom.torch._tensor.memory_formats import column_major
from jitloom.torch._tensor.recording import Dims, axis_in, ints, record, record_complex, tensors_in
from jitloom.torch._tensor.tensor import Tensor

LinAlgError = MatrixError


@public(autocast=CPU_FP32)
def inv(A: Tensor) -> Tensor:
    """The inverse. A singular matrix raises `LinAlgError`."""
    return column_major(call_host_op(linalg.INVERSE, A)[0])


@public()
def det(A: Tensor) -> Tensor:
    """The determinant."""
    return call_host_op(linalg.DETERMINANT, A)[0]


@public()
def slogdet(A: Tensor) -> Any:
    """The determinant's sign, and the logarithm of its absolute value."""
    return return_types.linalg_slogdet(call_host_op(linalg.LOG_DETERMINANT, A))


def _solved(A: Tensor, B: Tensor, left: bool, **structure: bool) -> Tensor:
    if A.dtype is not B.dtype:
        raise DTypeError(f"solve needs one dtype, but got {A.dtype} and {B.dtype}.")
    if min(A.ndim, B.ndim) < 2:
        raise ShapeError(f"solve needs matrices, not shapes {list(A.shape)} and {list(B.shape)}.")
    if not left:
        (x,) = call_host_op(linalg.solver(adjoint=True, **structure), A, B.mH)
        return column_major(x).mH.resolve_conj()
    return column_major(call_host_op(linalg.solver(**structure), A, B)[0])


def _are_vectors(A: Tensor, B: Tensor) -> bool:
    return B.ndim == 1 or B.shape == A.shape[:-1]


@public(autocast=CPU_FP32)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` with `A @ X == B`, or unless `left`, with `X @ A == B`."""
    if left and _are_vectors(A, B):
        return column_major(_solved(A, B.unsqueeze(-1), left).squeeze(-1).clone())
    return _solved(A, B, left)


@public()
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` with one triangle of `A`, whose diagonal counts as ones if it is `unitriangular`."""
    result = _solved(A, B, left, upper=bool(upper), unit=bool(unitriangular))
    return saving("solve_triangular", column_major(result), A, result)


def _identity(A: Tensor) -> Tensor:
    return A.new_ones(A.shape[:-1]).diag_embed()


def _tolerances(A: Tensor, atol: Any, rtol: Any) -> dict[str, Any]:
    """Arrays on the host that broadcast against the singular values. Tensors are batches."""

    def column(given: Any) -> Any:
        host = given.detach().double().numpy(force=True) if isinstance(given, Tensor) else given
        return np.array(host, float)[..., None]

    absolute = column(0 if atol is None else atol)
    noise = finfo(A.real.dtype).eps * max(A.shape[-2:], default=0)
    relative = np.where(absolute > 0, 0, noise) if rtol is None else column(rtol)
    return {"absolute": absolute, "relative": relative}


def _from_lower(A: Tensor) -> Tensor:
    return A.tril(-1) + A.tril(-1).mH + diagonal(A).real.diag_embed()


@public()
def pinv(
    A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """The pseudo-inverse. Singular values up to `atol`, or `rtol` of the greatest, count as 0."""
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("pinv takes rcond, or atol and rtol, but not both.")
    limits = _tolerances(A, atol, rtol if rcond is None else rcond)
    (result,) = call_host_op(linalg.PSEUDO_INVERSE, _from_lower(A) if hermitian else A, **limits)
    return saving("pinv", result, A, result)


@public(autocast=CPU_FP32)
def matrix_rank(
    A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """How many singular values `pinv` would keep. `tol` is the older name of `atol`."""
    if tol is not None and (atol is not None or rtol is not None):
        raise TypeError("matrix_rank takes tol, or atol and rtol, but not both.")
    limits = _tolerances(A, atol, rtol) if tol is None else _tolerances(A, tol, 0)
    values = svdvals((_from_lower(A) if hermitian else A).detach())
    absolute, relative = (values.new_tensor(limits[name]) for name in ("absolute", "relative"))
    return (values > (values[..., :1] * relative).maximum(absolute)).sum(-1)


@public(autocast=CPU_FP32)
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """The least-squares solution of least norm. `driver` only says which results are not empty."""
    driver = driver or "gelsy"
    check_choice("lstsq", "driver", driver, ("gels", "gelsy", "gelsd", "gelss"))
    columns = B.unsqueeze(-1) if _are_vectors(A, B) else B
    solution, rank = column_major(pinv(A, rcond) @ columns), matrix_rank(A, rtol=rcond)
    residuals = values = A.real.new_empty(0)
    if driver != "gelsy" and A.shape[-2] > A.shape[-1] and (rank == A.shape[-1]).all():
        residuals = vector_norm(A @ solution - columns, dim=-2).square()
    return return_types.linalg_lstsq(
        solution if columns is B else solution.squeeze(-1),
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        svdvals(A.detach()) if driver in ("gelsd", "gelss") else values,
    )


@public(autocast=CPU_FP32)
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mH == A`, or with `upper` its adjoint."""
    lower = call_host_op(linalg.CHOLESKY, A.mH if upper else A)[0]
    factor = lower.mH.contiguous() if upper else lower
    return saving("cholesky", column_major(factor), factor)


@public(autocast=CPU_FP32)
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """`cholesky`, and for each matrix 0, or else the order of its first minor that fails."""
    pair = return_types.linalg_cholesky_ex
    info = A.new_zeros(A.shape[:-2], dtype=NAMED["int32"])
    try:
        return pair(cholesky(A, upper=upper), info)
    except LinAlgError:
        if check_errors:
            raise
    for order in range(A.shape[-1], 0, -1):
        least = eigvalsh(A.detach()[..., :order, :order], "U" if upper else "L")[..., 0]
        info = info.where(least > 0, order)
    return pair(cholesky(A.where(info[..., None, None] == 0, _identity(A)), upper=upper), info)


@public(autocast=CPU_FP32)
def qr(A: Tensor, mode: str = "reduced") -> Any:
    """`Q`, with orthonormal columns, and the upper triangular `R`, whose product is `A`."""
    check_choice("qr", "mode", mode, ("reduced", "complete", "r"))
    factors = call_host_op(linalg.QR, A, mode="complete" if mode == "complete" else "reduced")
    q, r = map(column_major, factors)
    return return_types.linalg_qr(q.new_empty(0) if mode == "r" else q, r)


def _reflections(who: str, A: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """`V` and `W`, for which the product of the reflections is `I - V @ W`."""
    if (
        A.ndim < 2
        or tau.shape[:-1] != A.shape[:-2]
        or tau.ndim != A.ndim - 1
        or tau.shape[-1] > min(A.shape[-2:])
    ):
        raise ShapeError(
            f"{who} cannot take reflections of {list(A.shape)} with a tau of {list(tau.shape)}."
        )
    vectors = A[..., : tau.shape[-1]].tril(-1) + eye(A.shape[-2], tau.shape[-1], dtype=A.dtype)
    scaled = tau[..., None] * vectors.mH
    return vectors, solve_triangular(scaled @ vectors, scaled, upper=True, unitriangular=True)


@public(autocast=CPU_FP32)
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections that `torch.geqrf` gives."""
    vectors, weights = _reflections("householder_product", A, tau)
    rows, columns = A.shape[-2:]
    if rows < columns:
        raise ShapeError(f"householder_product cannot give {columns} columns of {rows} rows.")
    return column_major(eye(rows, columns, dtype=A.dtype) - vectors @ weights[..., :columns])


def _lu(A: Tensor, pivot: bool) -> list[Tensor]:
    if not pivot:
        raise unsupported("LU without pivoting")
    permutation, lower, upper, pivots = call_host_op(pivoted_factors.LU, A)
    return [permutation.detach().to(A.dtype), lower, upper, pivots.detach().int()]


def _first_zero_pivot(upper: Tensor) -> Tensor:
    """LAPACK's `info`: its position counted from 1, or else 0."""
    is_zero = diagonal(upper) == 0
    return (((is_zero.cumsum(-1) == 0).sum(-1) + 1) * is_zero.any(-1)).int()


@public(autocast=CPU_FP32)
def lu(A: Tensor, *, pivot: bool = True) -> Any:
    """A permutation `P`, a lower triangular `L` and an upper one `U`, whose product is `A`."""
    return return_types.linalg_lu(_lu(A, pivot)[:3])


@public(autocast=CPU_FP32)
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """`L` and `U` in one matrix, the rows' swaps, and the position of the first zero pivot or 0."""
    _, lower, upper, pivots = _lu(A, pivot)
    info, count = _first_zero_pivot(upper), pivots.shape[-1]
    if check_errors and info.any():
        raise LinAlgError(f"lu_factor of shape {list(A.shape)} failed: a pivot is zero.")
    packed = dispatched(cat)([lower.tril(-1), A.new_zeros(*A.shape[:-1], A.shape[-1] - count)], -1)
    packed = packed + dispatched(cat)([upper, A.new_zeros(A[..., count:, :].shape)], -2)
    return return_types.linalg_lu_factor_ex(column_major(packed), pivots, info)


@public(autocast=CPU_FP32)
def lu_factor(A: Tensor, *, pivot: bool = True) -> Any:
    """`lu_factor_ex`, where a zero pivot raises `LinAlgError`."""
    return return_types.linalg_lu_factor(lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


def _permutation(LU: Tensor, pivots: Tensor) -> Tensor:
    if LU.ndim < 2 or pivots.shape != (*LU.shape[:-2], min(LU.shape[-2:])):
        raise ShapeError(f"Factors of {list(LU.shape)} cannot have pivots of {list(pivots.shape)}.")
    if pivots.dtype is not NAMED["int32"]:
        raise DTypeError(f"Pivots are int32, as lu_factor gives them, but got {pivots.dtype}.")
    return call_host_op(pivoted_factors.PERMUTATION, pivots.double(), rows=LU.shape[-2])[0].to(
        LU.dtype
    )


@public(autocast=CPU_FP32)
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """`solve` for the matrix that `lu_factor` factorised, or for its `adjoint`."""
    if not left:
        return lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.resolve_conj()
    permutation = _permutation(LU, pivots)
    if adjoint:
        halfway = solve_triangular(LU.mH, B, upper=False)
        return permutation @ solve_triangular(LU.mH, halfway, upper=True, unitriangular=True)
    halfway = solve_triangular(LU, permutation.mT @ B, upper=False, unitriangular=True)
    return solve_triangular(LU, halfway, upper=True)


@public()
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> Any:
    """Of the lower triangle of a symmetric matrix, or of a `hermitian` one."""
    factors, pivots, info = call_host_op(pivoted_factors.LDL, A.detach(), hermitian=bool(hermitian))
    if check_errors and info.any():
        raise LinAlgError(f"ldl_factor of shape {list(A.shape)} failed: a pivot is zero.")
    return return_types.linalg_ldl_factor_ex(column_major(factors), pivots.int(), info.int())


@public()
def ldl_factor(A: Tensor, *, hermitian: bool = False) -> Any:
    """`ldl_factor_ex`, where a zero pivot raises `LinAlgError`."""
    return return_types.linalg_ldl_factor(
        ldl_factor_ex(A, hermitian=hermitian, check_errors=True)[:2]
    )


@public()
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """`solve` for the matrix that `ldl_factor` factorised, which it multiplies out again."""
    if pivots.shape != LD.shape[:-1]:
        raise ShapeError(f"Factors of {list(LD.shape)} cannot have pivots of {list(pivots.shape)}.")
    operands = LD.detach(), pivots.double()
    (matrix,) = call_host_op(pivoted_factors.FROM_LDL, *operands, hermitian=bool(hermitian))
    return _solved(matrix.to(LD.dtype), B.detach(), True)


def _with_info(function: Callable[[Tensor], Tensor], A: Tensor, check_errors: bool) -> Any:
    """`function(A)`, which is NaN for each singular matrix, and their first zero pivots."""
    try:
        return function(A), A.new_zeros(A.shape[:-2], dtype=NAMED["int32"])
    except LinAlgError:
        if check_errors:
            raise
    info = _first_zero_pivot(lu(A.detach()).U)
    # LAPACK may meet a zero where other rounding leaves a tiny pivot.
    info = info.masked_fill((info == 0) & (slogdet(A.detach()).sign == 0), A.shape[-1])
    return function(A.where(info[..., None, None] == 0, math.nan)), info


@public(autocast=CPU_FP32)
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    """`inv`, and for each matrix 0, or else the position of its first zero pivot."""
    return return_types.linalg_inv_ex(_with_info(inv, A, check_errors))


@public(autocast=CPU_FP32)
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    """`solve`, with the `info` of `inv_ex`."""
    return return_types.linalg_solve_ex(
        _with_info(lambda x: solve(x, B, left=left), A, check_errors)
    )


@public(autocast=CPU_FP32)
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse of the matrix whose rows are the first `ind` axes."""
    rows, columns = A.shape[:ind], A.shape[ind:]
    if ind < 1 or rows.numel() != columns.numel():
        raise ShapeError(f"tensorinv cannot cut shape {list(A.shape)} into a square at {ind}.")
    return inv(A.reshape(rows.numel(), columns.numel())).reshape(columns + rows)


@public(autocast=CPU_FP32)
def tensorsolve(A: Tensor, B: Tensor, dims: Dims = None) -> Tensor:
    """The `X` with `tensordot(A, X, X.ndim) == B`, once `dims` of `A` are moved to its end."""
    moved = () if dims is None else ints("tensorsolve", dims)
    system = A.movedim(moved, tuple(range(-len(moved), 0)))
    shape, count = system.shape[B.ndim :], B.numel()
    if not shape.numel() == system.shape[: B.ndim].numel() == count:
        raise ShapeError(f"tensorsolve cannot match shape {list(A.shape)} with {list(B.shape)}.")
    return solve(system.reshape(count, count), B.flatten()).reshape(shape)


def _check_no_driver(driver: str | None) -> None:
    if driver is not None:
        raise unsupported("a choice of cuSOLVER's drivers")


@public(autocast=CPU_FP32)
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    """`U`, the descending singular values `S`, and `Vh`."""
    _check_no_driver(driver)
    u, values, vh = call_host_op(linalg.SVD, A, full_matrices=bool(full_matrices))
    return return_types.linalg_svd(column_major(u), values, column_major(vh))


@public(autocast=CPU_FP32)
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, descending."""
    _check_no_driver(driver)
    return call_host_op(linalg.SINGULAR_VALUES, A)[0]


@public(autocast=CPU_FP32)
def eigh(A: Tensor, UPLO: str = "L") -> Any:
    """Ascending eigenvalues and the eigenvectors of a Hermitian matrix, read from one triangle."""
    check_choice("eigh", "UPLO", UPLO.upper(), ("L", "U"))
    values, vectors = call_host_op(linalg.EIGH, A, UPLO=UPLO.upper())
    return return_types.linalg_eigh(values, column_major(vectors))


@public(autocast=CPU_FP32)
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    check_choice("eigvalsh", "UPLO", UPLO.upper(), ("L", "U"))
    return call_host_op(linalg.EIGENVALUES, A, UPLO=UPLO.upper())[0]


@public(autocast=CPU_FP32)
def eig(A: Tensor) -> Any:
    """The complex eigenvalues, and the eigenvectors as columns of length 1."""
    values, vectors = call_host_op(linalg.EIG, A)
    return return_types.linalg_eig(values, column_major(vectors))


@public(autocast=CPU_FP32)
def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(A)[0]  # type: ignore[no-any-return]


@public(autocast=Policy("float32", "off"))
def cond(A: Tensor, p: Any = None) -> Tensor:
    """The condition number in the matrix norm `p`, by default the spectral one."""
    if p in (None, 2, -2):
        values = svdvals(A)
        return (values[..., 0] / values[..., -1]) ** (-1 if p == -2 else 1)
    is_singular = slogdet(A.detach()).sign == 0
    inverse = inv(_identity(A).where(is_singular[..., None, None], A))
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(is_singular, math.inf)


def _power_cast(A: Tensor, n: int) -> Cast:
    return "lower" if n > 1 else "off"


@public(autocast=Policy(_power_cast, _power_cast))
def matrix_power(A: Tensor, n: int) -> Tensor:
    """A negative power is one of the inverse."""
    base = inv(A) if n < 0 else A
    if n == -1:
        return base
    return record_complex(linalg.matrix_power, base, exponent=abs(operator.index(n)))


@public()
def matrix_exp(A: Tensor) -> Tensor:
    """The exponential. It flushes for the norm of `A`, which decides the number of squarings."""
    needed = record(linalg.matrix_exp_squarings, *(A._parts or (A, None)))
    squarings = reduce_slices("maximum", needed).item()
    return record_complex(linalg.matrix_exp, A, squarings=squarings)


@public(autocast=Policy(cuda="lower"))
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of a chain of matrices, the cheapest pair first. Its ends may be vectors."""
    first, *middle, last = chain = tensors_in("multi_dot", tensors)
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        raise ShapeError(f"multi_dot needs matrices, not {[list(x.shape) for x in chain]}.")
    factors = list(chain)
    while len(factors) > 1:
        costs = [a.numel() * math.prod(b.shape[1:]) for a, b in pairwise(factors)]
        n = costs.index(min(costs))
        factors[n : n + 2] = [factors[n] @ factors[n + 1]]
    return factors[0]


@public(autocast=FUSED)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`torch.matmul`."""
    return input @ other


@public(autocast=LOWER)
@rounded_once
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot products along `dim`, with `x` conjugated."""
    return (x.conj() * y).sum(dim)


@public(autocast=CUDA_PROMOTE)
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross products of the 3-vectors along `dim`."""
    return input.cross(other, dim)


@public()
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`torch.diagonal`, by default of the last two axes."""
    return A.diagonal(offset, dim1, dim2)


@public(autocast=Policy(cuda="off"))
def vander(x: Tensor, N: int | None = None) -> Tensor:
    """The powers of the last axis, from 0 to `N - 1`, as columns."""
    bases = x if x.ndim else x[None]
    powers = bases.unsqueeze(-1) ** arange(bases.shape[-1] if N is None else N)
    return saving("vander", powers, x).contiguous()


_MATRIX_ORDERS = "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf


def _magnitudes(x: Tensor, dtype: Any) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    return x.abs() if x.is_complex() else x


@public(autocast=CUDA_FP32)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The `ord`-norm over `dim`, or over all elements."""
    if isinstance(ord, str):
        raise ShapeError(f"A vector has no norm of order {ord!r}.")
    return _magnitudes(x, dtype).norm(ord, dim, keepdim)


@public(autocast=CUDA_FP32)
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
        (values,) = call_host_op(linalg.SINGULAR_VALUES, matrices)
    else:
        values = vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1)
    is_sum = ord == "nuc" or (ord > 0 and not values.shape[-1])  # the greatest of no sizes is 0
    result = values.sum(-1) if is_sum else values.amax(-1) if ord > 0 else values.amin(-1)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(input.shape)]
    return result.reshape(kept) if keepdim else result


@public(autocast=CUDA_FP32)
def norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """`vector_norm` over one axis, and `matrix_norm` over two. By default, the 2-norm of all."""
    axes = tuple(range(input.ndim)) if dim is None else ints("norm", dim)
    if ord is None and (dim is None or len(axes) <= 2):
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    of_axes = vector_norm if len(axes) == 1 else matrix_norm
    return of_axes(input, ord, axes, keepdim, dtype=dtype)


publish_module(globals(), "LinAlgError")
