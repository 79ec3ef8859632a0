"""Linear algebra on the last two axes.

All but `einsum` compute their input at once and run LAPACK on the host, in float64.
"""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.handles.lapack import run_routine
from jitloom._engine.ir.elementwise import broadcast_shapes
from jitloom._engine.maths import linear_algebra as routines
from jitloom._var.matrices import einsum
from jitloom._var.recording import VarLike, as_var
from jitloom._var.tensor import Var

__all__ = ["cholesky", "det", "einsum", "inv", "slogdet", "solve"]


def det(x: VarLike) -> Var:
    """The determinant."""
    return run_routine(Var, routines.DETERMINANT, as_var(x))


def slogdet(x: VarLike) -> tuple[Var, Var]:
    """The determinant's sign, and the logarithm of its absolute value."""
    x = as_var(x)
    sign = run_routine(Var, routines.DETERMINANT_SIGN, x)
    return sign, run_routine(Var, routines.LOG_DETERMINANT, x)


def inv(x: VarLike) -> Var:
    """The inverse. A singular matrix raises `numpy.linalg.LinAlgError`."""
    return run_routine(Var, routines.INVERSE, as_var(x))


def cholesky(x: VarLike) -> Var:
    """The lower triangular `L` with `L @ L.t() == x`, for a symmetric positive definite `x`."""
    return run_routine(Var, routines.CHOLESKY, as_var(x))


def solve(a: VarLike, b: VarLike) -> Var:
    """The `x` with `a @ x == b`. `b` holds matrices, or one vector, or a vector for each `a`."""
    a, b = as_var(a), as_var(b)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b.unsqueeze(-1) if is_vector else b
    if columns.shape[-2] != a.shape[-1]:
        raise ShapeError(f"solve cannot match matrices of shape {a.shape} with {b.shape}.")
    broadcast_shapes("solve", a.shape[:-2], columns.shape[:-2])
    solution = run_routine(Var, routines.SOLVE, a, columns)
    return solution.squeeze(-1) if is_vector else solution
