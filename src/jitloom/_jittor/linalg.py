"""Linear algebra on the last two axes, of Vars or of `nn.ComplexNumber`s.

All but `einsum` compute their input at once and run LAPACK on the host, in 64 bits. All can be
differentiated repeatedly.
"""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops import linalg
from jitloom._engine.ops.host import HostOp
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._jittor.array_ops import einsum, finfo
from jitloom._jittor.complex_number import ComplexNumber, parts_of
from jitloom._jittor.var import Var, VarLike, as_var

__all__ = ["det", "einsum", "inv", "pinv", "slogdet", "solve"]
__all__ += ["cholesky", "eig", "eigh", "qr", "svd"]
__all__ += ["complex_eig", "complex_inv", "complex_qr", "complex_svd"]


def _matrices(x: VarLike | ComplexNumber) -> Var | ComplexNumber:
    if isinstance(x, Var | ComplexNumber):
        return x
    real, imag = parts_of(x)
    return as_var(real) if imag is None else ComplexNumber(real, imag)


def _run(op: HostOp, *operands: VarLike | ComplexNumber, **settings: Any) -> tuple[Any, ...]:
    arrays = [x if isinstance(x, Var) else parts_of(x) for x in map(_matrices, operands)]
    results = run_host_op(Var, op, *arrays, **settings)
    return tuple(ComplexNumber(*x) if isinstance(x, tuple) else x for x in results)


def det(x: VarLike | ComplexNumber) -> Any:
    """The determinant."""
    return _run(linalg.DETERMINANT, x)[0]


def slogdet(x: VarLike | ComplexNumber) -> tuple[Any, ...]:
    """The determinant's sign, and the logarithm of its absolute value."""
    return _run(linalg.LOG_DETERMINANT, x)


def inv(x: VarLike | ComplexNumber) -> Any:
    """The inverse. A singular matrix raises `numpy.linalg.LinAlgError`."""
    return _run(linalg.INVERSE, x)[0]


def pinv(x: VarLike | ComplexNumber) -> Any:
    """The pseudo-inverse. Singular values that are within rounding of zero count as zero."""
    x = _matrices(x)
    is_double = x.dtype in ("float64", "complex128")
    noise = finfo("float64" if is_double else "float32").eps * max(x.shape[-2:])
    return _run(linalg.PSEUDO_INVERSE, x, relative=noise)[0]


def solve(a: VarLike | ComplexNumber, b: VarLike | ComplexNumber) -> Any:
    """The `x` with `a @ x == b`. `b` holds matrices, one vector, or a batch of vectors."""
    a, b = _matrices(a), _matrices(b)
    batches = zip(a.shape[:-2], b.shape[:-1], strict=False)
    is_batch = b.ndim == a.ndim - 1 and all(m == n or 1 in (m, n) for m, n in batches)
    if b.ndim == 1 or (is_batch and b.shape[-1] == a.shape[-1]):
        return _run(linalg.SOLVE, a, b.unsqueeze(-1))[0].squeeze(-1)
    return _run(linalg.SOLVE, a, b)[0]


def cholesky(x: VarLike | ComplexNumber) -> Any:
    """The lower triangular `L` with `L @ L.t() == x`, for a symmetric positive definite `x`."""
    return _run(linalg.CHOLESKY, x)[0]


def qr(x: VarLike | ComplexNumber) -> tuple[Any, ...]:
    """`q`, with orthonormal columns, and the upper triangular `r`, whose product is `x`."""
    return _run(linalg.QR, x)


def svd(x: VarLike | ComplexNumber) -> tuple[Any, ...]:
    """`u`, `s` and `v`, with `x == u @ diag(s) @ v`. `s` descends, and has the lesser extent.

    As in Jittor, `s` is a `ComplexNumber` if `x` is one.
    """
    u, values, v = _run(linalg.SVD, x, full_matrices=False)
    return u, values if isinstance(u, Var) else ComplexNumber(values), v


def eigh(x: VarLike | ComplexNumber) -> tuple[Any, ...]:
    """The rising eigenvalues of a symmetric `x`, and the eigenvectors as columns.

    Only the lower triangle is read.
    """
    return _run(linalg.EIGH, x)


def eig(x: VarLike | ComplexNumber) -> tuple[Any, ...]:
    """The eigenvalues, and the eigenvectors as columns of length 1; both `ComplexNumber`s."""
    return _run(linalg.EIG, x)


complex_eig, complex_inv, complex_qr, complex_svd = eig, inv, qr, svd
